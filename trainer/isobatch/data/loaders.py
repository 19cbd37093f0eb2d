"""Reads the sizes and the first batches of a user's loader, and adjusts its samplers."""

import copy
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from isobatch import rng
from isobatch.data.shards import BatchDataset, BatchIndices, WorkerStart, identity


def first_batch(loader: Any) -> Any:
    """Return the first batch of a loader, or of a dict or list of them. A sampler is copied, to keep its order."""
    if isinstance(loader, dict):
        return {name: first_batch(item) for name, item in loader.items()}
    if isinstance(loader, list | tuple) and loader and all(isinstance(item, DataLoader) for item in loader):
        return [first_batch(item) for item in loader]
    if draws_batches_of_indices(loader):
        not_copied = {id(loader.dataset): loader.dataset}
        sampler = copy.deepcopy(loader.batch_sampler, not_copied)
        indices = next(iter(sampler))
        loader = DataLoader(loader.dataset, batch_sampler=[indices], collate_fn=loader.collate_fn)
    return next(iter(loader))


def sample_batches(loader: Any, requests: Iterable[tuple[int, int]]) -> list[Any]:
    """Return a batch for each pair of a number of rows and a seed, or none if the loader draws no indices.

    The rows lie evenly over the data set. A loader that has workers loads them in one, as its data set may rely on.
    """
    if not draws_indices(loader):
        return []
    batched = loader.batch_sampler is not None
    size = len(loader.dataset)
    wanted = []
    for rows, key in requests:
        count = min(rows, size) if batched else 1
        wanted.append(BatchIndices([row * (size - 1) // max(1, count - 1) for row in range(count)], key))
    workers = min(1, loader.num_workers)
    start = WorkerStart(loader.worker_init_fn)
    options = {"worker_init_fn": start, "multiprocessing_context": loader.multiprocessing_context}
    dataset = BatchDataset(loader.dataset, loader.collate_fn, batched)
    with rng.isolated(with_gpus=False):
        return list(DataLoader(dataset, None, sampler=wanted, collate_fn=identity, num_workers=workers, **options))


def batch_sizes(loader: Any) -> list[int]:
    """Return the size of a loader's full batches and of its short last one, as far as they are known.

    Of several loaders that are read together, the one with the largest batches counts.
    """
    if isinstance(loader, dict | list | tuple):
        return max(map(batch_sizes, flatten_loaders(loader)), default=[])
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


def set_batch_sampler_epoch(loader: Any, epoch: int) -> None:
    """Call `set_epoch` on the loader's batch sampler, if it has one. Lightning calls it only on samplers."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    set_epoch = getattr(batch_sampler, "set_epoch", None)
    if callable(set_epoch):
        set_epoch(epoch)


def unshard_distributed_samplers(loader: Any) -> None:
    """Make a `DistributedSampler` cover all the data. It would otherwise tie the notional batch to the world size."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    for sampler in (getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)):
        if isinstance(sampler, DistributedSampler):
            sampler.num_replicas = 1
            sampler.rank = 0
            sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]


def draws_indices(loader: Any) -> bool:
    """Return whether the loader is a plain DataLoader with a sampler. A subclass may iterate in a way of its own."""
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return is_plain and not isinstance(loader.dataset, IterableDataset)


def draws_batches_of_indices(loader: Any) -> bool:
    """Return whether the loader is a plain DataLoader that collates each batch from a list of indices."""
    return draws_indices(loader) and loader.batch_sampler is not None


def flatten_loaders(loaders: Any) -> list[Any]:
    """Return one loader as a list, or the loaders in a dict, list or tuple that have a `batch_sampler` attribute."""
    if not isinstance(loaders, dict | list | tuple):
        return [loaders]
    flat = []
    for item in loaders.values() if isinstance(loaders, dict) else loaders:
        if hasattr(item, "batch_sampler"):
            flat += flatten_loaders(item)
    return flat


def length_of(source: Any) -> int | None:
    """Return the length of a loader or a data set, or None if it has none."""
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None
