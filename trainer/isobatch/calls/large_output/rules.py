"""Applies the operators that treat each row by itself to chunked arrays, without joining them.

A rule gets an operator and its arguments, with an `Array` for each chunked tensor. It returns None if it cannot do
without the whole tensor. A result that is as large as the input is an `Array` too, and is computed when it is read.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isobatch import _compat
from isobatch.calls.large_output import losses
from isobatch.calls.large_output.array import Array, without
from isobatch.calls.large_output.rows import Indices, Reader, Rows, on_device, take

aten = torch.ops.aten

Rule = Callable[..., Any]

_MAX_COST = 64
"""The most operators that one read may run. A result that is used twice doubles the number, again and again."""


@cache
def rule_for(operator: Any) -> Rule | None:
    """Return the rule for one of the dispatcher's operators, if it has one."""
    if operator in _RULES:
        return _RULES[operator]
    is_pure = not _compat.changes_arguments(operator) and torch.Tag.nondeterministic_seeded not in operator.tags
    return _pointwise if is_pure and torch.Tag.pointwise in operator.tags else None


def _view(operator: Any, array: Array, *args: Any, **kwargs: Any) -> Array:
    with _compat.without_dispatch_modes():
        return array.laid_out_as(operator(array.meta(), *args, **kwargs))


def _copy(operator: Any, array: Array, memory_format: Any = None, **options: Any) -> Array | None:
    axis = array.row_axis()
    stays = options.get("device") in (None, array.buffer.device) and options.get("layout") in (None, torch.strided)
    if axis is None or not stays or options.get("pin_memory"):
        return None
    dtype = options.get("dtype") or array.buffer.dtype
    return _map_rows(lambda chunk: chunk.to(dtype), [array], axis, array.strides_of_copy(memory_format))


def _pointwise(operator: Any, *args: Any, **kwargs: Any) -> Array | None:
    if any(isinstance(value, Array | Tensor) for value in kwargs.values()):
        return None
    array = next((arg for arg in args if isinstance(arg, Array)), None)
    if array is None or (axis := array.row_axis()) is None:
        return None
    return _map_rows(lambda *chunks: operator(*chunks, **kwargs), args, axis, array.strides_of_copy(None))


def _softmax(operator: Any, *args: Any) -> Array | None:
    """Apply a softmax, its logarithm or the backward pass of either. Each takes tensors, an axis and one setting."""
    *operands, axis, setting = args
    return _map_rows(lambda *chunks: operator(*chunks, 1, setting), operands, axis)


def _map_rows(
    function: Callable[..., Any], operands: Sequence[Any], axis: int, strides: Sequence[int] | None = None
) -> Array | None:
    """Return the array whose rows are the function of the operands' rows."""
    arrays = [operand for operand in operands if isinstance(operand, Array)]
    shape = arrays[0].shape
    sources = [rows for array in arrays if array.shape == shape and (rows := array.rows(axis)) is not None]
    cost = 1 + sum(rows.cost for rows in sources)
    if len(sources) < len(arrays) or cost > _MAX_COST:
        return None
    axis %= len(shape)
    readers = [reader for each in operands if (reader := _reader(each, shape, axis, sources[0])) is not None]
    if len(readers) < len(operands):
        return None

    def read(indices: Indices) -> Any:
        return function(*(reader(indices) for reader in readers))

    no_rows = read(np.arange(0))  # This also raises any error that the arguments cause.
    if not isinstance(no_rows, Tensor):
        return None
    return Array.of_rows(replace(sources[0], read=read, dtype=no_rows.dtype, cost=cost), shape, axis, strides)


def _reader(operand: Any, shape: tuple[int, ...], axis: int, like: Rows) -> Callable[[Indices], Any] | None:
    """Return what gives an operand's part for some rows. A plain tensor is copied, since it may be changed later."""
    if isinstance(operand, Array):
        rows = operand.rows(axis)
        return None if rows is None else rows.read
    if not isinstance(operand, Tensor):
        return lambda indices: operand
    if type(operand) not in (Tensor, torch.nn.Parameter) or operand.layout is not torch.strided:
        return None
    if operand.dim() == 0:
        number = operand.clone()
        return lambda indices: number
    return _broadcast_reader(operand, shape, axis, like)


