"""Estimates the values that pruned trials would have ended with, so that they can be fitted beside complete ones."""

from collections.abc import Sequence
from statistics import median

from isosweep.protocol.records import TrialWithCurve


def final_values(trials: Sequence[TrialWithCurve]) -> dict[int, float]:
    """Return the value of each complete trial and an estimate for each pruned one, by number.

    The trials must have the same budget. A pruned trial is taken to improve from its last report by as much as the
    complete ones did from theirs. With no complete trial that reported as far, it gets no estimate.
    """
    values = {trial.number: trial.value for trial in trials if trial.state == "complete" and trial.value is not None}
    complete = [trial for trial in trials if trial.number in values]
    pruned = [trial for trial in trials if trial.state == "pruned" and trial.curve]
    change_after = {}
    for length in {len(trial.curve) for trial in pruned}:
        changes = [values[trial.number] - trial.curve[length - 1] for trial in complete if len(trial.curve) >= length]
        if changes:
            change_after[length] = median(changes)
    for trial in pruned:
        if len(trial.curve) in change_after:
            values[trial.number] = trial.curve[-1] + change_after[len(trial.curve)]
    return values
