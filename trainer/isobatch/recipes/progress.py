"""A progress bar that also reads well in a log."""

import logging
import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")

log = logging.getLogger("isobatch")

_WIDTH = 20
_QUIET_SECONDS = 3


def progress(items: Collection[T], label: str) -> Iterator[T]:
    """Yield `items` under a live bar on a terminal, and elsewhere with a line for at most each twentieth."""
    if sys.stderr.isatty():
        yield from track(items, label, console=Console(stderr=True))
        return
    shown, shown_at = 0, time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        filled = done * _WIDTH // len(items)
        if filled == _WIDTH or (filled > shown and time.monotonic() - shown_at > _QUIET_SECONDS):
            log.info("%s [%s] %d/%d", label, ("#" * filled).ljust(_WIDTH, "."), done, len(items))
            shown, shown_at = filled, time.monotonic()
