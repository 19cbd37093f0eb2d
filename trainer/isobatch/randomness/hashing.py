"""Turns a draw's key and each element's position into random numbers, which are the same on every device.

A position is the one that the element has in the whole batch's tensor. So a part of the batch gets just the numbers
that its rows would have got in the whole, and padding at the end of an axis changes none of them.
"""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from isobatch.keyed import mix
from isobatch.transfer import to_device

_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)

Positions = range | tuple[int, ...]
"""Where each index along one axis of a draw stands in the whole batch's tensor."""


@dataclass(frozen=True)
class HashedDraw:
    """Gives random tensors of one shape. `positions` has an entry for each axis."""

    key: int
    positions: tuple[Positions, ...]
    device: torch.device

    def mask(self, probability: float, out: Tensor) -> Tensor:
        """Fill `out` with ones at that probability and with zeros elsewhere, and return it."""
        threshold = round(probability * 2**32) - 2**31
        if threshold >= 2**31:
            return out.fill_(1)
        return torch.lt(self._bits(), threshold, out=out)

    def uniform(self) -> Tensor:
        """Return float32 numbers that lie strictly between 0 and 1."""
        high_23_bits = _scramble(self._bits()) >> 9
        return high_23_bits.float().add_(2**22 + 0.5).mul_(2**-23)

    def normal(self) -> Tensor:
        """Return float32 numbers from the standard normal distribution."""
        return self.uniform().mul_(2).sub_(1).erfinv_().mul_(2**0.5)

    def integers(self) -> Tensor:
        """Return int64 numbers from 0 up to 2**63."""
        high = _scramble(self._bits()).long() & 0x7FFFFFFF
        low = _scramble(self._bits(stream=1)).long() & 0xFFFFFFFF
        return (high << 32) | low

    def _bits(self, stream: int = 0) -> Tensor:
        """Return an int32 for each element, whose high bits are uniform.

        This is multiply-shift hashing: a wrapped product of two odd numbers, one for the last axis and one for all the
        others. It takes only one operation of the draw's full size.
        """
        *leading_positions, last_positions = self.positions or (range(1),)
        leading = torch.full((), _signed(mix(self.key, stream)), dtype=torch.int32, device=self.device)
        for axis, positions in enumerate(leading_positions):
            leading = leading[..., None] + _position_hashes(axis, positions, self.device)
        odd_leading = _scramble(leading).bitwise_or_(1)
        bits = odd_leading[..., None] * _position_hashes(-1 - stream, last_positions, self.device)
        return bits if self.positions else bits[0]


@lru_cache(maxsize=4096)
def _position_hashes(axis: int, positions: Positions, device: torch.device) -> Tensor:
    """Return an odd int32 for each position along an axis."""
    if isinstance(positions, range):
        numbers = torch.arange(positions.start, positions.stop, device="cpu")
    else:
        numbers = torch.tensor(positions, dtype=torch.int64, device="cpu")
    hashes: Tensor = mix(mix(0, axis), numbers) | 1
    return to_device(hashes.to(torch.int32), device)


def _scramble(numbers: Tensor) -> Tensor:
    """Mix the bits of int32 numbers in place, one to one, and return them."""
    for multiplier in _MULTIPLIERS:
        numbers ^= (numbers >> 15).bitwise_and_(0x1FFFF)
        numbers *= multiplier
    return numbers


def _signed(number: int) -> int:
    """Return the int32 that has the same bits as a number below 2**32."""
    return number - 2**32 if number >= 2**31 else number
