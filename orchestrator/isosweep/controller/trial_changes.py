"""Gives the changes to a trial's row that follow from its news, queue it again, take it back, or end it."""

from isosweep.checkpoints.retention import checkpoints_to_keep
from isosweep.controller.scheduled_sweep import ScheduledSweep
from isosweep.protocol.agent_api import Progress, Rollback
from isosweep.protocol.packages import merge_attempts
from isosweep.protocol.records import TrialState
from isosweep.search.pruners import without_dropped_rungs
from isosweep.storage.tables import Changes, StoredTrial


def requeue(trial: StoredTrial) -> Changes:
    """Return the changes that queue a trial again, at its latest checkpoint."""
    saved_updates = [checkpoint.reached for checkpoint in trial.checkpoints if checkpoint.resumable]
    return {"state": "queued", "updates": max(saved_updates, default=0)}


def roll_back(sweep: ScheduledSweep, trial: StoredTrial, rollback: Rollback) -> Changes:
    """Return the changes that queue a trial again, without the checkpoints and reports that no audit has covered."""
    mark = rollback.audit_mark
    kept = [saved.with_audit_mark(mark) for saved in trial.checkpoints if saved.updates <= mark.checkpoint]
    changes = requeue(trial.model_copy(update={"checkpoints": kept}))
    changes |= {"checkpoints": kept, "failed_modes": rollback.failed_modes}
    if rollback.is_restart:
        changes |= {"no_pause": "restarted", "exact_resume": None}
    return changes | drop_reports(sweep, trial, rollback.reports_kept(sweep.spec))


def drop_reports(sweep: ScheduledSweep, trial: StoredTrial, kept: int) -> Changes:
    """Return the changes that leave a trial only its first reports, and the value that those give."""
    curve = trial.curve[:kept]
    if curve == trial.curve:
        return {}
    value = sweep.spec.objective.result_of(curve)
    memo = trial.memo and without_dropped_rungs(trial.memo, curve)
    return {"reports_kept": len(curve), "value": value, "memo": memo, "metrics": {}, "noise_scale": None}


def apply_progress(sweep: ScheduledSweep, trial: StoredTrial, progress: Progress) -> Changes:
    """Return what a running trial's news changes."""
    changes = progress.fields
    for name in trial.lasting_fields:
        changes.pop(name, None)
    if progress.code_version and trial.code_version and trial.can_resume:
        versions = dict.fromkeys([*trial.code_version.split("+"), progress.code_version])
        changes["code_version"] = "+".join(versions)
    if progress.packages and trial.packages and trial.can_resume:
        changes["packages"] = merge_attempts(trial.packages, progress.packages)
    if progress.no_pause == "restarted" or progress.logs_own_metric:
        changes |= drop_reports(sweep, trial, kept=0)
    if progress.no_pause != "restarted" and trial.no_pause is not None:
        changes.pop("no_pause", None)
    return changes


def end_trial(trial: StoredTrial, state: TrialState) -> Changes:
    """Return the changes that end a trial in this state, without a value."""
    return {"state": state, "value": None, "checkpoints": checkpoints_to_keep(trial.checkpoints, state)}
