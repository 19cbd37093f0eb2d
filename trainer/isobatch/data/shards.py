"""Loads one rank's rows of each batch, with each example's random numbers keyed by its row."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from isobatch import _compat, rng
from isobatch.attributes.tracker import generators_in
from isobatch.batches.splitter import split_evenly
from isobatch.distributed import Ranks, Shard


@dataclass
class BatchIndices:
    """Says what one rank loads for one batch."""

    indices: list[Any]
    key: int | None
    """The seed for loading the batch, or None in an unseeded run."""
    rows: list[int] | None = None
    """Where the indices stand in the batch, if they are only this rank's shard of it."""
    whole: "BatchIndices | None" = None
    """The whole batch's indices, if this object holds only a shard's."""


@dataclass
class RankSampler:
    """Yields this rank's `BatchIndices` for each item of rank 0's sampler."""

    sampler: Iterable[Any]
    batched: bool
    """Whether the sampler yields lists of indices. Otherwise each item of the data set is a whole batch."""
    ranks: Ranks
    shards: bool
    """Whether this rank gets only its own rows."""
    with_keys: Callable[[Iterable[Any]], Iterator[tuple[int, Any]]] | None
    """Yields the sampler's items for one pass, each after the key that seeds its loading. None in an unseeded run."""
    group: int
    """The rows of a BatchNorm group, which stay on one rank."""

    def __iter__(self) -> Iterator[BatchIndices]:
        # Every rank draws, although only rank 0's items count, so that all use up the same random numbers.
        if self.with_keys is None:
            keyed_items: Iterator[tuple[int | None, Any]] = ((None, item) for item in self.sampler)
        else:
            keyed_items = self.with_keys(self.sampler)
        own_batches = (BatchIndices(list(item) if self.batched else [item], key) for key, item in keyed_items)
        while True:
            batch = self.ranks.broadcast(next(own_batches, None))
            if batch is None:
                return
            yield self._shard(batch) if self.shards else batch

    def _shard(self, batch: BatchIndices) -> BatchIndices:
        rows = split_evenly(len(batch.indices), self.ranks.size, self.group)[self.ranks.rank]
        loaded_rows = rows or [0]  # A rank with no rows still needs a batch for its hooks to see.
        return BatchIndices([batch.indices[row] for row in loaded_rows], batch.key, rows, batch)


@dataclass
class BatchDataset(Dataset[Any]):
    """Loads and collates the batch that a `BatchIndices` describes, from the user's data set."""

    dataset: Any
    collate: Any
    batched: bool
    _is_random: bool = False
    """Whether the data set has been seen to draw random numbers, so that each example needs its own seed."""
    _generators: list[Any] | None = None
    """The random generators that the data set and the collate function hold, once they have been looked for."""

    def __getitem__(self, wanted: BatchIndices) -> Any:
        first_row = wanted.rows[0] if wanted.rows else 0
        if wanted.key is None:
            batch = self._collate_examples(self._load_examples(wanted.indices))
        else:
            with rng.isolated(with_gpus=False), self._preserving_own_generators():
                examples = self._load_seeded_examples(wanted.indices, wanted.key, first_row)
                self._seed(wanted.key)
                batch = self._collate_examples(examples)
        if wanted.rows is None:
            return batch
        shard = PinnedShard(batch, first_row, is_empty=not wanted.rows)
        shard.whole_indices = wanted.whole
        return shard

    def _load_seeded_examples(self, indices: list[Any], key: int, first_row: int) -> Any:
        """Load each example under a seed that follows from `key` and its row in the notional batch.

        Seeding takes longer than indexing a tensor, so it begins only once the data set is seen to draw.
        """
        if not self._is_random:
            own_states = self._own_states()
            examples, has_drawn = rng.call_and_detect_draws(lambda: self._load_examples(indices))
            if not has_drawn and rng.are_equal_states(self._own_states(), own_states):
                return examples
            if not isinstance(examples, list):  # `__getitems__` makes the batch itself, so rows cannot be taken apart.
                self._seed(rng.key_of(key, first_row))
                return self._load_examples(indices)
            self._is_random = True
        examples = []
        for row, index in enumerate(indices, first_row):
            self._seed(rng.key_of(key, row))
            examples += self._load_examples([index])
        return examples

    def _seed(self, key: int) -> None:
        rng.seed(key)
        for index, generator in enumerate(self._generators or ()):
            rng.seed_generator(generator, rng.key_of(key, index))

    def _own_states(self) -> list[Any]:
        return [rng.generator_state(generator) for generator in self._generators or ()]

    @contextmanager
    def _preserving_own_generators(self) -> Iterator[None]:
        if self._generators is None:
            self._generators = generators_in([self.dataset, self.collate])
        states = self._own_states()
        try:
            yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                rng.set_generator_state(generator, state)

    def _load_examples(self, indices: list[Any]) -> Any:
        load_many = getattr(self.dataset, "__getitems__", None) if self.batched else None
        if load_many:
            return load_many(indices)
        return [self.dataset[index] for index in indices]

    def _collate_examples(self, examples: Any) -> Any:
        return self.collate(examples if self.batched else examples[0])


@dataclass
class WorkerStart:
    """Is the `worker_init_fn` of a loader over a `BatchDataset`. It makes `get_worker_info()` give the user's data set.

    The worker itself keeps the `BatchDataset`, and so still loads from that.
    """

    users_function: Callable[[int], object] | None

    def __call__(self, worker_id: int) -> None:
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)  # Its own `__setattr__` refuses.
        if self.users_function is not None:
            self.users_function(worker_id)


class PinnedShard(Shard):
    """Lets a DataLoader with `pin_memory=True` pin the tensors inside a shard."""

    whole_indices: BatchIndices | None = None

    def pin_memory(self) -> Shard:
        self.data = _compat.pin_batch(self.data)
        return self


def identity(batch: Any) -> Any:
    """Return the batch as it is. This is the collate function for a data set that makes whole batches."""
    return batch
