"""Loaders that yield whole notional batches, made to serve several ranks and to be resumed."""

import copy
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from isobatch import streams
from isobatch.step.ranks import Ranks
from isobatch.wiring.course import Course, Start, set_epoch
from isobatch.wiring.rebuilt import Rebuilt, Wrapped


class SetEpoch(Callback):
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for loader in _flattened(trainer.train_dataloader):
            set_epoch(loader, trainer.current_epoch)


def prepare(loader: Any, trainer: Trainer, start: Start | None) -> Any:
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
        return Rebuilt(loader, trainer, None) if _is_indexed(loader) and loader.batch_sampler is not None else loader
    course = Course(start, loader, trainer)
    return Rebuilt(loader, trainer, course) if _is_indexed(loader) else Wrapped(loader, course)


def share_generators(ranks: Ranks) -> None:
    """Give every rank the first one's random state, so that loaders which each rank reads in full agree."""
    if ranks.size > 1:
        streams.set_state(ranks.broadcast(streams.state()))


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
