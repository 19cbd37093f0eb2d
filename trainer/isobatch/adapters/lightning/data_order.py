"""Derives the order of the data from a seed and a position, so that a run can start at any batch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from lightning.pytorch import Trainer

from isobatch.adapters.lightning import _compat
from isobatch.adapters.lightning.batch_groups import Grouping
from isobatch.attributes.tracker import AttributeTracker, Changes
from isobatch.data.loaders import length_of, set_batch_sampler_epoch
from isobatch.data.passes import discard, iterate_seeded, read_one_ahead
from isobatch.rng import RngStream, key_of


@dataclass
class ResumePosition:
    """Holds the seed of a run with `ExactResume`, and the order of each of its present loaders."""

    seed: int
    max_workers: int | None = None
    """The most workers for each loader that draws indices. Its batches are the same with any number."""
    orders: dict[bool, list["DataOrder"]] = field(default_factory=lambda: {True: [], False: []})
    """The loaders' orders, for training (True) and validation (False). Empty a list before replacing its loaders."""


class DataOrder:
    """Seeds one loader's passes over its data. Each training pass has its own seed, and validation always the same.

    `source` is what decides the order: the loader's sampler, or the loader itself if it draws no indices.
    """

    def __init__(self, position: ResumePosition, loader: Any, source: Any, trainer: Trainer) -> None:
        self.workers = getattr(loader, "num_workers", 0)
        """How many workers load the batches."""
        if source is not loader:
            self.workers = min(self.workers, position.max_workers or self.workers)
        self._grouping = Grouping()
        self._loader = loader
        self._trainer = trainer
        self._training = trainer.training
        self._first_epoch = trainer.current_epoch
        self._key = key_of(position.seed, self._training, len(position.orders[self._training]))
        position.orders[self._training].append(self)
        self._first_batch = 0
        """Where the next pass starts. Only the first pass of a resumed run starts past 0."""
        self._last_pass: tuple[int, int] | None = None
        """The epoch of the latest pass, and how many passes came before it in that epoch."""
        self._source_state = AttributeTracker()
        if self._training:
            self._source_state.track("order", source, enters_data=source is loader)
        self._states_in_pass: list[Changes] = []
        """The source's state as the latest pass began and, without indices, once it had given its first batch."""
        self._states_to_restore: list[Changes] = []
        """The source's saved states in the pass that a resumed run must make again."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs to begin the present pass again."""
        return {"source": list(self._states_in_pass), "workers": self.workers}

    def resume_at(self, batch: int, state: dict[str, Any] | None) -> None:
        """Make the next pass the one that `state_dict` described, and start it at that batch."""
        self._first_batch = batch
        self._last_pass = None
        self._states_to_restore = list(state["source"]) if state else []

    def regroup(self, grouping: Grouping) -> None:
        """Group the next passes in this way, and seed them as those of a loader that made the groups itself."""
        if self._last_pass is not None:  # A pass that began before the hooks of its epoch is made again.
            self._last_pass = (-1, 0)
        self._grouping = grouping

    def read_ahead_state(self, state: dict[str, Any]) -> list[Any]:
        """Return the objects that have come to another point than when `state` was saved, and must stay there.

        Loader workers make a sampler run ahead of training, and the more of them there are, the further.
        """
        return [] if state["workers"] == self.workers else self._source_state.objects()

    def keyed_indices(self, sampler: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        """Yield the sampler's items for the next pass, each after the key that seeds the loading of its batch."""
        if self._last_pass is None and self._training and not isinstance(sampler, Sequence):
            self._replay_earlier_epochs(sampler)
        key, first = self._begin_pass()
        if isinstance(sampler, Sequence):
            items: Iterator[Any] = (sampler[index] for index in range(first, len(sampler)))
        else:
            items = read_one_ahead(iterate_seeded(sampler, key, first))
        for index, item in enumerate(self._grouping.merge(items, self._loader, first), first // self._grouping.size):
            yield key_of(key, index), item

    def batches(self, groups: Iterable[Any]) -> Iterator[Any]:
        """Yield the next pass over the groups of a loader that has no indices. A resume reads past the earlier ones."""
        key, first = self._begin_pass()
        yield from iterate_seeded(self._read_loader(groups), key, first // self._grouping.size)

    def _read_loader(self, groups: Iterable[Any]) -> Iterator[Any]:
        """Yield the loader's batches. Lightning may read the first before the hooks that start the epoch have run."""
        batches = iter(groups)
        yield from islice(batches, 1)
        self._keep_source_state()
        yield from batches

    def _keep_source_state(self) -> None:
        """Record the source's state at this point of a pass. In a pass that is made again, restore it first."""
        if self._states_to_restore:
            self._source_state.restore(self._states_to_restore.pop(0))
        self._states_in_pass.append(self._source_state.changes())

    def _begin_pass(self) -> tuple[int, int]:
        """Return the next pass's key and first batch. Beside a longer loader, a loader makes several in one epoch."""
        epoch = self._trainer.current_epoch if self._training else 0
        cycle = 0
        first = self._first_batch
        if self._training and self._last_pass is not None and self._last_pass[0] == epoch:
            cycle = self._last_pass[1] + 1
        elif first and _compat.cycles_shorter_loaders(self._trainer):
            length = length_of(self._loader)
            if length:
                size = self._grouping.size  # A pass's short last group stands beside a full one of the longer loader.
                cycle, first = divmod(first, math.ceil(length / size) * size)
        self._states_in_pass = []
        self._keep_source_state()
        self._last_pass = (epoch, cycle)
        self._first_batch = 0
        return key_of(self._key, epoch, cycle), first

    def _replay_earlier_epochs(self, sampler: Iterable[Any]) -> None:
        """Draw the earlier epochs' indices, which advances any state of the sampler's that cannot be saved."""
        epoch_length = self._trainer.num_training_batches
        draws = None if epoch_length == math.inf else int(epoch_length) + 1  # A pass reads one item ahead.
        current_epoch = self._trainer.current_epoch
        for epoch in range(self._first_epoch, current_epoch):
            self._set_epoch(epoch)
            RngStream(key_of(self._key, epoch, 0)).run(lambda: discard(islice(sampler, draws)))
        self._set_epoch(current_epoch)

    def _set_epoch(self, epoch: int) -> None:
        _compat.set_sampler_epoch(self._loader, epoch)
        set_batch_sampler_epoch(self._loader, epoch)
