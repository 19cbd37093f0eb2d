"""What the end of an attempt makes of its trial."""

from typing import Any

from isosweep.protocol.agents import AgentInfo, Outcome
from isosweep.protocol.records import LOG_TAIL, Checkpoint
from isosweep.store.rows import StoredTrial

STRIKES_THAT_FAIL = 5
_STRIKES = {"killed": 1, "crashed": 3}
"""A trial that gets no further is given up after five kills or lost agents, or after two crashes or hangs."""
_RESUME_POINTS = 2

EXPIRED = Outcome(state="failed", cause="killed", error="Its agent stopped answering.")


def changes(trial: StoredTrial, outcome: Outcome, outgrew: int | None) -> dict[str, Any]:
    """Return the trial's new fields. `outgrew` is a size of device that this attempt has shown to be too small."""
    if outcome.state in ("complete", "pruned"):
        # A pruned trial's value is that of its last report, which may be an earlier attempt's.
        value = trial.value if outcome.state == "pruned" and trial.curve else outcome.value
        kept = [point for point in trial.checkpoints if point.is_result][-1:] if outcome.state == "complete" else []
        return {"state": outcome.state, "value": value, "updates": outcome.updates, "checkpoints": kept}
    saved = max((point.reached for point in trial.checkpoints if point.resumable), default=0)
    again = {"state": "queued", "updates": saved}
    if outcome.state == "released":
        return again
    why = {"error": outcome.error, "cause": outcome.cause}
    strikes = trial.strikes + _STRIKES.get(outcome.cause, 0)
    if outcome.cause == "too_big":
        return again | why | ({} if outgrew is None else {"outgrew": max(trial.outgrew or 0, outgrew)})
    if outcome.cause in ("unproven", "agent") or (outcome.cause in _STRIKES and strikes < STRIKES_THAT_FAIL):
        return again | why | {"strikes": strikes}
    if outcome.cause in _STRIKES:
        reason, marker, tail = (outcome.error or "").partition(LOG_TAIL)
        why["error"] = f"{reason} It was given up after {trial.attempts} attempts.{marker}{tail}"
    return why | unfinished("failed") | {"updates": outcome.updates or trial.updates}


def unfinished(state: str) -> dict[str, Any]:
    return {"state": state, "value": None, "checkpoints": []}


def with_checkpoint(trial: StoredTrial, new: Checkpoint, agent: AgentInfo | None, is_program: bool) -> dict[str, Any]:
    """Keep two points to resume from, and the weights behind the trial's value.

    One that is no earlier than the new one comes from an attempt that could not be resumed, and is dropped.
    """
    if new in trial.checkpoints:  # it was sent again after a lost reply
        return {"checkpoints": trial.checkpoints}
    points = [*(point for point in trial.checkpoints if point.updates < new.updates), new]
    kept = [p for p in points if p.resumable][-_RESUME_POINTS:] + [p for p in points if p.is_result][-1:]
    # An older agent gives a program's saves one number until the program logs again.
    got_further = new.resumable and (is_program or all(point.updates < new.updates for point in trial.checkpoints))
    return {
        "checkpoints": [point for point in points if point in kept],
        "strikes": 0 if got_further else trial.strikes,
        "trained_in": max(trial.trained_in or 0, agent.memory if agent else 0),
    }
