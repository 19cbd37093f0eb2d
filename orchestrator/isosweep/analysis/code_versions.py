"""Says whether a sweep's leaders ran different versions of the code, in which case their values may not compare."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from isosweep.protocol.records import SweepStatus, TrialRecord
from isosweep.storage.leaders import rank_complete

_TRIALS_COMPARED = 3
"""How many of the best trials count as the leaders, if none was repeated."""


def differing_versions(status: SweepStatus, trials: Sequence[TrialRecord]) -> dict[str, list[int]]:
    """Return the numbers of the leaders and of their repeats by the version that they ran, or nothing if there is one.

    A trial whose attempts ran several versions is under each. One whose version was not recorded is left out.
    """
    by_version = defaultdict(list)
    for trial in sorted(_leading_trials(status, trials), key=lambda trial: trial.number):
        if trial.code_version:
            for version in dict.fromkeys(trial.code_version.split("+")):
                by_version[version].append(trial.number)
    return dict(by_version) if len(by_version) > 1 else {}


def describe_versions(by_version: Mapping[str, Sequence[int]]) -> str:
    """Return a warning that names the versions of the code, each with the trials that ran it."""
    *others, last = [
        f"{version} ({'trial' if len(numbers) == 1 else 'trials'} {', '.join(map(str, numbers))})"
        for version, numbers in by_version.items()
    ]
    return (
        f"The leaders ran different versions of the code: {', '.join(others)} and {last}. "
        "If the change affects results, their values do not compare."
    )


def _leading_trials(status: SweepStatus, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
    """Return the repeated leaders with their repeats, or else the best few complete trials of the best one's rung."""
    if status.leaders:
        numbers = {leader.trial for leader in status.leaders}
        related = [trial for trial in trials if trial.number in numbers or trial.repeat_of in numbers]
        return [trial for trial in related if trial.state != "cancelled"]
    if status.best is None:
        return []
    on_rung = [trial for trial in trials if trial.budget == status.best.budget]
    # A status does not give the sweep's goal, but the best value is at one end or the other.
    ranked = rank_complete(on_rung, sign=1)
    if ranked and ranked[0].value != status.best.value:
        ranked = rank_complete(on_rung, sign=-1)
    return ranked[:_TRIALS_COMPARED]
