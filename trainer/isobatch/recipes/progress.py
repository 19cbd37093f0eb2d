"""Long work over many items: in threads, and under a progress bar that also reads well in a log."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import track

T = TypeVar("T")
R = TypeVar("R")

log = logging.getLogger("isobatch")

_WIDTH = 20
_QUIET_SECONDS = (3, 120)
"""The least and the most between two lines. A trial that is silent for long is taken to have hung."""
_MOST_THREADS = 16


def progress(items: Iterable[T], label: str, total: int | None = None, done: int = 0) -> Iterator[T]:
    """Yield `items` under a live bar on a terminal, and elsewhere with a line for each twentieth."""
    total = len(items) if isinstance(items, Sized) else total or 1
    if done:
        log.info("%s: %d of %d parts were done before.", label, done, total)
    if sys.stderr.isatty():
        yield from track(items, label, total, completed=done, console=Console(stderr=True))
        return
    shown, shown_at, (least, most) = 0, time.monotonic(), _QUIET_SECONDS
    for count, item in enumerate(items, done + 1):
        yield item
        filled = count * _WIDTH // total
        if count == total or time.monotonic() - shown_at > (least if filled > shown else most):
            log.info("%s [%s] %d/%d", label, ("#" * filled).ljust(_WIDTH, "."), count, total)
            shown, shown_at = filled, time.monotonic()


def in_parallel(work: Callable[[T], R], items: Iterable[T], most: int | None = None) -> Iterator[R]:
    """The results in order, a few ahead. torch's threads are shared out among at most that many callers."""
    cores, waiting = torch.get_num_threads(), deque[Future[R]]()
    threads = min(cores, most or _MOST_THREADS)
    torch.set_num_threads(cores // threads if most else 1)
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
