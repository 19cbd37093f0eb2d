"""Estimates the values that pruned trials would have ended with, so that they can be fitted beside complete ones."""

from collections.abc import Sequence
from statistics import median

from isosweep.protocol.records import TrialWithCurve
from isosweep.search.large_values import compress


def final_values(trials: Sequence[TrialWithCurve]) -> dict[int, float]:
    """Return the value of each complete trial and an estimate for each pruned one, by number.

    The trials must have the same budget. A pruned trial is taken to improve from its last report by as much as the
    complete ones did from theirs. With no complete trial that reported as far, it gets no estimate. Huge values
    come out as `compress` gives them.
    """
    complete = [trial for trial in trials if trial.state == "complete" and trial.value is not None]
    values = {trial.number: compress(trial.value or 0.0) for trial in complete}
    pruned = [trial for trial in trials if trial.state == "pruned" and trial.curve]
    change_after = {}
    for length in {len(trial.curve) for trial in pruned}:
        got_as_far = [trial for trial in complete if len(trial.curve) >= length]
        if got_as_far:
            changes = [values[trial.number] - compress(trial.curve[length - 1]) for trial in got_as_far]
            change_after[length] = median(changes)
    for trial in pruned:
        if len(trial.curve) in change_after:
            values[trial.number] = compress(trial.curve[-1]) + change_after[len(trial.curve)]
    return values
