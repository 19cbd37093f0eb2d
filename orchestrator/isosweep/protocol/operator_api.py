"""Defines the messages between a command and the controller."""

from typing import Annotated, Literal

from pydantic import Field

from isosweep.protocol.agent_api import Cause, Usage
from isosweep.protocol.records import (
    Code,
    DataDigests,
    Imports,
    Message,
    NonNegativeInt64,
    Sha256,
    SweepState,
    SweepStatus,
    TrialCheckpoints,
    TrialRecord,
    TrialWithCurve,
    WandbSweep,
)
from isosweep.sweepfile.fields import Count, Positive
from isosweep.sweepfile.schema import Params, Sweep
from isosweep.sweepfile.sections import Repeat

Action = Literal["pause", "resume", "stop", "cancel", "retry", "extend", "enqueue", "repeat", "set-wandb-sweep"]
"""What a user can do to a sweep. Each is a command's name, except `set-wandb-sweep`, which `sweep sync` sends."""
EventCode = Literal["trial_started", "batch_plan", "trial_ended", "trial_failed", "agent_refused", "action", "note"]
"""What an event is about. A `note` is a warning or advice, from a trial or about W&B."""


class Submission(Message):
    """Asks the controller to start a sweep, or to continue it."""

    sweep: Sweep
    new: bool = False
    """Whether to start a new sweep even if the same one has not ended."""
    code: Code | None = None
    """The digests of the sweep's source files, or None if the launcher has no copy of them."""
    from_sweep: str | None = None
    """The name of an earlier sweep, whose trials a new sweep starts with."""
    archive: Sha256 | None = None
    """The digest of the shipped code, which has been uploaded."""
    data: DataDigests | None = None
    """The digests of the sweep's `same_data`, or None if the launcher does not have that data."""
    imports: Imports | None = None
    """What the code imports. It lists nothing if the launcher has no copy of the code."""


class CheckpointCopy(Message):
    """Asks the launcher to copy an earlier trial's checkpoints from one `checkpoint_url` folder to another."""

    source: TrialCheckpoints
    target: TrialCheckpoints


class Accepted(Message):
    """Answers a `Submission` with the name under which the sweep runs."""

    name: str
    notes: list[str]
    """Lines that say why the sweep has this name, and where W&B will show it."""
    cursor: int
    """The place in the sweep's feed from which to follow it."""
    copies_to_make: list[CheckpointCopy] = Field(default_factory=list)
    """The checkpoints that the launcher must copy. If there are any, the sweep is paused until it has done so."""


class Event(Message):
    """Says that something has happened in a sweep."""

    code: EventCode
    text: str
    """The line that is shown to the user."""


class Feed(Message):
    """Holds a sweep's latest events and its present state, for whoever follows it."""

    events: list[Event]
    cursor: int
    """The value to send as `after` in the next request."""
    status: SweepStatus
    active: list[TrialRecord]
    """The trials that are queued, running or paused."""


class ActionRequest(Message):
    """Holds the arguments of an `Action`. Each action reads only its own."""

    sweep: str | None = None
    trials: list[NonNegativeInt64] = Field(default_factory=list)
    params: Params = Field(default_factory=dict)
    run_cap: Count | None = None
    wall_time: Positive | None = None
    """The sweep's new `limits.wall_time`, in seconds."""
    device_hours: Positive | None = None
    full_trials: Annotated[float, Field(ge=1)] | None = None
    repeat: Repeat | None = None
    wandb: WandbSweep | None = None


class ActionResult(Message):
    """Says what an action has done to a sweep."""

    lines: list[str]
    """What to tell the user."""
    status: SweepStatus
    folders_to_clean: list[TrialCheckpoints] = Field(default_factory=list)
    """Folders at the sweep's `checkpoint_url` in which the command should delete the files that are not listed."""


class AgentRecord(Message):
    """Describes a live agent, as `sweep agents` shows it."""

    name: str
    state: str
    """What the agent is doing: running, idle, benched or mismatched."""
    devices: str
    memory: int
    usage: list[Usage]
    trials: list[str]
    """The trials that the agent holds, each as SWEEP/NUMBER."""
    problems: list[str]
    """Why the agent takes no trial, for each sweep of which it takes none."""
    refusals: dict[str, str] = Field(default_factory=dict)
    """The reasons in `problems`, by the name of their sweep."""
    silent_seconds: float
    """The time since the agent last called the controller."""


class SyncEntry(Message):
    """Describes one trial in a `SyncManifest`."""

    trial: TrialRecord
    run_id: str
    cause: Cause | None


class SyncManifest(Message):
    """Describes what W&B should have of a sweep, apart from the trials' histories."""

    sweep: Sweep
    key: str
    """The text by which the sweep's native W&B sweep is found again."""
    state: SweepState
    wandb: WandbSweep | None
    entries: list[SyncEntry]
    quiet_seconds: float
    """The time since an attempt last ended."""


class LogPiece(Message):
    """Holds a piece of a trial's output."""

    text: str
    attempt: int
    offset: int
    """The byte of this attempt's output at which the next piece starts."""
    trial_has_ended: bool


class AttemptRecord(Message):
    """Describes one attempt. Times are in seconds since 1970, on the controller's clock."""

    trial: int
    agent: str
    started_at: float
    planned_at: float | None
    """When the attempt had built the model, probed, and made one update."""
    ended_at: float | None
    from_update: int | None
    """How many updates the trial had made when the attempt started."""
    plan: str | None
    ending: str | None
    """How the attempt ended: its outcome's state, "expired" or "cancelled". It is None while the attempt runs."""
    fault: str | None
    """The attempt's error, without the end of the log."""


class SweepHistory(Message):
    """Holds all that a report needs of a sweep."""

    sweep: Sweep
    status: SweepStatus
    trials: list[TrialWithCurve]
    attempts: list[AttemptRecord]
    """The attempts of all trials, in the order in which they started."""
    now: float
    """When the history was read, on the same clock as the attempts' times."""
