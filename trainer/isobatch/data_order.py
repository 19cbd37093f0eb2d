"""Data order that follows from a seed and a position, so that a run can be entered anywhere."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.pytorch import Trainer

from isobatch.rng import RngStream, key_of

log = logging.getLogger("isobatch")

_END = object()
_NEWS_SECONDS = 60


@dataclass
class ResumePosition:
    """Where a seeded run begins."""

    seed: int
    most_workers: int | None = None
    """For each loader that draws indices, whose batches in a seeded run are the same with any number."""
    batch: int = 0
    """Within the trainer's current epoch."""
    loaders: Counter[bool] = field(default_factory=Counter)
    """How many have been given a course, for training and for validation."""


def set_epoch(loader: Any, epoch: int) -> None:
    """Lightning tells a loader's sampler the epoch, but never its batch sampler."""
    if callable(tell := getattr(getattr(loader, "batch_sampler", None), "set_epoch", None)):
        tell(epoch)


class DataOrder:
    """One loader's passes over its data. Every validation pass is the same."""

    def __init__(self, start: ResumePosition, loader: Any, trainer: Trainer) -> None:
        self._loader, self._trainer, self._training = loader, trainer, trainer.training
        self._key = key_of(start.seed, self._training, start.loaders[self._training])
        start.loaders[self._training] += 1
        self.most_workers = start.most_workers
        self._entry = start.batch if self._training else 0
        self._pass: tuple[int, int] | None = None

    def orders(self, sampler: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        """The sampler's items for the next pass, each with the key for its randomness."""
        if self._pass is None and self._training and not isinstance(sampler, Sequence):
            self._replay(sampler)
        key, first = self._begin()
        if isinstance(sampler, Sequence):
            items: Iterator[Any] = (sampler[index] for index in range(first, len(sampler)))
        else:
            items = _one_ahead(_drawn(sampler, key, first))
        yield from zip((key_of(key, index) for index in count(first)), items, strict=False)

    def batches(self) -> Iterator[Any]:
        """The next pass of a loader that has no indices. It is entered by reading past the earlier batches."""
        yield from _drawn(self._loader, *self._begin())

    def _begin(self) -> tuple[int, int]:
        """The pass's key and first batch. Beside a longer loader, a loader makes several passes in one epoch."""
        epoch, cycle, first = self._trainer.current_epoch if self._training else 0, 0, self._entry
        combined: Any = self._trainer.fit_loop._combined_loader
        if self._training and self._pass is not None and self._pass[0] == epoch:
            cycle = self._pass[1] + 1
        elif first and combined._mode == "max_size_cycle" and (length := sized_len(self._loader)):
            cycle, first = divmod(first, length)
        self._pass, self._entry = (epoch, cycle), 0
        return key_of(self._key, epoch, cycle), first

    def _replay(self, sampler: Iterable[Any]) -> None:
        """Draw the earlier epochs' indices, which brings a sampler that has its own generator to where it was."""
        length, now = self._trainer.fit_loop.max_batches, self._trainer.current_epoch
        drawn = None if length == math.inf else int(length) + 1
        for epoch in range(now):
            self._tell(epoch)
            RngStream(key_of(self._key, epoch, 0)).run(lambda: _pass_over(islice(sampler, drawn)))
        self._tell(now)

    def _tell(self, epoch: int) -> None:
        _set_sampler_epoch(self._loader, epoch)
        set_epoch(self._loader, epoch)


def _drawn(source: Iterable[Any], key: int, first: int) -> Iterator[Any]:
    stream = RngStream(key)
    items = stream.run(lambda: iter(source))
    stream.run(lambda: _pass_over(islice(items, first)))
    while (item := stream.run(lambda: next(items, _END))) is not _END:
        yield item


def _one_ahead(items: Iterator[Any]) -> Iterator[Any]:
    """Loader workers run a sampler to its end, and Lightning alone stops one short. This makes them alike."""
    item = next(items, _END)
    while item is not _END:
        current, item = list(item) if isinstance(item, list) else item, next(items, _END)
        yield current


def _pass_over(items: Iterator[Any]) -> None:
    told_at = time.monotonic()
    for number, _ in enumerate(items):
        if time.monotonic() - told_at > _NEWS_SECONDS:
            told_at = time.monotonic()
            log.info("Finding the checkpoint's place in the data: %d batches passed.", number)
