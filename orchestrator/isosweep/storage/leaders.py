"""Ranks complete trials, and ranks the leaders that were repeated over seeds by their means."""

import sys
from collections.abc import Collection, Iterable, Sequence
from statistics import mean, stdev

from isosweep.protocol.records import Leader, TrialT
from isosweep.storage.tables import TrialRow


def rank_complete(trials: Iterable[TrialT], sign: int) -> list[TrialT]:
    """Return the complete trials with a value, other than repeats: by rung from the top, and then the best first."""
    scored = [trial for trial in trials if trial.state == "complete" and trial.value is not None]
    originals = [trial for trial in scored if trial.repeat_of is None]
    return sorted(originals, key=lambda trial: (-(trial.budget or 0), sign * (trial.value or 0), trial.number))


def rank_leaders(trials: Sequence[TrialRow], sign: int, expired: Collection[int]) -> list[Leader]:
    """Return the leaders, the best first. `trials` must hold the repeats, and the trials that those repeat.

    A leader's first run is left out of its mean, since it was chosen for being good and so is likely to be lucky.
    Leaders that failed on fewer seeds come first, whatever their means, and those that only failed come last.

    There are none until all repeats have ended. Nor are there if some leader has no mean to compare, unless a failure
    sets the leaders apart. `expired` are the numbers of the trials whose last agent stopped answering.
    """
    repeats = [trial for trial in trials if trial.repeat_of is not None]
    if not all(trial.has_ended for trial in repeats):
        return []
    top_budget = max((trial.budget or 0 for trial in repeats), default=0)
    leaders = []
    for first_run in rank_complete(trials, sign):
        own = [trial for trial in repeats if trial.repeat_of == first_run.number]
        if own and (first_run.budget or 0) == top_budget:
            leaders.append(_summarise(first_run, own, expired))
    if any(leader.mean is None for leader in leaders) and not any(map(count_failures, leaders)):
        return []

    def sort_key(leader: Leader) -> tuple[bool, bool, int, float]:
        failures = count_failures(leader)
        return failures > 0, leader.mean is None, failures, sign * (leader.mean or 0)

    return sorted(leaders, key=sort_key)


def count_failures(leader: Leader) -> int:
    """Return on how many seeds a leader diverged, or failed for another reason of its own."""
    return leader.diverged + leader.failed


def _summarise(first_run: TrialRow, repeats: Sequence[TrialRow], expired: Collection[int]) -> Leader:
    """Return what a leader's repeats gave. A seed that was retried counts once, and as done if any try gave a value."""
    complete = [trial for trial in repeats if trial.state == "complete"]
    values = {trial.seed or 0: trial.value for trial in complete if trial.value is not None}
    without_value = [trial for trial in repeats if trial.seed not in values and trial.number not in expired]
    failures = [trial for trial in without_value if _is_own_failure(trial, first_run)]
    diverged_seeds = {trial.seed for trial in failures if trial.cause == "diverged"}
    failed_seeds = {trial.seed for trial in failures} - diverged_seeds
    return Leader(
        trial=first_run.number,
        mean=mean(values.values()) if values else None,  # Unlike `fmean`, this cannot overflow.
        std=_standard_deviation(values.values()) if len(values) > 1 else None,
        values=values,
        diverged=len(diverged_seeds),
        failed=len(failed_seeds),
    )


def _standard_deviation(values: Collection[float]) -> float:
    """Return the sample standard deviation, or the largest float if it is beyond that."""
    try:
        return stdev(values)
    except OverflowError:
        return sys.float_info.max


def _is_own_failure(repeat: TrialRow, first_run: TrialRow) -> bool:
    """Return whether a repeat gave no value, and neither a user nor a machine is known to be the reason."""
    if repeat.state == "complete":
        return repeat.value is None
    if repeat.state != "failed":
        return False
    if repeat.cause == "too_big":  # The machine is the reason if it is smaller than the one that the leader had.
        return (repeat.outgrew or 0) >= (first_run.trained_in or 0)
    return repeat.cause not in ("agent", "storage")
