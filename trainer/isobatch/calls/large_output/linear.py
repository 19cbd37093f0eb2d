"""Computes a linear layer, and its backward pass, for a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isobatch import _compat
from isobatch.calls.large_output.array import Array
from isobatch.calls.large_output.rows import StoredRows, on_device
from isobatch.calls.large_output.tensor import ChunkedTensor

_LIVE_CHUNKS = 4
"""How many chunks the backward pass of a cross-entropy has on the device at once."""
_linear = torch.nn.functional.linear
"""Torch's own function, which the caller may since have replaced by ours."""


def linear_in_chunks(input: Tensor, weight: Tensor, bias: Tensor | None, max_bytes: int) -> Tensor:
    """Return `F.linear(input, weight, bias)`, with about `max_bytes` of it or its gradient on the device at a time.

    The bound holds while the result is used row by row, as by a cross-entropy or an argmax. Any other use brings all of
    it to the device. An output within the bound is a plain tensor. Raises `StoreFullError` if the host has no room.
    """
    operands = [input, weight] if bias is None else [input, weight, bias]
    if torch.compiler.is_compiling() or not all(map(_is_plain, operands)) or not _has_usual_shapes(input, weight, bias):
        return _linear(input, weight, bias)
    row_bytes = len(weight) * max(weight.element_size(), torch.float32.itemsize)  # Losses are computed in float32.
    if input.shape[:-1].numel() * row_bytes <= max_bytes:
        return _linear(input, weight, bias)
    chunk_size = max(1, max_bytes // (_LIVE_CHUNKS * row_bytes))
    input, weight, bias = _autocast(input), _autocast(weight), None if bias is None else _autocast(bias)
    with torch.autocast(input.device.type, enabled=False):
        result: Tensor = _ChunkedLinear.apply(input, weight, bias, chunk_size)
    return result


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    if not (is_dense and _compat.has_storage(tensor) and tensor.is_floating_point()) or tensor.is_meta:
        return False
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is None


def _has_usual_shapes(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if input.dim() < 2 or weight.dim() != 2 or len(weight) < 2 or not input.numel():
        return False
    return input.shape[-1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])


def _autocast(tensor: Tensor) -> Tensor:
    """Cast a tensor as autocast does for a linear layer."""
    if torch.is_autocast_enabled(tensor.device.type) and tensor.dtype is not torch.float64:
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor


class _ChunkedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, chunk_size: int) -> Tensor:
        needs_input, needs_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(input if needs_weight else None, weight if needs_input else None)
        ctx.chunk_size = chunk_size
        chunks = input.reshape(-1, input.shape[-1]).split(chunk_size)
        stored = StoredRows((_linear(chunk, weight, bias) for chunk in chunks), input.device)
        return ChunkedTensor(Array.of_rows(stored.rows(), (*input.shape[:-1], len(weight)), input.dim() - 1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        inputs = None if input is None else input.reshape(-1, input.shape[-1])
        needs_bias = ctx.needs_input_grad[2]
        with torch.autocast(gradient.device.type, enabled=False):
            if torch.is_grad_enabled() or not _compat.has_storage(gradient):
                gradients = _whole_gradients(gradient, inputs, weight, needs_bias)
            else:
                gradients = _summed_gradients(gradient, inputs, weight, needs_bias, ctx.chunk_size)
        return *gradients, None


def _whole_gradients(
    gradient: Tensor, inputs: Tensor | None, weight: Tensor | None, needs_bias: bool
) -> tuple[Tensor | None, ...]:
    """Return the gradients by operations that can themselves be differentiated, or batched by `vmap`."""
    matrix = gradient.reshape(-1, gradient.shape[-1])
    of_input = None if weight is None else gradient @ weight
    of_weight = None if inputs is None else matrix.T @ inputs
    return of_input, of_weight, matrix.sum(0) if needs_bias else None


def _summed_gradients(
    gradient: Tensor, inputs: Tensor | None, weight: Tensor | None, needs_bias: bool, chunk_size: int
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the input, the weight and the bias. Sums over chunks are kept in at least float32."""
    *leading, width = gradient.shape
    wide: dict[str, Any] = {"dtype": torch.promote_types(gradient.dtype, torch.float32), "device": gradient.device}
    of_input = None if weight is None else weight.new_empty(*leading, weight.shape[1])
    of_weight = None if inputs is None else torch.zeros(width, inputs.shape[1], **wide)
    of_bias = torch.zeros(width, **wide) if needs_bias else None
    start = 0
    for chunk in _chunks_of(gradient, chunk_size):
        rows = slice(start, start + len(chunk))
        start = rows.stop
        if of_input is not None and weight is not None:
            torch.mm(chunk, weight, out=of_input.view(-1, weight.shape[1])[rows])
        if of_weight is not None and inputs is not None:
            _add_product(of_weight, chunk.T, inputs[rows])
        if of_bias is not None:
            of_bias += chunk.sum(0, dtype=of_bias.dtype)
        del chunk  # It is freed before the next one is computed.
    return of_input, of_weight, of_bias


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


def _chunks_of(gradient: Tensor, chunk_size: int) -> Iterator[Tensor]:
    """Yield the gradient's rows in order, as matrices."""
    array = gradient.array if isinstance(gradient, ChunkedTensor) else None
    rows = None if array is None else array.rows(-1)
    if rows is not None:
        yield from map(rows.read, rows.chunks())
    elif gradient.is_contiguous():
        yield gradient.view(-1, gradient.shape[-1])
    else:  # The gradient of a sum is a small tensor that has been expanded, and `reshape` might copy all of that.
        leading = gradient.shape[:-1]
        for start in range(0, leading.numel(), chunk_size):
            places = np.unravel_index(np.arange(start, min(start + chunk_size, leading.numel())), leading)
            yield gradient[tuple(on_device(np.ascontiguousarray(each), gradient.device) for each in places)]
