"""Solves for the micro-batch and the number of accumulation steps (N), given the notional batch and what fits."""

import math
from dataclasses import dataclass, field

from isobatch.errors import UsageError

ROUNDING = 1e-9
"""The relative tolerance with which sizes in seconds are compared, so that 3 x 0.1 fits in 0.3."""


@dataclass(frozen=True)
class BatchPlan:
    """Says how one update is split. `micro_batch` is the largest part: 97 in four steps is 25 + 24 + 24 + 24."""

    notional: float
    micro_batch: float
    accumulation_steps: int
    world_size: int
    max_micro_batch: float
    unit: str = ""
    """The name of the sizes' unit, or "" for examples."""
    mode: str = field(default="", compare=False)
    """How a trainer runs the batch: `whole`, `step`, `layers` or `offload`. It is "" if no trainer made the plan."""

    def __str__(self) -> str:
        unit = f" {self.unit}" if self.unit else ""
        mode = {"": "", "whole": ", whole", "offload": ", with offload"}.get(self.mode, f", split by {self.mode}")
        return (
            f"notional {round(self.notional, 2):.10g}{unit} = micro-batch {round(self.micro_batch, 2):.10g}{unit}"
            f" x {_plural(self.accumulation_steps, 'step')} x {_plural(self.world_size, 'device')}{mode}"
        )


def solve(notional: float, max_micro_batch: float, world_size: int = 1, equal: bool = False) -> BatchPlan:
    """Return the plan with the fewest steps that cover `notional` on `world_size` devices, in the most even parts.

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
        parts = int(world_size) * steps
        micro_batch = (int(notional) + parts - 1) // parts  # This rounds up.
    return BatchPlan(notional, micro_batch, steps, int(world_size), max_micro_batch)


def require_positive(name: str, value: float, whole: bool = False) -> None:
    """Raise `UsageError` unless the setting `name` is a finite number above 0, and with `whole` a whole one."""
    is_positive = not isinstance(value, bool | str) and 0 < value < math.inf
    if not is_positive or (whole and not _is_whole(value)):
        kind = "whole number" if whole else "number"
        raise UsageError(f"{name} must be a {kind} above 0, but it is {value!r}.")


def _equal_steps(notional: float, max_micro_batch: float, world_size: int) -> int:
    """Return the fewest steps in which all micro-batches on all devices have the same whole size."""
    if notional % world_size or max_micro_batch < 1:
        raise UsageError(
            f"A notional batch of {notional:g} has no equal split into whole micro-batches of at most "
            f"{max_micro_batch:g} on {_plural(world_size, 'device')}. Make it a whole multiple of the number of "
            "devices, or allow unequal micro-batches, which give the same result."
        )
    per_device = int(notional // world_size)
    divisors = []
    for candidate in range(1, math.isqrt(per_device) + 1):
        if per_device % candidate == 0:
            divisors += [candidate, per_device // candidate]
    micro_batch = max(divisor for divisor in divisors if divisor <= max_micro_batch)
    return per_device // micro_batch


def _is_whole(value: float) -> bool:
    return value == int(value)


def _plural(count: int, noun: str) -> str:
    """Return the count with its noun, such as "1 step" or "4 steps"."""
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
