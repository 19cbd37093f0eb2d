"""Finds the rows in a layer's arguments, and cuts them."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from typing import Any

from torch import Tensor, nn

from isobatch.batches import containers, objects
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
    """Whether some field has a second axis that is as long as the number of rows."""


class Arguments:
    """Holds the arguments of one call of a layer, in a step whose batch has `batch_rows`.

    A field is a tensor among them that is no parameter, a list with an item for each example, or anything else that has
    rows.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], batch_rows: int) -> None:
        self._arguments = (args, kwargs)
        self._batch_rows = batch_rows
        values = (*args, *kwargs.values())
        self.fields = [field for value in values for field in containers.leaves(value, self._is_field)]
        self._shapes = [field_rows.lengths_of(field) for field in self.fields]

    def row_counts(self) -> list[int]:
        """Return the numbers of rows that the arguments may have, the likeliest first.

        Those are the batch's rows, several views of them, or tokens that have been flattened into one axis.
        """
        if not self._shapes:
            return []
        first_shape = self._shapes[0][:2]
        is_batch_first = first_shape[0] == self._batch_rows  # Its second axis is then time, whatever its length.
        counts = [length for length in first_shape if length % self._batch_rows == 0 and not is_batch_first]
        if any(self._batch_rows in shape[:2] for shape in self._shapes):
            counts.insert(0, self._batch_rows)
        if self._batch_rows not in first_shape:
            counts += first_shape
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
        # A guess that left the main input whole would run all of its rows.
        with_rows = [index for index, shape in enumerate(self._shapes) if row_count in shape[:3]]
        choices[with_rows[0]].remove(None)
        for axes in islice(product(*choices), _MAX_GUESSES):
            if any(axis is not None and axis.indices_per_row == 1 for axis in axes):
                yield InputCut(row_count, axes, is_ambiguous)

    def split(self, cut: InputCut, parts: Split, copies: bool) -> list[tuple[Any, Any]]:
        """Return the positional and keyword arguments of each part. With `copies`, its rows are no views."""
        pieces = [_split_field(field, axis, parts) for field, axis in zip(self.fields, cut.axes, strict=True)]
        calls = []
        for index in range(len(parts)):
            own = [field_pieces[index] for field_pieces in pieces]
            calls.append(self._with_fields(field_rows.copy_fields(own, copies_tensors=True) if copies else own))
        return calls

    def copy_parts(self, cut: InputCut, parts: Split) -> tuple[list[tuple[Any, Any]], list[list[Tensor]]]:
        """Return each part's arguments as copies outside the step's graph, and the leaves behind its rows."""
        calls = []
        leaves_by_part = []
        for rows in parts:
            own = []
            leaves = []
            for field, axis in zip(self.fields, cut.axes, strict=True):
                (piece,) = _split_field(field, axis, [rows])
                if isinstance(piece, Tensor) and piece.requires_grad:
                    piece = piece.detach().requires_grad_()
                    leaves += [] if axis is None else [piece]
                own.append(piece)
            calls.append(self._with_fields(field_rows.copy_fields(own, copies_tensors=True)))
            leaves_by_part.append(leaves)
        return calls, leaves_by_part

    def shared_objects(self) -> dict[str, Any]:
        """Return the modules and plain objects among the arguments by name. No part gets a copy of those."""
        leaves = containers.leaves(self._arguments)
        shared = [leaf for leaf in leaves if isinstance(leaf, nn.Module) or objects.is_plain_object(leaf)]
        return {f"shared argument {index}": each for index, each in enumerate(shared)}

    def _with_fields(self, fields: Sequence[Any]) -> tuple[Any, Any]:
        remaining = iter(fields)
        args, kwargs = self._arguments
        with_next_fields = partial(containers.map_leaves, function=lambda _: next(remaining), is_leaf=self._is_field)
        return tuple(map(with_next_fields, args)), {name: with_next_fields(value) for name, value in kwargs.items()}

    def _is_field(self, node: Any) -> bool:
        if isinstance(node, Tensor):
            return node.ndim > 0 and not (node.is_nested or node.is_sparse or isinstance(node, nn.Parameter))
        if type(node) not in (list, tuple) or not node:
            return field_rows.has_rows(node)
        if all(isinstance(item, str) for item in node):
            return type(node) is list or len(node) == self._batch_rows
        # A list of feature maps may happen to be as long as the batch, but then each of them has the rows.
        holds_batches = all(isinstance(item, Tensor) and item.shape[:1] == (self._batch_rows,) for item in node)
        holds_data = next(containers.tensors(node), None) is not None
        return len(node) == self._batch_rows and holds_data and not holds_batches


def _possible_axes(shape: tuple[int, ...], row_count: int) -> list[RowAxis | None]:
    axes: list[RowAxis | None] = [RowAxis(axis) for axis, length in enumerate(shape[:3]) if length == row_count]
    if axes or not shape[0] or shape[0] % row_count:
        return [*axes, None]
    return [None, RowAxis(0, shape[0] // row_count)]  # The rows may be merged with attention heads.


def _split_field(field: Any, row_axis: RowAxis | None, parts: Split) -> Sequence[Any]:
    if row_axis is None:
        return [field] * len(parts)
    per_row = row_axis.indices_per_row
    rows = [row for part in parts for row in part]
    if isinstance(field, Tensor) and rows == list(range(rows[0], rows[-1] + 1)):
        # One split has a much cheaper backward pass than a slice for each part.
        lengths = [len(part) * per_row for part in parts]
        if sum(lengths) != field.shape[row_axis.axis]:
            field = field.narrow(row_axis.axis, rows[0] * per_row, sum(lengths))
        pieces: Sequence[Any] = field.split(lengths, row_axis.axis)
        return pieces
    indices = [[row * per_row + index for row in part for index in range(per_row)] for part in parts]
    if field_rows.has_rows(field):
        return [field_rows.take(field, each, row_axis.axis) for each in indices]
    return [type(field)(field[index] for index in each) for each in indices]
