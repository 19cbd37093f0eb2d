"""A batch on the host, seen through the methods that its module may add.

Finding the rows of a batch of any shape, and taking some of them.
"""

import enum
import math
import numbers
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from isobatch.batches import containers
from isobatch.errors import UsageError

_SHARED = (str, bytes, numbers.Number, np.generic, np.ndarray, torch.Tensor, os.PathLike, enum.Enum, type(None))
_FIX = (
    "Give every field one entry per example along its first dimension, or add split_batch(batch, rows) to the module."
)
Counts = dict[str, float]
"""Targets per loss term. A loss of one term has the single key `LOSS`."""

LOSS = "loss"


class Layout:
    """The shape of one loader's batches.

    Arrays hold a row per example, and so do lists of plain values such as file names. Scalars are shared by all rows.
    A list of like tensors may hold rows or fields: the other fields decide, and the decision is kept for a later batch
    that would be ambiguous alone, such as a last batch of two examples with a pair of views.
    """

    def __init__(self) -> None:
        self._holds_rows: dict[str, bool] = {}

    def count(self, batch: Any) -> int:
        """The number of rows. Raises a `UsageError` that names the field if the batch does not tell."""
        certain, undecided = self._survey(batch)
        if not certain:
            raise _ambiguous(*undecided[0]) if undecided else UsageError(f"The batch has no rows to split. {_FIX}")
        first, rows = certain[0]
        for path, node in undecided:
            as_rows, as_fields = len(node) == rows, self._inner_lengths(node) == {rows}
            if as_rows != as_fields:
                self._holds_rows[path] = as_rows
            elif not as_rows:
                certain.append((path, len(node)))
        for path, length in certain:
            if length != rows:
                raise UsageError(f"Cannot split the batch: {first} has {rows} rows but {path} has {length}. {_FIX}")
        return rows

    def first_length(self, batch: Any) -> int | None:
        """The length of the first field that has one, whatever the other fields hold."""
        sized = (
            node for _, node in self._fields(batch, "batch") if containers.is_array(node) or containers.children(node)
        )
        return next((len(node) for node in sized), None)

    def take(self, node: Any, rows: list[int], path: str = "batch") -> Any:
        if containers.is_array(node):
            consecutive = rows == list(range(rows[0], rows[-1] + 1))
            return node[rows[0] : rows[-1] + 1] if consecutive else node[rows]
        items = containers.children(node)
        if not items:
            return node
        holds_rows = self._reading(node, path)
        if holds_rows is None:
            raise _ambiguous(path, node)
        if holds_rows:
            return containers.rebuild(node, [node[row] for row in rows])
        part = containers.rebuild(
            node, [self.take(item, rows, containers.child_path(path, node, k)) for k, item in items.items()]
        )
        if encodings := getattr(node, "_encodings", None):  # what a Hugging Face encoding's word_ids() reads
            part._encodings = [encodings[row] for row in rows]
        return part

    def _survey(self, batch: Any) -> tuple[list[tuple[str, int]], list[tuple[str, Any]]]:
        """The fields that certainly hold rows, with their lengths, and the lists that may or may not."""
        certain, undecided = [], []
        for path, node in self._fields(batch, "batch"):
            if containers.is_plain_sequence(node) and self._reading(node, path) is None:
                undecided.append((path, node))
            elif containers.is_array(node) or containers.is_plain_sequence(node):
                certain.append((path, len(node)))
            elif not isinstance(node, _SHARED):
                raise UsageError(f"Cannot split {path}, which is a {type(node).__name__}. {_FIX}")
        return certain, undecided

    def _fields(self, node: Any, path: str) -> Iterator[tuple[str, Any]]:
        items = containers.children(node)
        if items is None or (items and self._reading(node, path) is not False):
            yield path, node
        else:
            for key, item in items.items():
                yield from self._fields(item, containers.child_path(path, node, key))

    def _reading(self, node: Any, path: str) -> bool | None:
        """True if the container holds one item per row, False if it holds fields, None if it could be either."""
        if not containers.is_plain_sequence(node):
            return False
        if path in self._holds_rows:
            return self._holds_rows[path]
        if not any(containers.is_array(item) or containers.children(item) is not None for item in node):
            return True
        if path == "batch" or len({_kind(item) for item in node if item is not None}) > 1:
            return False
        if len(self._inner_lengths(node)) == 1:
            return None
        if path.startswith("batch"):  # ragged, so rows; and still rows in a part whose lengths happen to be equal
            self._holds_rows[path] = True
        return True

    def _inner_lengths(self, node: Any) -> set[int]:
        fields = (field for item in node for _, field in self._fields(item, ""))
        return {len(field) for field in fields if containers.is_array(field) or containers.is_plain_sequence(field)}


