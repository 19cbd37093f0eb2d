"""Ranks complete trials, and ranks the leaders that were repeated over seeds by their means."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import TypeVar

from isosweep.protocol.records import Leader, TrialRecord
from isosweep.storage.tables import TrialRow

TrialT = TypeVar("TrialT", bound=TrialRecord)


def rank_complete(trials: Iterable[TrialT], sign: int) -> list[TrialT]:
    """Return the complete trials with a value, other than repeats: by rung from the top, and then the best first."""
    scored = [trial for trial in trials if trial.state == "complete" and trial.value is not None]
    originals = [trial for trial in scored if trial.repeat_of is None]
    return sorted(originals, key=lambda trial: (-(trial.budget or 0), sign * (trial.value or 0), trial.number))


def rank_leaders(repeats: Sequence[TrialRow], sign: int) -> list[Leader]:
    """Return the leaders that these trials repeat, the best first.

    There are none until all repeats have ended and each leader has a result, since they could not be compared.

    A leader's first run is left out of its mean, since it was chosen for being good and so is likely to be lucky.
    Leaders that diverged on fewer seeds come first, whatever their means.
    """
    if not all(trial.has_ended for trial in repeats):
        return []
    top_budget = max((trial.budget or 0 for trial in repeats), default=0)
    numbers = {trial.repeat_of for trial in repeats if (trial.budget or 0) == top_budget}
    leaders = []
    for number in sorted(number for number in numbers if number is not None):
        own = [trial for trial in repeats if trial.repeat_of == number]
        values = {
            trial.seed or 0: trial.value for trial in own if trial.state == "complete" and trial.value is not None
        }
        diverged_seeds = {trial.seed for trial in own if trial.cause == "diverged"} - values.keys()
        if not values and not diverged_seeds:
            return []
        mean = fmean(values.values()) if values else None
        std = stdev(values.values()) if len(values) > 1 else None
        leaders.append(Leader(trial=number, mean=mean, std=std, values=values, diverged=len(diverged_seeds)))
    return sorted(
        leaders, key=lambda leader: (leader.diverged, math.inf if leader.mean is None else sign * leader.mean)
    )
