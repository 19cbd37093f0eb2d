"""Loaders that yield whole notional batches, made to serve several ranks and to be resumed.

A user's DataLoader made again around its own sampler, data set and collate function.
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, default_collate

from isobatch import rng
from isobatch.batches.splitter import even_cuts
from isobatch.data_order import DataOrder, ResumePosition, set_epoch
from isobatch.distributed import Ranks, Shard

_CARRIED_OVER = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class SeededLoader:
    """Any loader, with its passes made by a course."""

    def __init__(self, loader: Any, course: DataOrder | None) -> None:
        self._loader, self._course = loader, course

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader) if self._course is None else self._course.batches()


class ShardedLoader(SeededLoader):
    """Its batches follow rank 0's sampler, and each rank decodes only its own rows. With a course, an example's
    randomness follows from its place in the run, and not from the worker or rank that decodes it.

    A collate function may look at the whole batch (to pad, crop or mix), and then part of a batch is not the same as
    a batch of the part. So rows are shared out before decoding only with the default one, or when the module's
    `split_batch` shows that it expects parts to be padded on their own. Otherwise every rank decodes all the rows.
    """

    def __init__(self, loader: DataLoader[Any], trainer: Trainer, course: DataOrder | None) -> None:
        super().__init__(loader, course)
        self._trainer, self._training = trainer, trainer.training
        self._inner: DataLoader[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._inner is None:
            loader, ranks = self._loader, Ranks(self._trainer.global_rank, self._trainer.world_size)
            options = {name: getattr(loader, name) for name in _CARRIED_OVER}
            if self._course is not None:  # the number of times that a loader draws from it depends on its workers
                options["generator"] = torch.Generator()
                options["num_workers"] = min(loader.num_workers, self._course.most_workers or loader.num_workers)
            batched = loader.batch_sampler is not None
            sampler = loader.batch_sampler if batched else loader.sampler
            self._inner = DataLoader(
                _Rows(loader.dataset, loader.collate_fn, batched),
                batch_size=None,
                sampler=_Orders(sampler, batched, ranks, batched and self._may_share(), self._course),
                collate_fn=_as_it_is,
                **options,
            )
        # Workers start on their pass at once, so with a course they must not start before the epoch's hooks have run.
        return iter(self._inner) if self._course is None else _lazily(self._inner)

    def _may_share(self) -> bool:
        trainer, module = self._trainer, self._trainer.lightning_module
        holders = (module, getattr(trainer, "datamodule", None))
        hooked = any(holder and is_overridden("on_before_batch_transfer", holder) for holder in holders)
        combined = self._training and trainer.train_dataloader is not self
        per_row = self._loader.collate_fn is default_collate or hasattr(module, "split_batch")
        return trainer.world_size > 1 and per_row and not hooked and not combined


class _PinnedShard(Shard):
    def pin_memory(self) -> Shard:
        self.data = torch.utils.data._utils.pin_memory.pin_memory(self.data)
        return self


@dataclass
class _BatchIndices:
    """What one rank decodes for one batch."""

    indices: list[Any]
    key: int | None
    rows: list[int] | None = None
    """Where they stand in the batch, if they are only this rank's share of it."""


@dataclass
class _Orders:
    sampler: Iterable[Any]
    batched: bool
    ranks: Ranks
    share: bool
    course: DataOrder | None

    def __iter__(self) -> Iterator[_BatchIndices]:
        # Every rank draws, so that all use up the same random numbers.
        drawn = self.course.orders(self.sampler) if self.course else ((None, item) for item in self.sampler)
        own = (_BatchIndices(list(item) if self.batched else [item], key) for key, item in drawn)
        while (order := self.ranks.broadcast(next(own, None))) is not None:
            if self.share:
                rows = even_cuts(len(order.indices), self.ranks.size)[self.ranks.rank]
                order = _BatchIndices([order.indices[row] for row in rows or [0]], order.key, rows)
            yield order


