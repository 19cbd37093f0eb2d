"""Finds the rows of a batch of any shape, counts its targets, and takes some of its rows as a smaller batch."""

import enum
import math
import numbers
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from isobatch import _compat
from isobatch.batches import containers
from isobatch.errors import UsageError

TargetCounts = dict[str, float]
"""How many targets (examples, tokens, frames) each term of the loss is a mean over, by the term's name."""

LOSS = "loss"
"""The key of the whole loss in a step's output, and the only key in the `TargetCounts` of a loss with one term."""

_ROOT_PATH = "batch"
_SCALAR_TYPES = (str, bytes, numbers.Number, np.generic, np.ndarray, torch.Tensor, os.PathLike, enum.Enum, type(None))
"""The types that every micro-batch gets unchanged. An array or a tensor counts only if it has no dimensions."""
_HOW_TO_FIX = (
    "Give every field one entry per example along its first dimension, or add split_batch(batch, rows) to the module."
)


class Batch:
    """Holds a batch on the host, and gives access to its rows. A row is one example.

    It calls the module's optional `example_sizes`, `split_batch` and `count_targets`, and has a default for each.

    Attributes:
        data: The batch as the loader made it.
        sizes: Each row's size in the notional batch's unit, which is 1 unless the module has `example_sizes`.
    """

    def __init__(self, data: Any, module: Any, layout: "Layout") -> None:
        self.data = data
        self._module = module
        self._layout = layout
        self.has_example_sizes = hasattr(module, "example_sizes")
        self.has_split_batch = hasattr(module, "split_batch")
        self.sizes = self._read_sizes()

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, rows: list[int]) -> Any:
        """Return the data of those rows, in the loader's format. All the rows in order give `data` itself."""
        if rows == list(range(len(self))):
            return self.data
        if not self.has_split_batch:
            return self._layout.take(self.data, rows)
        part = self._module.split_batch(self.data, rows)
        if not self.has_example_sizes and self._layout.first_field_length(part) != len(rows):
            raise UsageError(
                f"split_batch was asked for {len(rows)} rows, but the first field of its result has another length. "
                "If examples do not lie along that field's first dimension, add example_sizes(batch) to the module, "
                "returning a 1 for each example."
            )
        return part

    def subset(self, rows: list[int]) -> "Batch":
        """Return those rows as a `Batch` of their own. A row may be repeated."""
        return self.with_data(self.take(rows))

    def with_data(self, data: Any) -> "Batch":
        """Return a `Batch` of other data, for the same module and loader."""
        return Batch(data, self._module, self._layout)

    def count_targets(self, data: Any, row_count: int) -> TargetCounts:
        """Count the targets in `data`, which is this batch or a part of it. By default, each row is one target."""
        if not hasattr(self._module, "count_targets"):
            return {LOSS: row_count}
        returned = self._module.count_targets(data)
        by_term = returned if isinstance(returned, Mapping) else {LOSS: returned}
        try:
            counts = {term: float(count) for term, count in by_term.items()}
        except (TypeError, ValueError, RuntimeError):
            counts = {}
        if not counts or not all(0 <= count < math.inf for count in counts.values()):
            raise UsageError(f"count_targets must return a count, or a dict of counts, but it returned {returned!r}.")
        return counts

    @cached_property
    def row_elements(self) -> float:
        """Return the tensor elements per row, padding included, which stand in for `example_sizes` as a width."""
        return max(1.0, _count_elements(self.data) / max(1, len(self)))

    def widest_row(self) -> int:
        """Return the index of the row that is likely to need the most memory."""
        if self.has_split_batch and not self.has_example_sizes:
            # All the sizes are 1, but split_batch may trim the padding, and then the rows differ.
            return max(range(len(self)), key=lambda row: _count_elements(self.take([row])))
        return self.sizes.index(max(self.sizes))

    def _read_sizes(self) -> list[float]:
        # A module that splits its own batches may lay them out in any way, so their fields are not compared.
        row_count = None if self.has_split_batch else self._layout.count_rows(self.data)
        if self.has_example_sizes:
            return self._call_example_sizes(row_count)
        if row_count is None:
            row_count = self._layout.first_field_length(self.data)
        if row_count is None:
            raise UsageError("Cannot count the batch's examples. Add example_sizes(batch) to the module.")
        return [1] * row_count

    def _call_example_sizes(self, row_count: int | None) -> list[float]:
        """Return the module's sizes, after checking them against the number of rows if that is known."""
        returned = self._module.example_sizes(self.data)
        sizes: list[float] = returned.tolist() if hasattr(returned, "tolist") else [float(size) for size in returned]
        has_one_per_row = isinstance(sizes, list) and row_count in (None, len(sizes))
        if not has_one_per_row or not all(0 <= size < math.inf for size in sizes):
            raise UsageError(
                f"example_sizes must return one size, 0 or more, for each example; it returned {returned!r}."
            )
        return sizes


