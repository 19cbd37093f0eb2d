"""Keyed dropout for frames: one key a frame serves every layer, and no mask is kept for backward.

An element's noise is the wrapped product of its frame's key and its column's, as in `isobatch.keyed`. Its bits are
read as a float, because comparing floats and zeroing are then one vectorised operation.
"""

import struct
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from isobatch.keyed import mix

_INFINITY, _SIGN = 0x7F800000, 0x80000000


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
