"""Finds where the rows are in a batch of any shape, and takes or joins them."""

import enum
import numbers
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from isobatch import _compat
from isobatch.batches import containers
from isobatch.batches import rows as field_rows
from isobatch.errors import UsageError

_ROOT_PATH = "batch"
_SCALAR_TYPES = (str, bytes, numbers.Number, np.generic, np.ndarray, torch.Tensor, os.PathLike, enum.Enum, type(None))
"""The types that every micro-batch gets unchanged. An array or a tensor counts only if it has no dimensions."""
_HOW_TO_FIX = (
    "Give every field one entry per example along its first dimension, or add split_batch(batch, rows) to the module."
)


class Layout:
    """Works out where the rows are in one loader's batches.

    An array holds one row per example, and so does a list of plain values such as file names. A scalar is shared by
    all the rows. A list of similar tensors may hold either rows or fields, and the batch's other fields decide which.
    That decision is remembered, because a later batch may be ambiguous by itself, such as a last batch of two
    examples that holds a pair of views.

    A time-first array has its rows along the second axis. That shows when its first axis is at odds with the other
    fields, or with `expected_rows`, which is the loader's batch size if it has one.

    A field is known by its path, such as `batch['audio'][0]`.
    """

    def __init__(self) -> None:
        self.expected_rows: int | None = None
        self._holds_rows_by_path: dict[str, bool] = {}
        self._time_first_paths: set[str] = set()

    def count_rows(self, batch: Any) -> int:
        """Return the number of rows. Raises a `UsageError` that names the field if the fields do not agree on it."""
        shapes, ambiguous_lists = self._classify_fields(batch)
        self._find_time_first_fields(shapes)
        lengths = [(path, shape[self._axis(path)]) for path, shape in shapes.items()]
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
            elif could_hold_rows:
                raise _ambiguous_list_error(path, node)
            else:  # It can be neither, which the loop below reports.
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
            if field_rows.has_rows(node) or containers.children(node):
                return field_rows.lengths_of(node)[0]
        return None

    def take(self, node: Any, rows: list[int], path: str = _ROOT_PATH) -> Any:
        """Return those rows of every field of `node`, in containers of the same types."""
        if field_rows.has_rows(node):
            return field_rows.take(node, rows, self._axis(path))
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

    def join(self, nodes: list[Any], path: str = _ROOT_PATH) -> Any:
        """Return the rows of all the nodes, in order. This undoes `take`."""
        first = nodes[0]
        if field_rows.has_rows(first):
            return field_rows.join(nodes, self._axis(path))
        items = containers.children(first)
        if not items:
            return first
        if self._holds_rows(first, path):
            return containers.rebuild(first, [row for node in nodes for row in node])
        all_items = [containers.children(node) or {} for node in nodes]
        fields = [
            self.join([each[key] for each in all_items], containers.child_path(path, first, key)) for key in items
        ]
        return containers.rebuild(first, fields)

    def _axis(self, path: str) -> int:
        return 1 if path in self._time_first_paths else 0

    def _find_time_first_fields(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Choose each field's axis so that all have the same number of rows, if the present choice does not."""
        self._time_first_paths -= {path for path, shape in shapes.items() if len(shape) < 2}
        lengths = {shape[self._axis(path)] for path, shape in shapes.items()}
        if lengths == {self.expected_rows}:
            return
        candidates = [self.expected_rows]
        if len(lengths) > 1:
            candidates += [shape[0] for shape in shapes.values()]
        for row_count in candidates:
            if all(row_count in shape[:2] for shape in shapes.values()):
                self._time_first_paths = {path for path, shape in shapes.items() if shape[0] != row_count}
                return

    def _classify_fields(self, batch: Any) -> tuple[dict[str, tuple[int, ...]], list[tuple[str, Any]]]:
        """Return the shapes of the fields that certainly hold rows, by path, and (path, list) for those that might."""
        shapes = {}
        ambiguous_lists = []
        for path, node in self._fields(batch, _ROOT_PATH):
            if containers.is_plain_sequence(node) and self._holds_rows(node, path) is None:
                ambiguous_lists.append((path, node))
            elif field_rows.has_rows(node) or containers.is_plain_sequence(node):
                shapes[path] = field_rows.lengths_of(node)
            elif not isinstance(node, _SCALAR_TYPES):
                raise UsageError(f"Cannot split {path}, which is a {type(node).__name__}. {_HOW_TO_FIX}")
        return shapes, ambiguous_lists

    def _fields(self, node: Any, path: str) -> Iterator[tuple[str, Any]]:
        """Yield each field under `node` with its path. A list that holds rows, or might, counts as one field."""
        items = None if field_rows.has_rows(node) else containers.children(node)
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
        is_nested = any(field_rows.has_rows(item) or containers.children(item) is not None for item in node)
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
                if field_rows.has_rows(field) or containers.is_plain_sequence(field):
                    lengths.add(field_rows.lengths_of(field)[0])
        return lengths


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
