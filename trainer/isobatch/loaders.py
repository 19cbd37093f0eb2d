"""Wraps a loader of whole notional batches, so that it can serve several ranks and be resumed."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, default_collate

from isobatch import _compat, rng
from isobatch.attributes.tracker import generators_in
from isobatch.batches.splitter import split_evenly
from isobatch.data_order import DataOrder, ResumePosition, set_batch_sampler_epoch
from isobatch.distributed import Ranks, Shard

_COPIED_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)
"""The arguments that a rebuilt DataLoader takes from the user's."""


def wrap_loader(loader: Any, trainer: Trainer, position: ResumePosition | None) -> Any:
    """Return the loader that Lightning should read in place of the user's.

    On one device and with no `position` it is the user's own, which then gives what it gives plain Lightning.
    """
    if trainer.predicting:
        return loader
    loader = unwrap_loader(loader)  # A `CombinedLoader` that is loaded again still holds the earlier wrappers.
    set_batch_sampler_epoch(loader, trainer.current_epoch)
    if trainer.world_size == 1 and position is None:
        return loader
    _unshard_distributed_samplers(loader)
    if position is None:
        return ShardedLoader(loader, trainer, None) if _draws_batches_of_indices(loader) else loader
    if not _draws_indices(loader):
        return SeededLoader(loader, DataOrder(position, loader, loader, trainer))
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return ShardedLoader(loader, trainer, DataOrder(position, loader, sampler, trainer))


def unwrap_loader(loader: Any) -> Any:
    """Return the user's loader, given what `wrap_loader` returned for it."""
    return loader._loader if isinstance(loader, SeededLoader) else loader


def first_batch(loader: Any) -> Any:
    """Return the first batch of a loader, or of a dict or list of them. A sampler is copied, to keep its order."""
    if isinstance(loader, dict):
        return {name: first_batch(item) for name, item in loader.items()}
    if isinstance(loader, list | tuple) and loader and all(isinstance(item, DataLoader) for item in loader):
        return [first_batch(item) for item in loader]
    if _draws_batches_of_indices(loader):
        not_copied = {id(loader.dataset): loader.dataset}
        sampler = copy.deepcopy(loader.batch_sampler, not_copied)
        indices = next(iter(sampler))
        loader = DataLoader(loader.dataset, batch_sampler=[indices], collate_fn=loader.collate_fn)
    return next(iter(loader))


