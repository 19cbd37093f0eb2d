"""Estimates how many device-hours a sweep has left, from what its trials have taken."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from isosweep.storage.tables import TrialRow
from isosweep.sweepfile.budget import share_trials
from isosweep.sweepfile.schema import Params, Sweep

_MIN_UPDATES_FOR_PACE = 50
"""Before this many updates, or a quarter of its length, a trial's time is mostly its start-up."""


class ActiveTrial(NamedTuple):
    """Holds how far a queued or running trial has got."""

    params: Params
    updates: int
    device_seconds: float


def estimate_hours_left(
    sweep: Sweep,
    active: Sequence[ActiveTrial],
    mean_seconds: float | None,
    unstarted: int | None,
    hours_spent: float,
    whole_seconds: float | None = None,
) -> float | None:
    """Return the device-hours that the sweep has left, or None if it has no end or nothing shows its pace yet.

    `mean_seconds` is the mean device time of the trials that gave a result, and so allows for pruning. `unstarted` is
    how many more trials will be sampled, or None if there is no cap. `whole_seconds` is the mean of the complete ones.
    """
    projections = [_project_seconds(sweep, trial) for trial in active]
    if mean_seconds is None:
        known = [seconds for seconds in projections if seconds is not None]
        if not known:
            return None
        mean_seconds = fmean(known)

    remainders = []
    for trial, projected in zip(active, projections, strict=True):
        expected = projected or mean_seconds
        remainders.append(max(0, expected - trial.device_seconds))
    active_seconds = sum(remainders)

    bounds = []
    if unstarted is not None:
        bounds.append((active_seconds + unstarted * mean_seconds) / 3600)
    if sweep.limits.device_hours is not None:
        bounds.append(sweep.limits.device_hours - hours_spent)
    if sweep.limits.full_trials is not None:
        bounds.append(sweep.limits.full_trials * (whole_seconds or mean_seconds) / 3600 - hours_spent)
    if not bounds:
        return None
    return max(active_seconds / 3600, min(bounds))  # A limit does not stop the trials that have started.


def estimate_ladder_hours_left(sweep: Sweep, trials: Sequence[TrialRow], is_stopping: bool) -> float | None:
    """Return the device-hours that a ladder has left. A trial's time is taken to be proportional to its budget."""
    scored = [trial for trial in trials if trial.state in ("complete", "pruned") and not trial.has_only_run_elsewhere]
    limit = sweep.trial_limit
    if not scored or limit is None:
        return None
    seconds_per_unit = sum(trial.device_seconds for trial in scored) / sum(trial.budget or 0 for trial in scored)
    active = [trial for trial in trials if not trial.has_ended]
    seconds = sum(max(0, seconds_per_unit * (trial.budget or 0) - trial.device_seconds) for trial in active)
    if not is_stopping:
        for rung, quota in zip(sweep.ladder, share_trials(sweep.ladder, limit), strict=True):
            sampled = sum(trial.budget == rung and not trial.is_extra for trial in trials)
            seconds += max(0, quota - sampled) * rung * seconds_per_unit
    return seconds / 3600


def _project_seconds(sweep: Sweep, trial: ActiveTrial) -> float | None:
    """Return the device time that the whole trial takes at its pace so far. It is None unless its length is known."""
    length = sweep.updates_of(trial.params)
    if length is None or not trial.device_seconds:
        return None
    if trial.updates < min(_MIN_UPDATES_FOR_PACE, length / 4):
        return None
    return trial.device_seconds * length / trial.updates
