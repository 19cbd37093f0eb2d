"""Wraps a user's loader, so that it can serve several ranks, be resumed, and accumulate."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader, default_collate

from isobatch.adapters.lightning import _compat, batch_groups
from isobatch.adapters.lightning.accumulation import grouping_of
from isobatch.adapters.lightning.batch_groups import Grouping
from isobatch.adapters.lightning.batch_hooks import has_data_hook
from isobatch.adapters.lightning.data_order import DataOrder, ResumePosition
from isobatch.data import loaders
from isobatch.data.shards import BatchDataset, PinnedShard, RankSampler, WorkerStart, identity
from isobatch.distributed import Ranks
from isobatch.errors import UsageError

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

    On one device, with no `position` and no accumulation, it is the user's own, which then gives what it gives plain
    Lightning. A wrapper has the length and the attributes of the user's loader, even where it yields groups of batches.
    """
    if trainer.predicting:
        return loader
    loader = unwrap_loader(loader)  # A `CombinedLoader` that is loaded again still holds the earlier wrappers.
    loaders.set_batch_sampler_epoch(loader, trainer.current_epoch)
    if trainer.world_size > 1 or position is not None:
        loaders.unshard_distributed_samplers(loader)
    if position is None:
        if trainer.world_size > 1 and loaders.draws_batches_of_indices(loader):
            return ShardedLoader(loader, trainer, None)
        return wrap_for_groups(loader, trainer) if _present_grouping(trainer).size > 1 else loader
    if not loaders.draws_indices(loader):
        return SeededLoader(loader, trainer, DataOrder(position, loader, loader, trainer))
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return ShardedLoader(loader, trainer, DataOrder(position, loader, sampler, trainer))


def wrap_for_groups(loader: Any, trainer: Trainer) -> Any:
    """Return a training loader whose passes follow `accumulate_grad_batches`. Every wrapper's do."""
    return loader if isinstance(loader, SeededLoader) else SeededLoader(loader, trainer, None)


def group_size_of_pass(loader: Any) -> int:
    """Return how many of the user's batches make one in the latest pass over what `wrap_loader` returned."""
    return loader._grouping.size if isinstance(loader, SeededLoader) else 1


def notional_batch_sizes(loader: Any, trainer: Trainer) -> list[int]:
    """Return the rows of the full notional batches of the present stage's loader, and of a short last one."""
    return _present_grouping(trainer).batch_sizes(loader)


def unwrap_loader(loader: Any) -> Any:
    """Return the user's loader, given what `wrap_loader` returned for it."""
    return loader._loader if isinstance(loader, SeededLoader) else loader


def present_loader(trainer: Trainer, index: int) -> Any:
    """Return the present stage's loader with that index. In training, return the dict or list of all of them."""
    if trainer.training:
        return trainer.train_dataloader
    loader: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    if isinstance(loader, dict):
        loader = list(loader.values())
    is_list_of_loaders = isinstance(loader, list | tuple) and index < len(loader)
    return loader[index] if is_list_of_loaders else loader


def is_last_batch(trainer: Trainer) -> bool:
    """Return whether the present batch is the last that the run allows, or the last full one before a short one."""
    if trainer.global_step + 1 == trainer.max_steps:
        return True
    if trainer.current_epoch + 1 != trainer.max_epochs:
        return False
    batches_left = trainer.num_training_batches - _compat.batches_completed_in_epoch(trainer) - 1
    is_before_last = 0 < batches_left <= grouping_of(trainer).size
    return trainer.is_last_batch or (
        is_before_last and len(notional_batch_sizes(trainer.train_dataloader, trainer)) > 1
    )


