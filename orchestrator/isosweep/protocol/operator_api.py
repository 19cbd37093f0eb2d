"""Between the commands and the controller.

All that a report needs of a sweep.
"""

from typing import Literal

from pydantic import Field

from isosweep.protocol.agent_api import Cause, Usage
from isosweep.protocol.records import (
    Code,
    Message,
    SweepState,
    SweepStatus,
    TrialCheckpoints,
    TrialRecord,
    TrialWithCurve,
    WandbSweep,
    Whole,
)
from isosweep.sweepfile.fields import Count, Positive
from isosweep.sweepfile.schema import Params, Sweep

Action = Literal["pause", "resume", "stop", "cancel", "retry", "extend", "enqueue", "mirror"]


class Submission(Message):
    sweep: Sweep
    new: bool = False
    code: Code | None = None
    """None if the launcher has no copy of the recipe."""


class Accepted(Message):
    name: str
    notes: list[str]
    """Why it has this name, and where W&B will show it."""
    cursor: int
    """Where the sweep's feed stood."""


class Feed(Message):
    lines: list[str]
    cursor: int
    status: SweepStatus
    active: list[TrialRecord]


class ActionRequest(Message):
    """What goes with an `Action`. Each reads its own fields."""

    sweep: str | None = None
    trials: list[Whole] = Field(default_factory=list)
    params: Params = Field(default_factory=dict)
    run_cap: Count | None = None
    wall_time: Positive | None = None
    device_hours: Positive | None = None
    wandb: WandbSweep | None = None


class ActionResult(Message):
    lines: list[str]
    status: SweepStatus
    untidy: list[TrialCheckpoints] = Field(default_factory=list)


class AgentRecord(Message):
    name: str
    state: str
    """running, idle, benched or mismatched."""
    devices: str
    memory: int
    usage: list[Usage]
    trials: list[str]
    """Each as SWEEP/NUMBER."""
    problems: list[str]
    silent_seconds: float


class SyncEntry(Message):
    trial: TrialRecord
    run_id: str
    cause: Cause | None


class SyncManifest(Message):
    """What W&B should have of a sweep, but for the trials' histories."""

    sweep: Sweep
    key: str | None = None
    """By which its native W&B sweep is found again. An older controller sends none."""
    state: SweepState
    wandb: WandbSweep | None
    entries: list[SyncEntry]
    quiet_seconds: float
    """Since an attempt last ended."""


class LogPiece(Message):
    text: str
    attempt: int
    offset: int
    """With `attempt`, where the next piece starts."""
    trial_has_ended: bool


class AttemptRecord(Message):
    """Times are seconds since 1970, on the controller's clock."""

    trial: int
    agent: str
    started_at: float
    planned_at: float | None
    """When it had built the model, probed, and made one update."""
    ended_at: float | None
    from_update: int | None
    plan: str | None
    ending: str | None
    fault: str | None


class SweepHistory(Message):
    sweep: Sweep
    status: SweepStatus
    trials: list[TrialWithCurve]
    attempts: list[AttemptRecord]
    """In the order in which they started."""
    now: float
