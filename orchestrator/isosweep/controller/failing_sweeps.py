"""Tells when a sweep's trials give no result, so that it stops early and says why."""

from isosweep.controller.scheduled_sweep import ScheduledSweep

MAX_FIRST_FAILURES = 3
"""If this many trials fail or give no value before any gives a result, the rest would do the same."""


def only_fails(sweep: ScheduledSweep) -> bool:
    """Return whether several trials have failed or given no value, other than by diverging, and none has a result."""
    if _has_result(sweep) or sweep.index.own_counts["paused"]:
        return False
    recent = [trial for trial in sweep.trials[sweep.stored.forgiven :] if not trial.has_only_run_elsewhere]
    failures = [trial for trial in recent if trial.state in ("failed", "complete") and trial.cause != "diverged"]
    return len(failures) >= MAX_FIRST_FAILURES


def why_no_result(sweep: ScheduledSweep) -> str | None:
    """Return the error of a sweep that is over, if trials have failed or given no value, and none has a result."""
    if _has_result(sweep):
        return None
    own_trials = [trial for trial in sweep.trials if not trial.has_only_run_elsewhere]
    if first := next((trial for trial in own_trials if trial.state == "complete"), None):
        metric = sweep.spec.objective.name
        return f"No trial gave a value of {metric!r}. Trial {first.number} ended without one. {first.reason}".strip()
    if first := next((trial for trial in own_trials if trial.state == "failed"), None):
        return f"No trial completed. Trial {first.number} failed first: {first.error}"
    return None


def _has_result(sweep: ScheduledSweep) -> bool:
    """Return whether a trial has been pruned or has completed with a value. With no metric, none needs a value."""
    index = sweep.index
    without_value = 0 if sweep.spec.metric is None else len(index.without_value)
    return index.own_counts["pruned"] > 0 or index.own_counts["complete"] > without_value
