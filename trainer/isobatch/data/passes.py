"""Makes one pass over a sampler or a loader follow from a key, and start at any batch."""

import logging
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from isobatch.rng import RngStream

log = logging.getLogger("isobatch")

_END = object()
_PROGRESS_LOG_SECONDS = 60


def iterate_seeded(source: Iterable[Any], key: int, first: int) -> Iterator[Any]:
    """Yield the items from index `first` on, while `source` draws from generators of its own that `key` seeds."""
    stream = RngStream(key)
    items = stream.run(lambda: iter(source))
    stream.run(lambda: discard(islice(items, first)))
    while True:
        item = stream.run(lambda: next(items, _END))
        if item is _END:
            return
        yield item


def read_one_ahead(items: Iterator[Any]) -> Iterator[Any]:
    """Yield each item only after the next has been drawn.

    With loader workers a sampler is run to its end, and without them a framework may stop one call short. Reading ahead
    leaves the sampler in the same state either way.
    """
    upcoming = next(items, _END)
    while upcoming is not _END:
        current = list(upcoming) if isinstance(upcoming, list) else upcoming  # The sampler may reuse its list.
        upcoming = next(items, _END)
        yield current


def discard(items: Iterator[Any]) -> None:
    """Use up the iterator, and log the progress if that takes long."""
    logged_at = time.monotonic()
    for count, _ in enumerate(items):
        if time.monotonic() - logged_at > _PROGRESS_LOG_SECONDS:
            logged_at = time.monotonic()
            log.info("Finding the checkpoint's place in the data: %d batches passed.", count)
