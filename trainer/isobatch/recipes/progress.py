"""Runs long work over many items in threads, under a progress bar that also reads well in a log."""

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

Item = TypeVar("Item")
Result = TypeVar("Result")

log = logging.getLogger("isobatch")

_BAR_WIDTH = 20
_MIN_SECONDS_BETWEEN_LINES = 3
_MAX_SECONDS_BETWEEN_LINES = 120
"""The longest pause between two lines of progress, since a trial that is silent for long is taken to have hung."""
_MAX_THREADS = 16


def with_progress(items: Iterable[Item], label: str, total: int | None = None, done: int = 0) -> Iterator[Item]:
    """Yield `items` under a live bar on a terminal. Elsewhere, log a line for each twentieth of them.

    `total` is used if `items` has no length. It includes `done`, the number that an earlier run finished.
    """
    if isinstance(items, Sized):
        total = len(items)
    elif not total:
        total = 1
    if done:
        log.info("%s: %d of %d parts were done before.", label, done, total)
    if sys.stderr.isatty():
        yield from track(items, label, total, completed=done, console=Console(stderr=True))
        return
    last_filled = 0
    last_logged_at = time.monotonic()
    for count, item in enumerate(items, done + 1):
        yield item
        filled = count * _BAR_WIDTH // total
        interval = _MIN_SECONDS_BETWEEN_LINES if filled > last_filled else _MAX_SECONDS_BETWEEN_LINES
        if count == total or time.monotonic() - last_logged_at > interval:
            bar = ("#" * filled).ljust(_BAR_WIDTH, ".")
            log.info("%s [%s] %d/%d", label, bar, count, total)
            last_filled = filled
            last_logged_at = time.monotonic()


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], max_threads: int | None = None
) -> Iterator[Result]:
    """Yield the function's results in order, while threads work a few items ahead.

    By default there is a thread for each of torch's, up to 16, and torch runs on one core in each. With `max_threads`,
    torch's cores are shared out among at most that many threads.
    """
    cores = torch.get_num_threads()
    threads = min(cores, max_threads or _MAX_THREADS)
    torch.set_num_threads(cores // threads if max_threads else 1)
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
