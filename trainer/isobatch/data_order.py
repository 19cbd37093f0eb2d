"""Derives the order of the data from a seed and a position, so that a run can start at any batch."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from lightning.pytorch import Trainer

from isobatch import _compat
from isobatch.rng import RngStream, key_of

log = logging.getLogger("isobatch")

_END = object()
_PROGRESS_LOG_SECONDS = 60


@dataclass
class ResumePosition:
    """Holds the seed of a run with `ExactResume`, and the batch at which it begins."""

    seed: int
    max_workers: int | None = None
    """The most workers for each loader that draws indices. Its batches are the same with any number."""
    batch: int = 0
    """The index of the first batch, within the trainer's current epoch."""
    loader_counts: Counter[bool] = field(default_factory=Counter)
    """How many loaders have a `DataOrder` so far, for training (True) and for validation (False)."""


class DataOrder:
    """Seeds one loader's passes over its data. Each training pass has its own seed, and validation always the same."""

    def __init__(self, position: ResumePosition, loader: Any, trainer: Trainer) -> None:
        self.max_workers = position.max_workers
        self._loader = loader
        self._trainer = trainer
        self._training = trainer.training
        loader_index = position.loader_counts[self._training]
        position.loader_counts[self._training] += 1
        self._key = key_of(position.seed, self._training, loader_index)
        self._first_batch = position.batch if self._training else 0
        """Where the next pass starts. Only the first pass of a resumed run starts past 0."""
        self._last_pass: tuple[int, int] | None = None
        """The epoch of the latest pass, and how many passes came before it in that epoch."""

    def keyed_indices(self, sampler: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        """Yield the sampler's items for the next pass, each after the key that seeds the loading of its batch."""
        if self._last_pass is None and self._training and not isinstance(sampler, Sequence):
            self._replay_earlier_epochs(sampler)
        key, first = self._begin_pass()
        if isinstance(sampler, Sequence):
            items: Iterator[Any] = (sampler[index] for index in range(first, len(sampler)))
        else:
            items = _read_one_ahead(_iterate_seeded(sampler, key, first))
        for index, item in enumerate(items, first):
            yield key_of(key, index), item

    def batches(self) -> Iterator[Any]:
        """Yield the next pass of a loader that has no indices. To resume, it reads past the earlier batches."""
        key, first = self._begin_pass()
        yield from _iterate_seeded(self._loader, key, first)

    def _begin_pass(self) -> tuple[int, int]:
        """Return the next pass's key and first batch. Beside a longer loader, a loader makes several in one epoch."""
        epoch = self._trainer.current_epoch if self._training else 0
        cycle = 0
        first = self._first_batch
        if self._training and self._last_pass is not None and self._last_pass[0] == epoch:
            cycle = self._last_pass[1] + 1
        elif first and _compat.cycles_shorter_loaders(self._trainer):
            length = _length_of(self._loader)
            if length:
                cycle, first = divmod(first, length)
        self._last_pass = (epoch, cycle)
        self._first_batch = 0
        return key_of(self._key, epoch, cycle), first

    def _replay_earlier_epochs(self, sampler: Iterable[Any]) -> None:
        """Draw the earlier epochs' indices, which brings a sampler that has its own generator to where it was."""
        epoch_length = self._trainer.num_training_batches
        draws = None if epoch_length == math.inf else int(epoch_length) + 1  # A pass reads one item ahead.
        current_epoch = self._trainer.current_epoch
        for epoch in range(current_epoch):
            self._set_epoch(epoch)
            RngStream(key_of(self._key, epoch, 0)).run(lambda: _discard(islice(sampler, draws)))
        self._set_epoch(current_epoch)

    def _set_epoch(self, epoch: int) -> None:
        _compat.set_sampler_epoch(self._loader, epoch)
        set_batch_sampler_epoch(self._loader, epoch)


def set_batch_sampler_epoch(loader: Any, epoch: int) -> None:
    """Call `set_epoch` on the loader's batch sampler, if it has one. Lightning calls it only on samplers."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    set_epoch = getattr(batch_sampler, "set_epoch", None)
    if callable(set_epoch):
        set_epoch(epoch)


def _iterate_seeded(source: Iterable[Any], key: int, first: int) -> Iterator[Any]:
    """Yield the items from index `first` on, while `source` draws from generators of its own that `key` seeds."""
    stream = RngStream(key)
    items = stream.run(lambda: iter(source))
    stream.run(lambda: _discard(islice(items, first)))
    while True:
        item = stream.run(lambda: next(items, _END))
        if item is _END:
            return
        yield item


def _read_one_ahead(items: Iterator[Any]) -> Iterator[Any]:
    """Yield each item only after the next has been drawn.

    With loader workers a sampler is run to its end, and without them Lightning stops one call short. Reading ahead
    leaves the sampler in the same state either way.
    """
    upcoming = next(items, _END)
    while upcoming is not _END:
        current = list(upcoming) if isinstance(upcoming, list) else upcoming  # The sampler may reuse its list.
        upcoming = next(items, _END)
        yield current


def _discard(items: Iterator[Any]) -> None:
    """Use up the iterator, and log the progress if that takes long."""
    logged_at = time.monotonic()
    for count, _ in enumerate(items):
        if time.monotonic() - logged_at > _PROGRESS_LOG_SECONDS:
            logged_at = time.monotonic()
            log.info("Finding the checkpoint's place in the data: %d batches passed.", count)


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
