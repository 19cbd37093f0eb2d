"""Makes one notional batch of each `accumulate_grad_batches` batches of a training loader.

The examples of a group are collated together, so the batch is what a loader with a larger `batch_size` would give.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NoReturn

from torch.utils.data import BatchSampler, DataLoader

from isobatch.data.group_collate import GroupCollate
from isobatch.data.loaders import batch_sizes, draws_indices, length_of
from isobatch.errors import UsageError


@dataclass(frozen=True)
class Grouping:
    """Says how one pass over a loader is grouped. Both numbers count the loader's own batches."""

    size: int = 1
    epoch_length: float = math.inf

    def short_end(self, loader: Any) -> int | None:
        """Return the epoch's length if it ends the pass in the middle of a group, and else None."""
        if self.epoch_length < (length_of(loader) or math.inf) and self.epoch_length % self.size:
            return int(self.epoch_length)
        return None

    def merge(self, batches: Iterator[Any], loader: Any, first: int = 0) -> Iterator[Any]:
        """Yield the indices of each group, given those of each of the loader's batches from number `first` on."""
        if self.size == 1:
            yield from batches
            return
        end = self.short_end(loader)
        remaining = islice(batches, None if end is None else end - first)
        while group := [index for batch in islice(remaining, self.size) for index in batch]:
            yield group

    def batch_sizes(self, loader: Any) -> list[int]:
        """Return the rows of a full group and of a short last one, as far as they are known."""
        sizes = batch_sizes(loader)
        if self.size == 1 or not sizes:
            return sizes
        full = sizes[0] * self.size
        if self.epoch_length == math.inf:
            return [full]
        last = sizes[0] * (int(self.epoch_length - 1) % self.size)
        last += sizes[-1] if self.epoch_length == length_of(loader) else sizes[0]
        return [full] if last == full else [full, last]


def regroup(loader: Any, grouping: Grouping, **options: Any) -> DataLoader[Any]:
    """Return a loader that yields the groups of the user's, which stays as it is. `options` are a DataLoader's.

    Raises `UsageError` if the loader's batches cannot be had as examples.
    """
    require_groupable(loader, grouping.size)
    collate = group_collate(loader, grouping.size)
    if not draws_indices(loader):
        return _StreamLoader(loader, grouping, collate, options)
    sampler = GroupSampler(loader, grouping)
    if loader.batch_sampler is None:
        return DataLoader(loader.dataset, None, sampler=sampler, collate_fn=loader.collate_fn, **options)
    return DataLoader(loader.dataset, batch_sampler=sampler, collate_fn=collate, **options)


def group_collate(loader: DataLoader[Any], size: int) -> GroupCollate:
    """Return the function that collates the examples of that many of the loader's batches."""
    return GroupCollate(loader, loader.batch_size, size, partial(_refusal, size))


def require_groupable(loader: Any, size: int) -> None:
    """Raise `UsageError` unless the loader is a plain DataLoader that makes each batch from a list of examples."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        _refuse(size, f"the training loader, a {type(loader).__name__}, makes its batches in a way of its own")
    if loader.batch_sampler is None and not isinstance(loader.sampler, BatchSampler):
        _refuse(size, "the training loader has batch_size=None, so its data set makes the batches itself")


class GroupSampler:
    """Yields the indices of each group of a loader's batches."""

    def __init__(self, loader: DataLoader[Any], grouping: Grouping) -> None:
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._grouping = grouping

    def __iter__(self) -> Iterator[Any]:
        yield from self._grouping.merge(iter(self._sampler), self._sampler)


class _StreamLoader(DataLoader[Any]):
    """Loads the groups of an `IterableDataset`. Each worker makes whole groups, as it makes whole batches."""

    def __init__(self, loader: Any, grouping: Grouping, collate: GroupCollate, options: dict[str, Any]) -> None:
        end = grouping.short_end(loader)
        if end is not None and (loader.num_workers > 1 or loader.persistent_workers):
            raise UsageError(
                f"An epoch of {end} batches would end in the middle of an update of accumulate_grad_batches="
                f"{grouping.size}, which the workers of an IterableDataset cannot foresee. Make limit_train_batches a "
                f"multiple of {grouping.size}."
            )
        self._trim = _TrimmingCollate(collate, loader.batch_size, loader.drop_last, grouping.size, end)
        super().__init__(loader.dataset, loader.batch_size * grouping.size, collate_fn=self._trim, **options)

    def __iter__(self) -> Any:
        self._trim.batches_made = 0
        return (batch for batch in super().__iter__() if not isinstance(batch, _NoBatch))


class _NoBatch:
    """Stands for a group of which nothing is left."""


@dataclass
class _TrimmingCollate:
    """Leaves out the examples that the user's loader would not have given, by `drop_last` or the epoch's `end`."""

    collate: Callable[[Any], Any]
    batch_size: int
    drop_last: bool
    group_size: int
    end: int | None
    batches_made: int = 0

    def __call__(self, examples: list[Any]) -> Any:
        rows = len(examples) - (len(examples) % self.batch_size if self.drop_last else 0)
        if self.end is not None and self.batches_made < self.end:
            rows = min(rows, (self.end - self.batches_made) * self.batch_size)
        self.batches_made += self.group_size
        return self.collate(examples[:rows]) if rows else _NoBatch()


def _refuse(size: int, cause: str) -> NoReturn:
    raise _refusal(size, cause, f"Make its batches {size} times as large, and set accumulate_grad_batches to 1")


def _refusal(size: int, cause: str, remedy: str) -> UsageError:
    return UsageError(
        f"With accumulate_grad_batches={size}, each {size} batches of the training loader run as one batch, which is "
        f"cut to fit. They cannot be joined here, since {cause}. {remedy}."
    )