def sample_batches(loader: Any, requests: Iterable[tuple[int, int]]) -> list[Any]:
    """Return a batch for each pair of a number of rows and a seed, or none if the loader draws no indices.

    The rows lie evenly over the data set. A loader that has workers loads them in one, as its data set may rely on.
    """
    if not _draws_indices(loader):
        return []
    batched = loader.batch_sampler is not None
    size = len(loader.dataset)
    wanted = []
    for rows, key in requests:
        count = min(rows, size) if batched else 1
        wanted.append(_BatchIndices([row * (size - 1) // max(1, count - 1) for row in range(count)], key))
    workers = min(1, loader.num_workers)
    options = {"worker_init_fn": loader.worker_init_fn, "multiprocessing_context": loader.multiprocessing_context}
    dataset = _BatchDataset(loader.dataset, loader.collate_fn, batched)
    with rng.preserve_rng():
        return list(DataLoader(dataset, None, sampler=wanted, collate_fn=_identity, num_workers=workers, **options))


def batch_sizes(loader: Any) -> list[int]:
    """Return the size of a loader's full batches and of its short last one, as far as they are known.

    Of several loaders that are read together, the one with the largest batches counts.
    """
    if isinstance(loader, dict | list | tuple):
        return max(map(batch_sizes, _flatten_loaders(loader)), default=[])
    size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    if not isinstance(size, int):
        return []
    try:
        remainder = 0 if loader.drop_last else len(loader.sampler) % size
    except (AttributeError, TypeError):
        remainder = 0
    return [size, remainder] if remainder else [size]


def is_batch_first(loader: Any) -> bool:
    """Return whether the loader is known to stack its examples along the first axis."""
    return getattr(loader, "collate_fn", None) is default_collate and loader.batch_sampler is not None


def synchronize_rng(ranks: Ranks) -> None:
    """Give every rank the first one's random state, so that loaders which each rank reads in full agree."""
    if ranks.size > 1:
        rng.set_state(ranks.broadcast(rng.get_state()))


class BatchSamplerEpochSetter(Callback):
    """Calls `set_epoch` on the training loaders' batch samplers, which Lightning leaves out."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for loader in _flatten_loaders(trainer.train_dataloader):
            set_batch_sampler_epoch(loader, trainer.current_epoch)


class SeededLoader:
    """Stands in for any loader, and lets a `DataOrder` seed its passes."""

    def __init__(self, loader: Any, order: DataOrder | None) -> None:
        self._loader = loader
        self._order = order

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader) if self._order is None else self._order.batches()


class ShardedLoader(SeededLoader):
    """Rebuilds a DataLoader so that its batches follow rank 0's sampler, and each rank loads only its own rows.

    With a `DataOrder`, an example's randomness follows from its place in the run, and not from the worker or rank that
    loads it.

    A collate function may look at the whole batch (to pad, crop or mix), and then part of a batch is not the same as
    a batch of the part. So rows are shared out before loading only with the default one, or when the module's
    `split_batch` shows that it expects parts to be padded on their own. Otherwise every rank loads all the rows.
    """

    def __init__(self, loader: DataLoader[Any], trainer: Trainer, order: DataOrder | None) -> None:
        super().__init__(loader, order)
        self._trainer = trainer
        self._training = trainer.training
        self._rebuilt: DataLoader[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._rebuilt is None:
            self._rebuilt = self._rebuild()
        if self._order is None:
            return map(self._with_whole_batch, self._rebuilt)
        # Workers start on their pass at once, and a seeded pass must not start before the epoch's hooks have run.
        return map(self._with_whole_batch, _iterate_lazily(self._rebuilt))

    def _with_whole_batch(self, batch: Any) -> Any:
        """Let a shard load the rest of its batch here in the main process, should the whole be needed."""
        if isinstance(batch, _PinnedShard) and self._rebuilt is not None:
            batch.load_whole = partial(self._rebuilt.dataset.__getitem__, batch.whole_indices)
        return batch

    def _rebuild(self) -> DataLoader[Any]:
        """Return a DataLoader around the user's sampler, data set and collate function, whose items are batches."""
        loader = self._loader
        options = {name: getattr(loader, name) for name in _COPIED_OPTIONS}
        if self._order is not None:
            # How often a DataLoader draws from its generator depends on its workers, so it gets one of its own.
            options["generator"] = torch.Generator()
            options["num_workers"] = self._order.workers
        batched = loader.batch_sampler is not None
        sampler = _RankSampler(
            sampler=loader.batch_sampler if batched else loader.sampler,
            batched=batched,
            ranks=Ranks(self._trainer.global_rank, self._trainer.world_size),
            shards=batched and self._can_shard_indices(),
            order=self._order,
            group=getattr(self._trainer, "batch_norm_group", None) or 1,
        )
        dataset = _BatchDataset(loader.dataset, loader.collate_fn, batched)
        return DataLoader(dataset, batch_size=None, sampler=sampler, collate_fn=_identity, **options)

    def _can_shard_indices(self) -> bool:
        """Return whether a rank that loads only its own rows gets what it would get by slicing the whole batch."""
        trainer = self._trainer
        module = trainer.lightning_module
        hook_holders = (module, getattr(trainer, "datamodule", None))
        has_hook = any(holder and _compat.is_overridden("on_before_batch_transfer", holder) for holder in hook_holders)
        is_combined = self._training and trainer.train_dataloader is not self
        collates_by_row = self._loader.collate_fn is default_collate or hasattr(module, "split_batch")
        return trainer.world_size > 1 and collates_by_row and not has_hook and not is_combined


@dataclass
class _BatchIndices:
    """Says what one rank loads for one batch."""

    indices: list[Any]
    key: int | None
    """What seeds the loading, in a run with a `DataOrder`."""
    rows: list[int] | None = None
    """Where the indices stand in the batch, if they are only this rank's shard of it."""
    whole: "_BatchIndices | None" = None
    """The whole batch's indices, if these are a shard's."""


@dataclass
class _RankSampler:
    """Yields this rank's `_BatchIndices` for each item of rank 0's sampler."""

    sampler: Iterable[Any]
    batched: bool
    """Whether the sampler yields lists of indices. Otherwise each item of the data set is a whole batch."""
    ranks: Ranks
    shards: bool
    """Whether this rank gets only its own rows."""
    order: DataOrder | None
    group: int
    """The rows of a BatchNorm group, which stay on one rank."""

    def __iter__(self) -> Iterator[_BatchIndices]:
        # Every rank draws, although only rank 0's items count, so that all use up the same random numbers.
        if self.order is None:
            keyed_items: Iterator[tuple[int | None, Any]] = ((None, item) for item in self.sampler)
        else:
            keyed_items = self.order.keyed_indices(self.sampler)
        own_batches = (_BatchIndices(list(item) if self.batched else [item], key) for key, item in keyed_items)
        while True:
            batch = self.ranks.broadcast(next(own_batches, None))
            if batch is None:
                return
            yield self._shard(batch) if self.shards else batch

    def _shard(self, batch: _BatchIndices) -> _BatchIndices:
        rows = split_evenly(len(batch.indices), self.ranks.size, self.group)[self.ranks.rank]
        loaded_rows = rows or [0]  # A rank with no rows still needs a batch for its hooks to see.
        return _BatchIndices([batch.indices[row] for row in loaded_rows], batch.key, rows, batch)


@dataclass
class _BatchDataset(Dataset[Any]):
    """Loads and collates the batch that a `_BatchIndices` describes, from the user's data set."""

    dataset: Any
    collate: Any
    batched: bool
    _is_random: bool = False
    """Whether the data set has been seen to draw random numbers, so that each example needs its own seed."""
    _generators: list[Any] | None = None
    """Those that the data set and the collate function keep for themselves, once they have been looked for."""

    def __getattr__(self, name: str) -> Any:
        """Return the attribute of the user's data set, which a `worker_init_fn` reaches by `get_worker_info()`."""
        return getattr(object.__getattribute__(self, "dataset"), name)

    def __getitem__(self, wanted: _BatchIndices) -> Any:
        first_row = wanted.rows[0] if wanted.rows else 0
        if wanted.key is None:
            batch = self._collate_examples(self._load_examples(wanted.indices))
        else:
            with rng.preserve_rng(), self._preserving_own_generators():
                examples = self._load_seeded_examples(wanted.indices, wanted.key, first_row)
                self._seed(wanted.key)
                batch = self._collate_examples(examples)
        if wanted.rows is None:
            return batch
        shard = _PinnedShard(batch, first_row, is_empty=not wanted.rows)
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


class _PinnedShard(Shard):
    """Lets a DataLoader with `pin_memory=True` pin the tensors inside a shard."""

    whole_indices: _BatchIndices | None = None

    def pin_memory(self) -> Shard:
        self.data = _compat.pin_batch(self.data)
        return self


def _unshard_distributed_samplers(loader: Any) -> None:
    """Make a `DistributedSampler` cover all the data. It would otherwise tie the notional batch to the world size."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    for sampler in (getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)):
        if isinstance(sampler, DistributedSampler):
            sampler.num_replicas = 1
            sampler.rank = 0
            sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]


def _draws_indices(loader: Any) -> bool:
    """Return whether it is a plain DataLoader with a sampler. A subclass may iterate in a way of its own."""
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return is_plain and not isinstance(loader.dataset, IterableDataset)


def _draws_batches_of_indices(loader: Any) -> bool:
    return _draws_indices(loader) and loader.batch_sampler is not None


def _flatten_loaders(loaders: Any) -> list[Any]:
    """Return one loader as a list, or the loaders in a dict, list or tuple that have a `batch_sampler` attribute."""
    if not isinstance(loaders, dict | list | tuple):
        return [loaders]
    flat = []
    for item in loaders.values() if isinstance(loaders, dict) else loaders:
        if hasattr(item, "batch_sampler"):
            flat += _flatten_loaders(item)
    return flat


def _iterate_lazily(loader: Iterable[Any]) -> Iterator[Any]:
    """Yield the loader's batches, but call `iter` on it only when the first is asked for."""
    yield from loader


def _identity(batch: Any) -> Any:
    return batch
