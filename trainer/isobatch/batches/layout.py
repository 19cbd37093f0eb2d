"""Finds where the rows are in a batch of any shape, and takes or joins them."""

import enum
import numbers
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from isobatch import _compat
from isobatch.batches import containers
from isobatch.batches import rows as field_rows
from isobatch.errors import UsageError

_ROOT_PATH = "batch"
_MAX_LENGTH_RATIO = 4
_SCALAR_TYPES = (str, bytes, numbers.Number, np.generic, np.ndarray, torch.Tensor, os.PathLike, enum.Enum, type(None))
"""The types that every micro-batch gets unchanged. An array or a tensor counts only if it has no dimensions."""
_HOW_TO_FIX = (
    "Have the collate function give every field one entry per example along its first dimension, or add "
    "split_batch(batch, rows) to the model."
)


class Layout:
    """Works out where the rows are in one loader's batches.

    An array holds one row per example, and so does a list of plain values such as file names. A scalar is shared by
    all the rows. A list of similar tensors may hold either rows or fields, and the batch's other fields decide which.
    That decision is remembered, because a later batch may be ambiguous by itself, such as a last batch of two
    examples that holds a pair of views.

    A time-first array has its rows along the second axis. That shows when its first axis is at odds with the other
    fields, or with the loader's batch size. Once a batch has shown the axes beyond doubt, they never change.

    A field is known by its path, such as `batch['audio'][0]`.
    """

    def __init__(self) -> None:
        self.time_first_paths: frozenset[str] = frozenset()
        self._expected_rows: Sequence[int] = ()
        self._are_axes_settled = False
        self._holds_rows_by_path: dict[str, bool] = {}
        self._mismatch: str | None = None
        """How the fields of some batch differed in length. If they agree in another, that is by chance."""
        self._path_of_rows: str | None = None
        self._shared_lengths: dict[str, int] | None = None
        """The lengths of the fields that go whole to every part, by path. It is empty once one of them has changed."""

    def observe(self, batch: Any, expected_rows: Sequence[int], is_batch_first: bool) -> None:
        """Learn from a whole batch. `expected_rows` are the sizes that its loader's batches have, if they are known."""
        self._expected_rows = expected_rows
        self._are_axes_settled = self._are_axes_settled or is_batch_first
        if self._are_axes_settled:
            return
        with suppress(UsageError):
            shapes, _ = self._classify_fields(batch)
            first_lengths = {shape[0] for shape in shapes.values()}
            if len(first_lengths) == 1 and first_lengths <= set(expected_rows):
                second_lengths = {length for shape in shapes.values() for length in shape[1:2]}
                self._are_axes_settled = second_lengths.isdisjoint(expected_rows)
            else:
                self._find_time_first_fields(shapes, expected_rows)

    def count_rows(self, batch: Any) -> int:
        """Return the number of rows. Raises a `UsageError` that names the field if the fields do not agree on it."""
        if self._mismatch is not None:
            raise UsageError(self._mismatch)
        if _count_packed_sequences(batch) > 1:
            raise UsageError("Cannot split the batch, since it packs several sequences into one row.")
        shapes, ambiguous_lists = self._classify_fields(batch)
        first_lengths = [shape[0] for shape in shapes.values()]
        if not self._are_axes_settled and len(set(first_lengths)) > 1:
            self._find_time_first_fields(shapes, self._expected_rows or first_lengths)
        lengths = [(path, shape[min(self._axis(path), len(shape) - 1)]) for path, shape in shapes.items()]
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
                self._mismatch = (
                    f"Cannot split the batch: {first_path} has {row_count} rows but {path} has {length}. {_HOW_TO_FIX}"
                )
                raise UsageError(self._mismatch)
        return row_count

    def estimate_rows(self, batch: Any) -> int:
        """Return the number of examples in a batch that cannot be cut.

        That is the length of a field which has the loader's batch size, or else of the first that is not many times
        as long as most, as flattened patches are. Later batches go by the same field.
        """
        if packed := _count_packed_sequences(batch):
            return packed
        lengths = dict(self._field_lengths(batch, _ROOT_PATH))
        if not lengths:
            return 1
        if self._path_of_rows not in lengths:
            ((commonest, _),) = Counter(lengths.values()).most_common(1)
            plausible = [length for length in lengths.values() if length <= _MAX_LENGTH_RATIO * commonest]
            row_count = next(count for count in (*self._expected_rows, *plausible) if count in lengths.values())
            self._path_of_rows = next(path for path, length in lengths.items() if length == row_count)
        return lengths[self._path_of_rows]

    def longest_shared_field(self, batch: Any) -> int | None:
        """Return the longest of the fields whose length is not the rows', if that is all that keeps a batch whole.

        Returns None once such a length has changed, since that field then belongs to the examples in some way.
        """
        if self._mismatch is None:
            return None
        row_count = self.estimate_rows(batch)
        lengths = dict(self._field_lengths(batch, _ROOT_PATH))
        if self._shared_lengths is None:
            is_plain = lengths.keys() <= dict(self._fields(batch, _ROOT_PATH)).keys()
            self._shared_lengths = {
                path: length for path, length in lengths.items() if length != row_count and is_plain
            }
        if lengths != {path: self._shared_lengths.get(path, row_count) for path in lengths}:
            self._shared_lengths = {}
        return max(self._shared_lengths.values(), default=None)

    def first_field_length(self, batch: Any) -> int | None:
        """Return the length of the first field that has one, whatever the other fields hold."""
        for _, node in self._fields(batch, _ROOT_PATH):
            if field_rows.has_rows(node) or containers.children(node):
                return field_rows.lengths_of(node)[0]
        return None

    def take(self, node: Any, rows: list[int], path: str = _ROOT_PATH) -> Any:
        """Return the given rows of every field of `node`, in containers of the same types."""
        if self._shared_lengths and path in self._shared_lengths:
            return node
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
        return 1 if path in self.time_first_paths else 0

    def _find_time_first_fields(self, shapes: dict[str, tuple[int, ...]], candidates: Sequence[int]) -> None:
        """Choose each field's axis so that all have one of the candidates as their number of rows, if that can be."""
        for row_count in candidates:
            if shapes and all(row_count in shape[:2] for shape in shapes.values()):
                self.time_first_paths = frozenset(path for path, shape in shapes.items() if shape[0] != row_count)
                self._are_axes_settled = all(shape[:2].count(row_count) == 1 for shape in shapes.values())
                return

    def _field_lengths(self, node: Any, path: str) -> Iterator[tuple[str, int]]:
        """Yield each field's path and length. A list that may hold either rows or fields goes by the loader."""
        for field_path, field in self._fields(node, path):
            if field_rows.has_rows(field):
                yield field_path, field_rows.lengths_of(field)[self._axis(field_path)]
            elif containers.is_plain_sequence(field) and field:
                if self._holds_rows(field, field_path) or len(field) in self._expected_rows:
                    yield field_path, len(field)
                else:
                    yield from self._field_lengths(field[0], containers.child_path(field_path, field, 0))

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


def _count_packed_sequences(batch: Any) -> int:
    """Return how many sequences a batch without padding has joined into one row, or 0 if it is of another kind."""
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    if not isinstance(positions, torch.Tensor) or positions.ndim != 2 or len(positions) != 1:
        return 0
    return int((positions == positions.min()).sum())


def _item_type(item: Any) -> tuple[Any, ...]:
    """Return what the rows of one list have in common: the class, and for an array its dtype and dimensions."""
    if containers.is_array(item):
        return type(item), item.dtype, item.ndim
    return (type(item),)


def _ambiguous_list_error(path: str, node: Any) -> UsageError:
    return UsageError(
        f"Cannot split the batch: {path} could be {len(node)} examples, or {len(node)} fields that each hold all the "
        "examples. Make it a dict or one stacked tensor, or add split_batch(batch, rows) to the model."
    )
