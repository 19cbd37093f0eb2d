"""Loaders that yield whole notional batches, made to serve several ranks."""

import copy
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, default_collate

from isobatch.batches.cutter import even_cuts
from isobatch.engine.shares import Share
from isobatch.step.ranks import Ranks


class SetEpoch(Callback):
    """Lightning tells a loader's sampler the epoch, but never its batch sampler."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for loader in _flattened(trainer.train_dataloader):
            _set_epoch(loader, trainer.current_epoch)


def prepare(loader: Any, trainer: Trainer) -> Any:
    if trainer.predicting:
        return loader
    _set_epoch(loader, trainer.current_epoch)
    if trainer.world_size == 1:
        return loader
    for sampler in (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)):
        if isinstance(sampler, DistributedSampler):  # it would tie the notional batch to the world size
            sampler.num_replicas, sampler.rank = 1, 0
            sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    return RankLoader(loader, trainer) if _is_indexed(loader) else loader


def share_generators(ranks: Ranks) -> None:
    """Give every rank the first one's random state, so that loaders which each rank reads in full agree."""
    if ranks.size > 1:
        python, numpy, own = ranks.broadcast((random.getstate(), np.random.get_state(), torch.get_rng_state()))
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(own)


def first_batch(loader: Any) -> Any:
    """The loader's first batch, drawn from a copy of its sampler where it has one, so that its order is untouched."""
    if isinstance(loader, dict):
        return {name: first_batch(item) for name, item in loader.items()}
    if isinstance(loader, list | tuple) and loader and all(isinstance(item, DataLoader) for item in loader):
        return [first_batch(item) for item in loader]
    if _is_indexed(loader):
        sampler = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
        loader = DataLoader(loader.dataset, batch_sampler=[next(iter(sampler))], collate_fn=loader.collate_fn)
    return next(iter(loader))


class RankLoader:
    """A DataLoader whose batches follow rank 0's sampler, and of which each rank decodes only its own rows.

    A collate function may look at the whole batch (to pad, crop or mix), and then part of a batch is not the same as
    a batch of the part. So rows are shared out before decoding only with the default one, or when the module's
    `split_batch` shows that it expects parts to be padded on their own. Otherwise every rank decodes all the rows.
    """

    def __init__(self, loader: DataLoader[Any], trainer: Trainer) -> None:
        self._loader, self._trainer, self._training = loader, trainer, trainer.training
        self._inner: DataLoader[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self._inner is None:
            loader, ranks = self._loader, Ranks(self._trainer.global_rank, self._trainer.world_size)
            self._inner = DataLoader(
                _Rows(loader.dataset, loader.collate_fn),
                batch_size=None,
                sampler=_Orders(loader.batch_sampler or (), ranks, self._may_share()),
                collate_fn=_as_it_is,
                **{name: getattr(loader, name) for name in _CARRIED_OVER},
            )
        return iter(self._inner)

    def _may_share(self) -> bool:
        trainer, module = self._trainer, self._trainer.lightning_module
        holders = (module, getattr(trainer, "datamodule", None))
        hooked = any(holder and is_overridden("on_before_batch_transfer", holder) for holder in holders)
        combined = self._training and trainer.train_dataloader is not self
        per_row = self._loader.collate_fn is default_collate or hasattr(module, "split_batch")
        return per_row and not hooked and not combined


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


class _PinnedShare(Share):
    def pin_memory(self) -> Share:
        self.data = torch.utils.data._utils.pin_memory.pin_memory(self.data)
        return self


@dataclass
class _Orders:
    """For each batch, the indices that this rank decodes: as a `Share`, or all of them as a list."""

    batch_sampler: Iterable[Any]
    ranks: Ranks
    share: bool

    def __iter__(self) -> Iterator[Any]:
        own = iter(self.batch_sampler)  # every rank draws, so that all use up the same random numbers
        while (indices := self.ranks.broadcast(_listed(next(own, None)))) is not None:
            rows = even_cuts(len(indices), self.ranks.size)[self.ranks.rank]
            mine = Share([indices[row] for row in rows or [0]], rows[0] if rows else 0, not rows)
            yield mine if self.share else indices


@dataclass
class _Rows(Dataset[Any]):
    dataset: Any
    collate: Any

    def __getattr__(self, name: str) -> Any:
        """A worker_init_fn reaches the data set through get_worker_info()."""
        return getattr(object.__getattribute__(self, "dataset"), name)

    def __getitem__(self, order: Any) -> Any:
        indices = order.data if isinstance(order, Share) else order
        fetch = getattr(self.dataset, "__getitems__", None)
        batch = self.collate(fetch(indices) if fetch else [self.dataset[index] for index in indices])
        return _PinnedShare(batch, order.first_row, order.is_empty) if isinstance(order, Share) else batch


def _as_it_is(batch: Any) -> Any:
    return batch


def _listed(indices: Any) -> list[Any] | None:
    return None if indices is None else list(indices)


def _is_indexed(loader: Any) -> bool:
    """Whether it is a plain DataLoader that batches indices. A subclass may iterate in a way of its own."""
    plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return plain and loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def _flattened(loaders: Any) -> list[Any]:
    if isinstance(loaders, dict | list | tuple):
        items = loaders.values() if isinstance(loaders, dict) else loaders
        return [loader for item in items if hasattr(item, "batch_sampler") for loader in _flattened(item)]
    return [loaders]


def _set_epoch(loader: Any, epoch: int) -> None:
    if callable(set_epoch := getattr(getattr(loader, "batch_sampler", None), "set_epoch", None)):
        set_epoch(epoch)
