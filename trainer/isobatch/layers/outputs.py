"""Finds the rows in what a layer returns, and joins the outputs of its parts."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isobatch.batches import containers
from isobatch.batches import rows as field_rows
from isobatch.batches.objects import is_plain_object
from isobatch.batches.splitter import Split
from isobatch.distributed import Ranks

OutputAxes = tuple[int | None, ...]
"""The row axis of each of an output's leaves, or None for one that is the same for all rows."""

_MAX_DEPTH = 6


def leaves_of(output: Any) -> list[Any]:
    """Return all that is inside the output's containers and plain objects, such as a key-value cache."""
    leaves: list[Any] = []
    _map_leaves(output, leaves.append, rebuilds=False)
    return leaves


def with_leaves(output: Any, leaves: Sequence[Any]) -> Any:
    """Return a copy of the output that holds these leaves."""
    remaining = iter(leaves)
    return _map_leaves(output, lambda _: next(remaining), rebuilds=True)


def are_chained(leaves: Sequence[Any]) -> bool:
    """Return whether the gradient of one of the leaves flows through another."""
    with_graph = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.grad_fn is not None]
    edges = {(leaf.grad_fn, leaf.output_nr) for leaf in with_graph}
    waiting: list[Any] = [node for node, _ in edges] if len(edges) > 1 else []
    seen = set(waiting)
    while waiting:
        for edge in waiting.pop().next_functions:
            if edge in edges:
                return True
            if edge[0] is not None and edge[0] not in seen:
                seen.add(edge[0])
                waiting.append(edge[0])
    return False


def find_output_axes(whole: Sequence[Any], part: Sequence[Any]) -> OutputAxes:
    """Return the axis along which each leaf is longer for all the rows than for some of them."""
    axes = []
    for whole_leaf, part_leaf in zip(whole, part, strict=True):
        longer = []
        if field_rows.has_rows(whole_leaf):
            lengths = zip(field_rows.lengths_of(whole_leaf), field_rows.lengths_of(part_leaf), strict=True)
            longer = [axis for axis, (whole_length, part_length) in enumerate(lengths) if whole_length != part_length]
        axes.append(longer[0] if longer else None)
    return tuple(axes)


def join_leaves(parts: Sequence[Sequence[Any]], axes: OutputAxes) -> list[Any]:
    """Return each leaf joined over the parts. Raises an error of some kind if their shapes do not allow it."""
    joined = []
    for axis, *pieces in zip(axes, *parts, strict=True):
        joined.append(pieces[0] if axis is None or len(pieces) == 1 else field_rows.join(pieces, axis))
    return joined


def share_the_rest(parts: Sequence[Sequence[Any]], axes: OutputAxes, same: Callable[[Any, Any], bool]) -> bool:
    """Return whether each leaf that has no rows is the same in all the parts."""
    shared = [pieces for axis, *pieces in zip(axes, *parts, strict=True) if axis is None]
    return all(same(pieces[0], piece) for pieces in shared for piece in pieces[1:])


def in_batch_order(leaves: Sequence[Any], axes: OutputAxes, parts: Split) -> list[Any]:
    """Return the joined leaves of those parts with their rows sorted. Each must be a tensor with one index a row."""
    rows = [row for part in parts for row in part]
    if rows == sorted(rows):
        return list(leaves)
    order = sorted(range(len(rows)), key=rows.__getitem__)
    return [
        leaf if axis is None else field_rows.take(leaf, order, axis) for leaf, axis in zip(leaves, axes, strict=True)
    ]


def row_norms(leaves: Sequence[Any], axes: OutputAxes) -> list[Any]:
    """Return the leaves with each real tensor that has rows reduced to each row's norm, which takes little room."""
    reduced = []
    for leaf, axis in zip(leaves, axes, strict=True):
        if axis is not None and isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim > 1:
            other_axes = [each for each in range(leaf.ndim) if each != axis]
            leaf = torch.linalg.vector_norm(leaf, dim=other_axes, keepdim=True)
        reduced.append(leaf)
    return reduced


def shapes_of(leaves: Sequence[Any], axes: OutputAxes) -> list[tuple[int, ...]]:
    """Return the shapes of the leaves that have rows."""
    return [tuple(leaf.shape) for leaf, axis in zip(leaves, axes, strict=True) if axis is not None]


def can_gather(shapes_by_rank: Sequence[Sequence[tuple[int, ...]]], axes: OutputAxes) -> bool:
    """Return whether the ranks' leaves differ only in their numbers of rows."""
    row_axes = [axis for axis in axes if axis is not None]
    for axis, *shapes in zip(row_axes, *shapes_by_rank, strict=True):
        if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
            return False
    return True


def gather_leaves(
    leaves: Sequence[Any], axes: OutputAxes, shapes_by_rank: Sequence[Sequence[tuple[int, ...]]], ranks: Ranks
) -> list[Any]:
    """Return each leaf joined over the ranks, with its gradient. Each pads its own rows with zeros, and all add."""
    shapes_by_leaf = iter(zip(*shapes_by_rank, strict=True))
    gathered = []
    for leaf, axis in zip(leaves, axes, strict=True):
        if axis is None:
            gathered.append(leaf)
            continue
        shapes = next(shapes_by_leaf)
        pieces = [leaf if rank == ranks.rank else leaf.new_zeros(shape) for rank, shape in enumerate(shapes)]
        gathered.append(ranks.sum_with_gradient(field_rows.join(pieces, axis)))
    return gathered


def _map_leaves(node: Any, function: Callable[[Any], Any], rebuilds: bool, depth: int = 0) -> Any:
    if isinstance(node, Tensor) or field_rows.has_rows(node) or depth > _MAX_DEPTH:
        return function(node)
    items = containers.children(node)
    is_object = items is None and is_plain_object(node)
    if is_object:
        items = vars(node)
    if items is None:
        return function(node)
    values = [_map_leaves(item, function, rebuilds, depth + 1) for item in items.values()]
    if not rebuilds or not items:
        return node
    if not is_object:
        return containers.rebuild(node, values)
    clone = copy.copy(node)
    vars(clone).update(zip(list(items), values, strict=True))
    return clone
