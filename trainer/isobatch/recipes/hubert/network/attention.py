"""Attention with keyed dropout, which the fused kernels cannot do. Like them, it keeps no frames x frames tensor.

Keyed dropout for frames: one key a frame serves every layer, and no mask is kept for backward.

An element's noise is the wrapped product of its frame's key and its column's, as in `isobatch.keyed`. Its bits are
read as a float, because comparing floats and zeroing are then one vectorised operation.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from isobatch.keyed import mix

_INFINITY, _SIGN = 0x7F800000, 0x80000000
_PER_THREAD, _PER_GPU = 400_000, 2**25
"""The scores that are worked on at once: what stays in a core's cache, or enough to fill a GPU."""


def frame_keys(row_keys: Tensor, frames: int) -> Tensor:
    """Rows x frames, of odd 32-bit integers."""
    return _odd(mix(row_keys[:, None], torch.arange(frames, device=row_keys.device)))


def column_keys(site: int, count: int, device: torch.device) -> Tensor:
    """For one place in the network. Each is the same whatever the count."""
    return _columns(site, 1 << count.bit_length(), device)[:count]


@lru_cache(4096)
def _columns(site: int, count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return _odd(mix(mix(site, -1), torch.arange(count, device=device)))


def _odd(keys: Tensor) -> Tensor:
    return (keys | 1).to(torch.int32)


@lru_cache
def threshold(p: float) -> float:
    """The float that a share `p` of all bit patterns are at or below. Those that are not numbers never are."""
    count = round(p * 2**32)
    bits = _SIGN + _INFINITY - count if count <= _INFINITY else min(count - _INFINITY, _INFINITY - 1)
    return float(struct.unpack("f", struct.pack("I", bits))[0])


def noise(rows: Tensor, columns: Tensor) -> Tensor:
    return (rows[..., None] * columns).view(torch.float32)


def zeroed(x: Tensor, noise: Tensor, threshold: float) -> Tensor:
    """0 where the noise is at or below the threshold. The rest is not scaled up."""
    kept: Tensor = torch.ops.aten.threshold_backward(x, noise, threshold)
    return kept.to(x.dtype)


class Drop(torch.autograd.Function):
    """`zeroed`, from keys."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, columns: Tensor, threshold: float) -> Tensor:
        ctx.save_for_backward(rows, columns)
        ctx.threshold = threshold
        return zeroed(x, noise(rows, columns), threshold)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return zeroed(gradient, noise(*ctx.saved_tensors), ctx.threshold), None, None, None


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keys: Tensor | None, site: int, p: float) -> Tensor:
    """All are rows x frames x heads x width. `bias` is rows x frames, and -inf on padding. It takes two sites."""
    (rows, frames, heads, _), (q, k, v) = q.shape, (item.transpose(1, 2) for item in (q, k, v))
    if keys is None or not p:
        mask = None if bias is None else bias[:, None, None].to(q.dtype)
        return functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
    lines = (keys[:, None] * column_keys(site, heads, q.device)[:, None]).flatten(0, 1)
    columns = column_keys(site + 1, frames, q.device)
    biases = None if bias is None else bias.to(q.dtype).repeat_interleave(heads, 0, output_size=rows * heads)[:, None]
    found: Tensor = _Attention.apply(*(item.flatten(0, 1) for item in (q, k, v)), biases, lines, columns, p)
    return found.view(rows, heads, frames, -1).transpose(1, 2)


class _Attention(torch.autograd.Function):
    """Over (rows x heads) x frames x width."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, lines: Tensor, columns: Tensor, p: float
    ) -> Tensor:
        output = q.new_empty(q.shape)
        for part, weights in _weights(q, k, bias):
            kept = zeroed(weights, noise(lines[part], columns), threshold(p))
            _product(output[part], kept.to(v.dtype), v[part], 1 / (1 - p))
        ctx.save_for_backward(q, k, v, bias, lines, columns)
        ctx.p = p
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, lines, columns = ctx.saved_tensors
        cutoff = threshold(ctx.p)
        of_q, of_k, of_v = (item.new_empty(item.shape) for item in (q, k, v))
        scale = 1 / (1 - ctx.p)
        for part, weights in _weights(q, k, bias):
            drawn, given = noise(lines[part], columns), gradient[part]
            _product(of_v[part], zeroed(weights, drawn, cutoff).to(v.dtype).mT, given, scale)
            of_weights = zeroed(given @ v[part].mT, drawn, cutoff).to(weights.dtype)
            of_scores = torch.ops.aten._softmax_backward_data(of_weights, weights, -1, weights.dtype).to(q.dtype)
            _product(of_q[part], of_scores, k[part], scale * q.size(-1) ** -0.5)
            _product(of_k[part], of_scores.mT, q[part], scale * q.size(-1) ** -0.5)
        return of_q, of_k, of_v, None, None, None, None


def _weights(q: Tensor, k: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    count, frames, width = q.shape
    workers, elements = (torch.get_num_threads(), _PER_THREAD) if q.device.type == "cpu" else (1, _PER_GPU)
    step = workers * max(1, elements // frames**2)
    for part in (slice(start, start + step) for start in range(0, count, step)):
        added = q.new_zeros(()) if bias is None else bias[part]
        scores = torch.baddbmm(added, q[part], k[part].mT, beta=int(bias is not None), alpha=width**-0.5)
        yield part, scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))


def _product(target: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    target.baddbmm_(left, right, beta=0, alpha=scale)
