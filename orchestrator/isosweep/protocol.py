"""What the controller, agents and commands say to each other, as JSON."""

from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

from isosweep.sweepfile.schema import Params, Sweep

TrialState = Literal["queued", "running", "complete", "pruned", "failed", "cancelled"]
SweepState = Literal["running", "finished", "failed"]
TRIAL_STATES: tuple[TrialState, ...] = get_args(TrialState)


class Message(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class TrialRecord(Message):
    number: int
    state: TrialState
    params: Params
    value: float | None = None
    micro_batch: int | float | None = None
    accumulation_steps: int | None = None
    updates: int = 0
    attempts: int = 0
    agent: str | None = None
    error: str | None = None
    sampler: str | None = None
    """What chose the parameters: random, tpe or grid."""
    split_invariant: bool | None = None
    metrics: dict[str, float] = {}
    """Everything that the module had logged at the latest validation."""

    @property
    def settings(self) -> str:
        """The parameters, in a line."""
        return " ".join(
            f"{k}={f'{v:.4g}' if isinstance(v, float) else v}" for k, v in self.params.items() if v is not None
        )

    def summary(self, metric: str) -> str:
        """How it ended, in a line."""
        if self.state == "failed":
            return f"trial {self.number} failed: {self.error}"
        return f"trial {self.number} {self.state} after {self.updates} updates: {metric} {self.value:.6g}"


class SweepStatus(Message):
    name: str
    state: SweepState
    counts: dict[TrialState, int]
    best: TrialRecord | None
    wandb_url: str | None
    metric: str
    run_cap: int | None
    error: str | None = None


class Submission(Message):
    sweep: Sweep
    new: bool = False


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


class Tracking(Message):
    """Where a trial's W&B run belongs."""

    run_id: str
    sweep_id: str | None = None
    entity: str | None = None
    project: str | None = None


class LeaseRequest(Message):
    agent: str = Field(max_length=200)
    sweep: str | None = None
    precisions: list[str]
    exit_when_done: bool = False
    wait: float = Field(default=0, ge=0, le=60)


class Assignment(Message):
    token: str
    """Names this attempt. Once the lease has ended, a report that carries it changes nothing."""
    sweep: Sweep
    number: int
    params: Params
    tracking: Tracking
    lease_seconds: float


class LeaseReply(Message):
    assignment: Assignment | None = None
    done: bool = False
    """The agent asked to hear when its sweeps have all ended, and they have."""


class Progress(Message):
    """News from a running trial. Absent fields keep their values, and an empty one is a heartbeat."""

    note: str | None = None
    """For the user. Trials tend to repeat each other, so each text is shown once."""
    plan: str | None = None
    micro_batch: int | float | None = None
    accumulation_steps: int | None = None
    updates: int | None = None
    split_invariant: bool | None = None

    @property
    def fields(self) -> dict[str, Any]:
        """What it changes in the trial's record."""
        return self.model_dump(exclude={"note", "plan"}, exclude_none=True)


class Report(Message):
    step: int = Field(ge=0)
    """The validation's index, from 0."""
    value: float
    updates: int
    metrics: dict[str, float] = {}


class Verdict(Message):
    prune: bool = False


class Outcome(Message):
    state: Literal["complete", "pruned", "failed", "released"]
    """`released` hands the trial back unharmed."""
    value: float | None = None
    updates: int = 0
    error: str | None = None
    bad_input: bool = False

    @model_validator(mode="after")
    def _result_has_value(self) -> Self:
        if self.state in ("complete", "pruned") and self.value is None:
            raise ValueError(f"a {self.state} trial needs a value")
        return self


class Receipt(Message):
    done: bool
    """Every sweep that the agent asked about has now ended."""