def _kind(item: Any) -> tuple[Any, ...]:
    return (type(item), item.dtype, item.ndim) if containers.is_array(item) else (type(item),)


def _ambiguous(path: str, node: Any) -> UsageError:
    return UsageError(
        f"Cannot split the batch: {path} could be {len(node)} examples, or {len(node)} fields that each hold all the "
        "examples. Make it a dict or one stacked tensor, or add split_batch(batch, rows) to the module."
    )


class Batch:
    """`data` with the module's `example_sizes`, `split_batch` and `count_targets`, or their defaults."""

    def __init__(self, data: Any, module: Any, layout: Layout) -> None:
        self.data = data
        self._module = module
        self._layout = layout
        self.has_sizes = hasattr(module, "example_sizes")
        self.splits_itself = hasattr(module, "split_batch")
        self.sizes = self._read_sizes()

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, rows: list[int]) -> Any:
        """Those rows as a batch. All the rows in order are the batch itself, untouched."""
        if rows == list(range(len(self))):
            return self.data
        if not self.splits_itself:
            return self._layout.take(self.data, rows)
        part = self._module.split_batch(self.data, rows)
        if not self.has_sizes and self._layout.first_length(part) != len(rows):
            raise UsageError(
                f"split_batch was asked for {len(rows)} rows, but the first field of its result has another length. "
                "If examples do not lie along that field's first dimension, add example_sizes(batch) to the module, "
                "returning a 1 for each example."
            )
        return part

    def like(self, data: Any) -> "Batch":
        return Batch(data, self._module, self._layout)

    def count_targets(self, data: Any, rows: int) -> Counts:
        """The targets in `data`, which is this batch or a part of it with that many rows."""
        if not hasattr(self._module, "count_targets"):
            return {LOSS: rows}
        counted = self._module.count_targets(data)
        try:
            counts = {k: float(v) for k, v in (counted if isinstance(counted, Mapping) else {LOSS: counted}).items()}
        except (TypeError, ValueError, RuntimeError):
            counts = {}
        if not counts or not all(0 <= count < math.inf for count in counts.values()):
            raise UsageError(f"count_targets must return a count, or a dict of counts, but it returned {counted!r}.")
        return counts

    @cached_property
    def row_elements(self) -> float:
        """Tensor elements per row, padding included: how wide the batch is when the module does not say."""
        return max(1.0, sum(tensor.numel() for tensor in containers.tensors(self.data)) / max(1, len(self)))

    def widest_row(self) -> int:
        if self.has_sizes or not self.splits_itself:
            return self.sizes.index(max(self.sizes))
        return max(range(len(self)), key=lambda row: sum(t.numel() for t in containers.tensors(self.take([row]))))

    def _read_sizes(self) -> list[float]:
        rows = None if self.splits_itself else self._layout.count(self.data)
        if not self.has_sizes:
            rows = self._layout.first_length(self.data) if rows is None else rows
            if rows is None:
                raise UsageError("Cannot count the batch's examples. Add example_sizes(batch) to the module.")
            return [1] * rows
        given = self._module.example_sizes(self.data)
        sizes: list[float] = given.tolist() if hasattr(given, "tolist") else [float(size) for size in given]
        if not isinstance(sizes, list) or rows not in (None, len(sizes)) or not all(0 <= s < math.inf for s in sizes):
            raise UsageError(f"example_sizes must return one size, 0 or more, for each example; it returned {given!r}.")
        return sizes