class BatchSamplerEpochSetter(Callback):
    """Calls `set_epoch` on the training loaders' batch samplers, which Lightning leaves out."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for loader in loaders.flatten_loaders(trainer.train_dataloader):
            loaders.set_batch_sampler_epoch(loader, trainer.current_epoch)


class SeededLoader(_compat.LoaderWrapper):
    """Stands in for any loader, groups its batches in training, and lets a `DataOrder` seed its passes."""

    def __init__(self, loader: Any, trainer: Trainer, order: DataOrder | None) -> None:
        self._loader = loader
        self._trainer = trainer
        self._order = order
        self._training = trainer.training
        self._grouping = Grouping()
        self._rebuilt: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        try:
            self._prepare_pass()
        except UsageError as error:  # Lightning's teardown would hide an error from `iter` behind one of its own.
            return _raise_on_first_batch(error)
        return self._begin_pass()

    def wrapped_loaders(self) -> list[Any]:
        return [self._loader, self._rebuilt]

    def _begin_pass(self) -> Iterator[Any]:
        return iter(self._rebuilt) if self._order is None else self._order.batches(self._rebuilt)

    def _prepare_pass(self) -> None:
        """Build the loader that is really read, unless the last pass's will do. It may have persistent workers."""
        grouping = grouping_of(self._trainer) if self._training else Grouping()
        if self._rebuilt is not None and grouping == self._grouping:
            return
        if grouping.size > 1:
            batch_groups.require_groupable(self._loader, grouping.size)
        self._grouping, self._rebuilt = grouping, None
        if self._order is not None:
            self._order.regroup(grouping)
        self._rebuilt = self._rebuild()

    def _rebuild(self) -> Any:
        if self._grouping.size == 1:
            return self._loader
        # Under `seed_everything(workers=True)`, Lightning gives this wrapper a `worker_init_fn`. An order needs none.
        source = self if self._order is None else self._loader
        options = {name: getattr(source, name) for name in _COPIED_OPTIONS}
        return batch_groups.regroup(self._loader, self._grouping, **options)


class ShardedLoader(SeededLoader):
    """Rebuilds a DataLoader so that its batches follow rank 0's sampler, and each rank loads only its own rows.

    With a `DataOrder`, an example's randomness follows from its place in the run, and not from the worker or rank that
    loads it.

    A collate function may look at the whole batch (to pad, crop or mix), and then part of a batch is not the same as
    a batch of the part. So rows are shared out before loading only with the default one, or when the module's
    `split_batch` shows that it expects parts to be padded on their own. Otherwise every rank loads all the rows.
    """

    def _begin_pass(self) -> Iterator[Any]:
        if self._order is None:
            return map(self._with_whole_batch, self._rebuilt)
        # Workers start on their pass at once, and a seeded pass must not start before the epoch's hooks have run.
        return map(self._with_whole_batch, _iterate_lazily(self._rebuilt))

    def _with_whole_batch(self, batch: Any) -> Any:
        """Let a shard load the rest of its batch here in the main process, should the whole be needed."""
        if isinstance(batch, PinnedShard):
            batch.load_whole = partial(self._rebuilt.dataset.__getitem__, batch.whole_indices)
        return batch

    def _rebuild(self) -> DataLoader[Any]:
        """Return a DataLoader around the user's sampler, data set and collate function, whose items are batches."""
        loader = self._loader
        options = {name: getattr(loader, name) for name in _COPIED_OPTIONS}
        options["worker_init_fn"] = WorkerStart(loader.worker_init_fn)
        if self._order is not None:
            # How often a DataLoader draws from its generator depends on its workers, so it gets one of its own.
            options["generator"] = torch.Generator()
            options["num_workers"] = self._order.workers
        batched = loader.batch_sampler is not None
        indices = loader.batch_sampler if batched else loader.sampler
        collate = loader.collate_fn
        if self._grouping.size > 1:
            collate = batch_groups.group_collate(loader, self._grouping.size) if batched else collate
            if self._order is None:  # An order groups the indices itself.
                indices = batch_groups.GroupSampler(loader, self._grouping)
        sampler = RankSampler(
            sampler=indices,
            batched=batched,
            ranks=Ranks(self._trainer.global_rank, self._trainer.world_size),
            shards=batched and self._can_shard_indices(),
            with_keys=None if self._order is None else self._order.keyed_indices,
            group=getattr(self._trainer, "batch_norm_group", None) or 1,
        )
        dataset = BatchDataset(loader.dataset, collate, batched)
        return DataLoader(dataset, batch_size=None, sampler=sampler, collate_fn=identity, **options)

    def _can_shard_indices(self) -> bool:
        """Return whether a rank that loads only its own rows gets what it would get by slicing the whole batch."""
        trainer = self._trainer
        module = trainer.lightning_module
        has_hook = has_data_hook(trainer, "on_before_batch_transfer")
        is_combined = self._training and trainer.train_dataloader is not self
        collates_by_row = self._loader.collate_fn is default_collate or hasattr(module, "split_batch")
        return trainer.world_size > 1 and collates_by_row and not has_hook and not is_combined


def _present_grouping(trainer: Trainer) -> Grouping:
    return grouping_of(trainer) if trainer.training else Grouping()


def _raise_on_first_batch(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def _iterate_lazily(loader: Iterable[Any]) -> Iterator[Any]:
    """Yield the loader's batches, but call `iter` on it only when the first is asked for."""
    yield from loader
