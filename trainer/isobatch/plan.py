"""The solver: from a notional batch and what fits, to a micro-batch and a number of accumulation steps."""

import math
from dataclasses import dataclass

from isobatch.errors import UsageError

ROUNDING = 1e-9
"""Relative slack when sizes in seconds are compared, so that 3 x 0.1 fits in 0.3."""


@dataclass(frozen=True)
class BatchPlan:
    """How one update is cut. `micro_batch` is the largest part: 97 in four steps is 25 + 24 + 24 + 24."""

    notional: float
    micro_batch: float
    accumulation_steps: int
    world_size: int
    max_micro_batch: float
    unit: str = ""

    def __str__(self) -> str:
        unit = f" {self.unit}" if self.unit else ""
        return (
            f"notional {round(self.notional, 2):.10g}{unit} = micro-batch {round(self.micro_batch, 2):.10g}{unit}"
            f" x {_counted(self.accumulation_steps, 'step')} x {_counted(self.world_size, 'device')}"
        )


def solve(notional: float, max_micro_batch: float, world_size: int = 1, equal: bool = False) -> BatchPlan:
    """The fewest steps that cover `notional` on `world_size` devices, with parts as even as they can be.

    Whole numbers give whole micro-batches. With `equal`, the micro-batch is the largest divisor of a device's share
    that fits, and a `ValueError` says when the devices cannot have equal whole shares.
    """
    require_positive("notional", notional)
    require_positive("max_micro_batch", max_micro_batch)
    require_positive("world_size", world_size, whole=True)
    if equal:
        steps = _equal_steps(notional, max_micro_batch, world_size)
    else:
        steps = max(1, math.ceil(notional / world_size / max_micro_batch * (1 - ROUNDING)))
    micro_batch = notional / world_size / steps
    if _is_whole(notional) and (equal or _is_whole(max_micro_batch)):
        micro_batch = -(-int(notional) // (int(world_size) * steps))
    return BatchPlan(notional, micro_batch, steps, int(world_size), max_micro_batch)


def require_positive(name: str, value: float, whole: bool = False) -> None:
    usable = not isinstance(value, bool | str) and 0 < value < math.inf
    if not usable or (whole and not _is_whole(value)):
        raise UsageError(f"{name} must be a {'whole ' if whole else ''}number above 0, but it is {value!r}.")


def _equal_steps(notional: float, max_micro_batch: float, world_size: int) -> int:
    if notional % world_size or max_micro_batch < 1:
        raise UsageError(
            f"A notional batch of {notional:g} has no equal split into whole micro-batches of at most "
            f"{max_micro_batch:g} on {_counted(world_size, 'device')}. Make it a whole multiple of the number of "
            "devices, or allow unequal micro-batches, which give the same result."
        )
    share = int(notional // world_size)
    divisors = (d for low in range(1, math.isqrt(share) + 1) if share % low == 0 for d in (low, share // low))
    return share // max(d for d in divisors if d <= max_micro_batch)


def _is_whole(value: float) -> bool:
    return value == int(value)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
