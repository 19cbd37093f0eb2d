"""Logged values that depend on the split: those merged as a mean, though they are not one."""

import math
from collections.abc import Sequence

from isobatch.step import logs
from isobatch.step.runner import Part

_NEGLIGIBLE = 1e-6


def is_averaged(name: str, parts: Sequence[Part]) -> bool:
    return any(entry.name == name and logs.is_averaged(entry) for part in parts for entry in part.entries)


def differing(coarse: Sequence[Part], fine: Sequence[Part], tolerance: float) -> tuple[str, ...]:
    """`tolerance` is a gradient's, which gathers much more rounding than one number does."""
    other = _means(fine)
    return tuple(
        name
        for name, value in _means(coarse).items()
        if math.isfinite(value)
        and not math.isclose(value, other.get(name, value), rel_tol=tolerance / 10, abs_tol=_NEGLIGIBLE)
    )


def explain(names: Sequence[str]) -> str:
    return (
        f"What is logged as {', '.join(names)} depends on how the batch is split, and so on the machine: it is "
        "averaged over micro-batches, but is not a mean over their targets. Log a count with reduce_fx='sum', a mean "
        "over something else with batch_size=, and a function of a mean, such as RMSE or perplexity, as a torchmetric."
    )


def _means(parts: Sequence[Part]) -> dict[str, float]:
    return logs.means([entry for part in parts for entry in part.entries])
