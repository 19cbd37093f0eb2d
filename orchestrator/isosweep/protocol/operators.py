"""Between the commands and the controller."""

from typing import Literal

from pydantic import Field

from isosweep.protocol.agents import Cause, Usage
from isosweep.protocol.records import Code, Holdings, Message, Mirror, SweepState, SweepStatus, TrialRecord, Whole
from isosweep.sweepfile.base import Count, Positive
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


class Instruction(Message):
    """What goes with an `Action`. Each reads its own fields."""

    sweep: str | None = None
    trials: list[Whole] = Field(default_factory=list)
    params: Params = Field(default_factory=dict)
    run_cap: Count | None = None
    wall_time: Positive | None = None
    device_hours: Positive | None = None
    wandb: Mirror | None = None


class Done(Message):
    lines: list[str]
    status: SweepStatus
    untidy: list[Holdings] = Field(default_factory=list)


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


class LedgerEntry(Message):
    trial: TrialRecord
    run_id: str
    cause: Cause | None


class Ledger(Message):
    """What W&B should have of a sweep, but for the trials' histories."""

    sweep: Sweep
    key: str | None = None
    """By which its native W&B sweep is found again. An older controller sends none."""
    state: SweepState
    wandb: Mirror | None
    entries: list[LedgerEntry]
    quiet_seconds: float
    """Since an attempt last ended."""


class LogPiece(Message):
    text: str
    attempt: int
    offset: int
    """With `attempt`, where the next piece starts."""
    trial_has_ended: bool
