"""Makes the copies of trials and sweeps that the agents' token may read, which hold none of a trial's output.

An error quotes exceptions and the end of the log, so it is replaced by fixed words for the kind of ending. Only the
fields that are listed here are copied, and any other keeps its default. List no field that can quote a trial.
"""

from typing import Any

from isosweep.protocol.records import Cause, Message, SweepStatus, TrialRecord

DETAILS_WITHHELD = "The details need the operator's token."

_TRIAL_FIELDS = (
    "number",
    "state",
    "params",
    "value",
    "micro_batch",
    "accumulation_steps",
    "updates",
    "attempts",
    "agent",
    "sampler",
    "retry_of",
    "split_invariant",
    "applied_lr",
    "noise_scale",
    "metrics",
    "mode",
    "budget",
    "repeat_of",
    "seed",
    "code_version",
    "exact_resume",
    "packages",
)
_STATUS_FIELDS = (
    "name",
    "state",
    "counts",
    "wandb_url",
    "metric",
    "run_cap",
    "device_hours",
    "device_hours_left",
    "limit",
    "leaders",
)
_ENDINGS: dict[Cause, str] = {
    "error": "It ended with an error.",
    "diverged": "It diverged.",
    "too_big": "It did not fit in memory.",
    "crashed": "It crashed or hung.",
    "killed": "It was killed, or its agent was lost.",
    "unproven": "It ended with an error, which may be its agent's fault.",
    "agent": "Its agent could not run it.",
    "storage": "Its weights could not be stored.",
}


def of_trial(trial: TrialRecord, cause: Cause | None = None) -> TrialRecord:
    """Return the trial's record with only the kind of its error. `cause` is why its latest attempt failed."""
    error = None
    if trial.error:
        error = f"{_ENDINGS[cause]} {DETAILS_WITHHELD}" if cause else DETAILS_WITHHELD
    return TrialRecord.model_construct(**_select(trial, _TRIAL_FIELDS), error=error)


def of_own_trial(trial: TrialRecord, own_error: str | None) -> TrialRecord:
    """Return the record for the agent that has just ended an attempt. If it has an error, that is the agent's own."""
    record = of_trial(trial)
    if trial.error and own_error:
        record.error = own_error
    return record


def of_status(status: SweepStatus) -> SweepStatus:
    """Return the sweep's status without the reason why it has failed or paused, which quotes a trial's error."""
    error = None
    if status.error:
        what_happened = "The sweep has failed." if status.state == "failed" else "The sweep had to pause."
        error = f"{what_happened} {DETAILS_WITHHELD}"
    best = of_trial(status.best) if status.best else None
    return SweepStatus.model_construct(**_select(status, _STATUS_FIELDS), best=best, error=error)


def _select(message: Message, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(message, name) for name in names}