class Layout:
    """Works out where the rows are in one loader's batches.

    An array holds one row per example, and so does a list of plain values such as file names. A scalar is shared by
    all the rows. A list of similar tensors may hold either rows or fields, and the batch's other fields decide which.
    That decision is remembered, because a later batch may be ambiguous by itself, such as a last batch of two
    examples that holds a pair of views.

    A field is known by its path, such as `batch['audio'][0]`.
    """

    def __init__(self) -> None:
        self._holds_rows_by_path: dict[str, bool] = {}

    def count_rows(self, batch: Any) -> int:
        """Return the number of rows. Raises a `UsageError` that names the field if the fields do not agree on it."""
        lengths, ambiguous_lists = self._classify_fields(batch)
        if not lengths and ambiguous_lists:
            raise _ambiguous_list_error(*ambiguous_lists[0])
        if not lengths:
            raise UsageError(f"The batch has no rows to split. {_HOW_TO_FIX}")

        first_path, row_count = lengths[0]
        for path, node in ambiguous_lists:
            could_hold_rows = len(node) == row_count
            could_hold_fields = self._inner_lengths(node) == {row_count}
            if could_hold_rows != could_hold_fields:
                self._holds_rows_by_path[path] = could_hold_rows
            elif not could_hold_rows:  # It can be neither, which the loop below reports.
                lengths.append((path, len(node)))
        for path, length in lengths:
            if length != row_count:
                raise UsageError(
                    f"Cannot split the batch: {first_path} has {row_count} rows but {path} has {length}. {_HOW_TO_FIX}"
                )
        return row_count

    def first_field_length(self, batch: Any) -> int | None:
        """Return the length of the first field that has one, whatever the other fields hold."""
        for _, node in self._fields(batch, _ROOT_PATH):
            if containers.is_array(node) or containers.children(node):
                return len(node)
        return None

    def take(self, node: Any, rows: list[int], path: str = _ROOT_PATH) -> Any:
        """Return those rows of every field of `node`, in containers of the same types."""
        if containers.is_array(node):
            start = rows[0]
            stop = rows[-1] + 1
            if rows == list(range(start, stop)):
                return node[start:stop]  # A slice copies nothing.
            return node[rows]
        items = containers.children(node)
        if not items:
            return node
        holds_rows = self._holds_rows(node, path)
        if holds_rows is None:
            raise _ambiguous_list_error(path, node)
        if holds_rows:
            return containers.rebuild(node, [node[row] for row in rows])
        fields = [self.take(item, rows, containers.child_path(path, node, key)) for key, item in items.items()]
        part = containers.rebuild(node, fields)
        _compat.copy_encodings(node, part, rows)
        return part

    def _classify_fields(self, batch: Any) -> tuple[list[tuple[str, int]], list[tuple[str, Any]]]:
        """Return (path, length) for the fields that certainly hold rows, and (path, list) for those that might."""
        lengths = []
        ambiguous_lists = []
        for path, node in self._fields(batch, _ROOT_PATH):
            if containers.is_plain_sequence(node) and self._holds_rows(node, path) is None:
                ambiguous_lists.append((path, node))
            elif containers.is_array(node) or containers.is_plain_sequence(node):
                lengths.append((path, len(node)))
            elif not isinstance(node, _SCALAR_TYPES):
                raise UsageError(f"Cannot split {path}, which is a {type(node).__name__}. {_HOW_TO_FIX}")
        return lengths, ambiguous_lists

    def _fields(self, node: Any, path: str) -> Iterator[tuple[str, Any]]:
        """Yield each field under `node` with its path. A list that holds rows, or might, counts as one field."""
        items = containers.children(node)
        if items is None or (items and self._holds_rows(node, path) is not False):
            yield path, node
        else:
            for key, item in items.items():
                yield from self._fields(item, containers.child_path(path, node, key))

    def _holds_rows(self, node: Any, path: str) -> bool | None:
        """Return True if the container holds one item per row, False if it holds fields, and None if either may be."""
        if not containers.is_plain_sequence(node):
            return False
        if path in self._holds_rows_by_path:
            return self._holds_rows_by_path[path]
        is_nested = any(containers.is_array(item) or containers.children(item) is not None for item in node)
        if not is_nested:
            return True
        if path == _ROOT_PATH:
            return False
        item_types = {_item_type(item) for item in node if item is not None}
        if len(item_types) > 1:
            return False
        if len(self._inner_lengths(node)) == 1:
            return None
        # The items' lengths differ, so they are rows. Remember that for a micro-batch in which the lengths happen to
        # be equal. The paths that `_inner_lengths` makes up have no root, and are not remembered.
        if path.startswith(_ROOT_PATH):
            self._holds_rows_by_path[path] = True
        return True

    def _inner_lengths(self, node: Any) -> set[int]:
        """Return the lengths of the arrays and lists inside the items of the list `node`."""
        lengths = set()
        for item in node:
            for _, field in self._fields(item, ""):
                if containers.is_array(field) or containers.is_plain_sequence(field):
                    lengths.add(len(field))
        return lengths


def _count_elements(data: Any) -> int:
    return sum(tensor.numel() for tensor in containers.tensors(data))


def _item_type(item: Any) -> tuple[Any, ...]:
    """Return what the rows of one list have in common: the class, and for an array its dtype and dimensions."""
    if containers.is_array(item):
        return type(item), item.dtype, item.ndim
    return (type(item),)


def _ambiguous_list_error(path: str, node: Any) -> UsageError:
    return UsageError(
        f"Cannot split the batch: {path} could be {len(node)} examples, or {len(node)} fields that each hold all the "
        "examples. Make it a dict or one stacked tensor, or add split_batch(batch, rows) to the module."
    )