def _broadcast_reader(tensor: Tensor, shape: tuple[int, ...], axis: int, like: Rows) -> Reader | None:
    """Return what gives the rows of a tensor that is broadcast to `shape`, or None if a copy of it would be large."""
    if torch.broadcast_shapes(tensor.shape, shape) != shape:
        return None
    expanded = tensor.expand(shape)
    distinct = expanded[tuple(slice(None) if stride else slice(1) for stride in expanded.stride())]
    if distinct.numel() > max(like.chunk_size * like.width, like.count):
        return None
    matrix = distinct.movedim(axis, -1).clone(memory_format=torch.contiguous_format).view(-1, distinct.shape[axis])
    numbers = np.arange(len(matrix)).reshape(without(distinct.shape, axis))
    numbers = np.broadcast_to(numbers, without(shape, axis)).ravel()
    width = like.width
    return lambda indices: take(matrix, numbers[indices]).expand(-1, width)


def _reduce(operator: Any, array: Array, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    axes = dim if isinstance(dim, list | tuple) else [dim]
    if dim is None or len(axes) != 1:
        return None
    last = [1] if axes is dim else 1
    return _shorten_rows(lambda chunk: operator(chunk, last, True, **kwargs), array, axes[0], keepdim)


def _top_k(operator: Any, array: Array, k: int, dim: int = -1, *args: Any) -> Any:
    return _shorten_rows(lambda chunk: operator(chunk, k, 1, *args), array, dim, keepdim=True)


def _shorten_rows(function: Callable[[Tensor], Any], array: Array, axis: int, keepdim: bool) -> Any:
    """Return the plain tensor, or the tuple of them, whose rows are the function of the array's rows."""
    rows = array.rows(axis)
    if rows is None:
        return None
    axis %= len(array.shape)

    def concatenate(chunks: Sequence[Tensor]) -> Tensor:
        whole = torch.cat(list(chunks)).view(*without(array.shape, axis), chunks[0].shape[1]).movedim(-1, axis)
        return (whole if keepdim else whole.squeeze(axis)).clone(memory_format=torch.contiguous_format)

    results = [function(rows.read(indices)) for indices in rows.chunks()]
    if isinstance(results[0], Tensor):
        return concatenate(results)
    return tuple(concatenate(chunks) for chunks in zip(*results, strict=True))


def _slice_backward(operator: Any, array: Array, shape: list[int], dim: int, *bounds: int) -> Array | None:
    axis = array.row_axis()
    if axis is None or shape[axis] != array.shape[axis]:
        return None
    dim %= len(shape)
    index = [slice(*bounds) if place == dim else slice(None) for place in range(len(shape)) if place != axis]
    return _pad_with_zeros(array.rows(axis), shape, axis, tuple(index))


def _select_backward(operator: Any, array: Array, shape: list[int], dim: int, position: int) -> Array | None:
    own_axis = array.row_axis()
    if own_axis is None:
        return None
    dim %= len(shape)
    axis = own_axis + (dim <= own_axis)
    index = [position if place == dim else slice(None) for place in range(len(shape)) if place != axis]
    return _pad_with_zeros(array.rows(own_axis), shape, axis, tuple(index))


def _pad_with_zeros(rows: Rows | None, shape: list[int], axis: int, index: tuple[Any, ...]) -> Array | None:
    """Return an array of zeros that has the given rows at `index`, which leaves out the rows' own axis."""
    if rows is None:
        return None
    numbers = np.full(without(shape, axis), -1)
    numbers[index] = np.arange(rows.count).reshape(numbers[index].shape)

    def read(indices: Indices) -> Tensor:
        wanted = numbers.ravel()[indices]
        found = rows.read(wanted[wanted >= 0])
        if len(found) == len(wanted):
            return found
        places = on_device(np.flatnonzero(wanted >= 0), rows.device)
        return found.new_zeros(len(wanted), rows.width).index_copy_(0, places, found)

    padded = replace(rows, read=read, count=math.prod(numbers.shape), cost=rows.cost + 1)
    return Array.of_rows(padded, shape, axis)


def _nll_loss(operator: Any, *args: Any) -> Any:
    return losses.nll_loss(*args)


def _nll_loss_backward(operator: Any, *args: Any) -> Any:
    return losses.nll_loss_backward(*args)


_OPERATORS: dict[Rule, str] = {
    _view: (
        "alias detach expand permute select.int slice.Tensor squeeze squeeze.dim squeeze.dims t transpose.int "
        "unsqueeze view _reshape_alias _unsafe_view"
    ),
    _copy: "clone _to_copy",
    _softmax: "_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data",
    _reduce: "amax amin argmax argmin logsumexp max.dim mean.dim min.dim sum.dim_IntList",
    _top_k: "topk",
    _slice_backward: "slice_backward",
    _select_backward: "select_backward",
    _nll_loss: "nll_loss_forward nll_loss2d_forward",
    _nll_loss_backward: "nll_loss_backward nll_loss2d_backward",
}
_RULES = {operator: rule for rule, names in _OPERATORS.items() for operator in _compat.aten_operators(names)}
