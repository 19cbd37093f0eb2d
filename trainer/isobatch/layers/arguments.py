"""Finds the rows in a layer's arguments, and cuts them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from torch import Tensor

from isobatch.batches import containers
from isobatch.batches import rows as field_rows
from isobatch.batches.splitter import Split
from isobatch.randomness.draws import RowAxis

_MAX_GUESSES = 8
"""How many ways of cutting the arguments are tried for each number of rows."""


@dataclass(frozen=True)
class InputCut:
    """Says how many rows the arguments have, and each field's row axis. A field with none goes to every part."""

    row_count: int
    axes: tuple[RowAxis | None, ...]
    is_ambiguous: bool
    """Whether some field has another axis of the same length."""


class Arguments:
    """Holds the arguments of one call of a layer. A field is a tensor among them, or anything else that has rows."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._arguments = (args, kwargs)
        self.fields = list(_fields(self._arguments))
        self._shapes = [field_rows.lengths_of(field) for field in self.fields]

    def row_counts(self, batch_rows: int) -> list[int]:
        """Return the numbers of rows that the arguments may have, the likeliest first."""
        if not self._shapes:
            return []
        counts = list(self._shapes[0][:2])
        if any(batch_rows in shape[:2] for shape in self._shapes):
            counts.insert(0, batch_rows)
        return list(dict.fromkeys(counts))

    def pattern(self, row_counts: Sequence[int]) -> Hashable:
        """Return a value that is equal for two calls whose arguments can be cut in the same ways."""
        matches = [tuple(row_counts.index(n) if n in row_counts else -1 for n in shape[:3]) for shape in self._shapes]
        args, kwargs = self._arguments
        switches = [value for value in (*args, *kwargs.values()) if isinstance(value, bool | None)]
        return *matches, len(args), *kwargs, *switches

    def guesses(self, row_count: int) -> Iterator[InputCut]:
        """Yield the ways in which the arguments may hold that many rows, the likeliest first."""
        choices = [_possible_axes(shape, row_count) for shape in self._shapes]
        is_ambiguous = any(shape[:3].count(row_count) > 1 for shape in self._shapes)
        for axes in islice(product(*choices), _MAX_GUESSES):
            if any(axis is not None and axis.indices_per_row == 1 for axis in axes):
                yield InputCut(row_count, axes, is_ambiguous)

    def split(self, cut: InputCut, parts: Split, copies: bool = False) -> list[tuple[Any, Any]]:
        """Return the positional and keyword arguments of each part. The parts are consecutive runs of rows."""
        pieces = [_split_field(field, axis, parts) for field, axis in zip(self.fields, cut.axes, strict=True)]
        calls = []
        for index in range(len(parts)):
            own = iter([field_pieces[index] for field_pieces in pieces])
            call = _map_fields(self._arguments, lambda _, own=own: next(own))  # type: ignore[misc]
            calls.append(field_rows.copy_fields(call, copies_tensors=True) if copies else call)
        return calls


def _possible_axes(shape: tuple[int, ...], row_count: int) -> list[RowAxis | None]:
    axes: list[RowAxis | None] = [RowAxis(axis) for axis, length in enumerate(shape[:3]) if length == row_count]
    if axes or not shape[0] or shape[0] % row_count:
        return [*axes, None]
    return [None, RowAxis(0, shape[0] // row_count)]  # The rows may be merged with attention heads.


def _split_field(field: Any, row_axis: RowAxis | None, parts: Split) -> Sequence[Any]:
    if row_axis is None:
        return [field] * len(parts)
    per_row = row_axis.indices_per_row
    if isinstance(field, Tensor):  # One split has a much cheaper backward pass than a slice for each part.
        lengths = [len(rows) * per_row for rows in parts]
        if sum(lengths) != field.shape[row_axis.axis]:
            field = field.narrow(row_axis.axis, parts[0][0] * per_row, sum(lengths))
        pieces: Sequence[Any] = field.split(lengths, row_axis.axis)
        return pieces
    indices = [range(rows[0] * per_row, (rows[-1] + 1) * per_row) for rows in parts]
    if field_rows.has_rows(field):
        return [field_rows.take(field, each, row_axis.axis) for each in indices]
    return [field[each.start : each.stop] for each in indices]


def _is_field(node: Any) -> bool:
    if isinstance(node, Tensor):
        return node.ndim > 0 and not node.is_nested and not node.is_sparse
    is_list_of_texts = type(node) is list and bool(node) and all(isinstance(item, str) for item in node)
    return field_rows.has_rows(node) or is_list_of_texts


def _fields(node: Any) -> Iterator[Any]:
    if _is_field(node):
        yield node
    else:
        for item in (containers.children(node) or {}).values():
            yield from _fields(item)


def _map_fields(node: Any, function: Callable[[Any], Any]) -> Any:
    if _is_field(node):
        return function(node)
    items = containers.children(node)
    if items is None:
        return node
    return containers.rebuild(node, [_map_fields(item, function) for item in items.values()])