@dataclass
class _Rows(Dataset[Any]):
    dataset: Any
    collate: Any
    batched: bool
    _is_random: bool = False

    def __getattr__(self, name: str) -> Any:
        """A worker_init_fn reaches the data set through get_worker_info()."""
        return getattr(object.__getattribute__(self, "dataset"), name)

    def __getitem__(self, order: _BatchIndices) -> Any:
        first = order.rows[0] if order.rows else 0
        if order.key is None:
            batch = self._collated(self._fetched(order.indices))
        else:
            with rng.preserve_rng():
                examples = self._keyed(order.indices, order.key, first)
                rng.seed(order.key)
                batch = self._collated(examples)
        return batch if order.rows is None else _PinnedShard(batch, first, not order.rows)

    def _keyed(self, indices: list[Any], key: int, first: int) -> Any:
        """Seeding takes longer than indexing a tensor, so it waits until the data set is seen to draw."""
        if not self._is_random:
            examples, self._is_random = rng.watched(lambda: self._fetched(indices))
            if not self._is_random:
                return examples
            if not isinstance(examples, list):  # `__getitems__` makes the batch itself, so rows cannot be taken apart
                self._is_random = False
                rng.seed(rng.key_of(key, first))
                return self._fetched(indices)
        examples = []
        for row, index in enumerate(indices, first):
            rng.seed(rng.key_of(key, row))
            examples += self._fetched([index])
        return examples

    def _fetched(self, indices: list[Any]) -> Any:
        fetch = getattr(self.dataset, "__getitems__", None) if self.batched else None
        return fetch(indices) if fetch else [self.dataset[index] for index in indices]

    def _collated(self, examples: Any) -> Any:
        return self.collate(examples if self.batched else examples[0])


def _lazily(loader: Iterable[Any]) -> Iterator[Any]:
    yield from loader


def _as_it_is(batch: Any) -> Any:
    return batch


class SetEpoch(Callback):
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for loader in _flattened(trainer.train_dataloader):
            set_epoch(loader, trainer.current_epoch)


def prepare(loader: Any, trainer: Trainer, start: ResumePosition | None) -> Any:
    """On one device and with no `start`, the loader is used as it is, and so gives what it gives plain Lightning."""
    if trainer.predicting:
        return loader
    set_epoch(loader, trainer.current_epoch)
    if trainer.world_size == 1 and start is None:
        return loader
    for sampler in (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)):
        if isinstance(sampler, DistributedSampler):  # it would tie the notional batch to the world size
            sampler.num_replicas, sampler.rank = 1, 0
            sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    if start is None:
        return (
            ShardedLoader(loader, trainer, None) if _is_indexed(loader) and loader.batch_sampler is not None else loader
        )
    course = DataOrder(start, loader, trainer)
    return ShardedLoader(loader, trainer, course) if _is_indexed(loader) else SeededLoader(loader, course)


def share_generators(ranks: Ranks) -> None:
    """Give every rank the first one's random state, so that loaders which each rank reads in full agree."""
    if ranks.size > 1:
        rng.set_state(ranks.broadcast(rng.state()))


def first_batch(loader: Any) -> Any:
    """The loader's first batch, drawn from a copy of its sampler where it has one, so that its order is untouched."""
    if isinstance(loader, dict):
        return {name: first_batch(item) for name, item in loader.items()}
    if isinstance(loader, list | tuple) and loader and all(isinstance(item, DataLoader) for item in loader):
        return [first_batch(item) for item in loader]
    if _is_indexed(loader) and loader.batch_sampler is not None:
        sampler = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
        loader = DataLoader(loader.dataset, batch_sampler=[next(iter(sampler))], collate_fn=loader.collate_fn)
    return next(iter(loader))


def _is_indexed(loader: Any) -> bool:
    """Whether it is a plain DataLoader that draws indices. A subclass may iterate in a way of its own."""
    plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return plain and not isinstance(loader.dataset, IterableDataset)


def _flattened(loaders: Any) -> list[Any]:
    if isinstance(loaders, dict | list | tuple):
        items = loaders.values() if isinstance(loaders, dict) else loaders
        return [loader for item in items if hasattr(item, "batch_sampler") for loader in _flattened(item)]
    return [loaders]
