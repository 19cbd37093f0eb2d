"""Applies dropout whose mask follows from keys, so that it does not depend on the micro-batch.

Each frame has one key, which serves every layer. Each place in the network that drops out is a numbered site, which
has a key for each column. An element's noise is the wrapped product of its frame's key and its column's, as in
`isobatch.keyed`. Its bits are read as a float, because comparing floats and zeroing are then one vectorised operation.
No mask is kept for backward, which makes it again from the keys.
"""

import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from isobatch import _compat
from isobatch.keyed import mix

_INFINITY_BITS = 0x7F800000
_SIGN_BIT = 0x80000000


@dataclass(frozen=True)
class DropoutMask:
    """Holds what one site's mask is made from."""

    frame_keys: Tensor
    column_keys: Tensor
    threshold: float
    scale: float


def make_mask(keys: Tensor | None, site: int, x: Tensor, p: float) -> DropoutMask | None:
    """Return a site's mask for a tensor as wide as `x`, or None if there are no frame keys or `p` is 0."""
    if keys is None or not p:
        return None
    return DropoutMask(keys, column_keys(site, x.size(-1), x.device), threshold(p), 1 / (1 - p))


def apply(x: Tensor, mask: DropoutMask | None, residual: Tensor | None = None) -> Tensor:
    """Return `x` after dropout. A residual is added in the same operation that scales what was kept."""
    if mask is None:
        return x if residual is None else residual + x
    kept: Tensor = _ZeroDropped.apply(x, mask.frame_keys, mask.column_keys, mask.threshold)
    if residual is None:
        return kept * mask.scale
    return torch.add(residual, kept, alpha=mask.scale)


def frame_keys(row_keys: Tensor, frames: int) -> Tensor:
    """Return a key for each frame of each row, as rows x frames of odd 32-bit integers."""
    return _to_odd_int32(mix(row_keys[:, None], torch.arange(frames, device=row_keys.device)))


def column_keys(site: int, count: int, device: torch.device) -> Tensor:
    """Return the keys of a site's first `count` columns. Each is the same whatever the count."""
    power_of_two = 1 << count.bit_length()  # Few sizes are then cached.
    return _cached_column_keys(site, power_of_two, device)[:count]


@lru_cache(4096)
def _cached_column_keys(site: int, count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Training cannot save for backward a tensor that inference mode made.
        return _to_odd_int32(mix(mix(site, -1), torch.arange(count, device=device)))


def _to_odd_int32(keys: Tensor) -> Tensor:
    return (keys | 1).to(torch.int32)


@lru_cache
def threshold(p: float) -> float:
    """Return the float that a share `p` of all 32-bit patterns are at or below. Those that are NaN never are."""
    patterns_below = round(p * 2**32)
    if patterns_below <= _INFINITY_BITS:  # The negative floats are enough, counting up from minus infinity.
        bits = _SIGN_BIT + _INFINITY_BITS - patterns_below
    else:
        bits = min(patterns_below - _INFINITY_BITS, _INFINITY_BITS - 1)
    return float(struct.unpack("f", struct.pack("I", bits))[0])


def noise(row_keys: Tensor, column_keys: Tensor) -> Tensor:
    """Return a random bit pattern, read as a float, for each pair of a row's key and a column's."""
    return (row_keys[..., None] * column_keys).view(torch.float32)


def zero_dropped(x: Tensor, noise: Tensor, threshold: float) -> Tensor:
    """Return `x` with 0 where the noise is at or below the threshold. The rest is not scaled up."""
    return _compat.threshold_backward(x, noise, threshold).to(x.dtype)


class _ZeroDropped(torch.autograd.Function):
    """Calls `zero_dropped`, and keeps only the keys for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, row_keys: Tensor, column_keys: Tensor, threshold: float) -> Tensor:
        ctx.save_for_backward(row_keys, column_keys)
        ctx.threshold = threshold
        return zero_dropped(x, noise(row_keys, column_keys), threshold)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        return zero_dropped(grad_output, noise(*ctx.saved_tensors), ctx.threshold), None, None, None
