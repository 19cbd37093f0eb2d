"""How many device-hours a sweep has left, from what its trials have taken."""

from collections.abc import Sequence
from statistics import fmean

from isosweep.sweepfile.schema import Params, Sweep

_SETTLED_UPDATES = 50
"""Before this many, or a quarter of its length, a trial's time is mostly its start."""

Unended = tuple[Params, int, float]
"""A trial's parameters, updates and device-seconds so far."""


def hours_left(sweep: Sweep, unended: Sequence[Unended], typical: float | None, unstarted: int | None) -> float | None:
    """`typical` is the mean device-seconds of a trial that gave a result, and so allows for pruning.

    None if nothing shows the pace yet, or if there is no end to the trials that are `unstarted`.
    """
    totals = [_total(sweep, *trial) for trial in unended]
    if typical is None and (known := [total for total in totals if total is not None]):
        typical = fmean(known)
    if typical is None or unstarted is None:
        return None
    rests = (max(0, (total or typical) - seconds) for total, (_, _, seconds) in zip(totals, unended, strict=True))
    return (sum(rests) + unstarted * typical) / 3600


def _total(sweep: Sweep, params: Params, updates: int, seconds: float) -> float | None:
    """At its pace so far. Only a recipe's length is known."""
    if sweep.recipe is None or not seconds:
        return None
    length = sweep.training.max_updates(params.get("notional_batch"))
    return seconds * length / updates if updates >= min(_SETTLED_UPDATES, length / 4) else None
