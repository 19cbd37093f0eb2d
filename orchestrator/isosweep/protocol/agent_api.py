"""Between an agent and the controller."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from isosweep.protocol.records import Code, Label, Message, TrialCheckpoints, TrialRecord, Whole
from isosweep.sweepfile.schema import Params, Sweep

Small = Annotated[int, Field(ge=1, lt=2**31)]
Seconds = Annotated[float, Field(ge=0, le=1e12)]
Text = Annotated[str, Field(max_length=20_000)]
MOST_REPORTS = 64

Cause = Literal["error", "diverged", "too_big", "crashed", "killed", "unproven", "agent"]
"""Why an attempt failed. `unproven` may be the trial's fault or the agent's, and `agent` is known to be the agent's."""


class Usage(Message):
    """Of one device, by all processes. What the driver does not tell is None."""

    device: Text
    total: Whole
    used: Whole | None
    utilisation: Whole | None
    """In percent."""


class AgentInfo(Message):
    id: Label
    """New each time that the agent starts."""
    name: Label
    sweep: str | None = None
    """The only sweep that it works on."""
    devices: Text = ""
    slots: Small | None = None
    """The most GPUs that it can give one trial; None on the CPU."""
    devices_per_trial: Small | None = None
    memory: Whole = 0
    """What a trial may use on its smallest device."""
    precisions: list[str] = Field(default_factory=lambda: ["32-true"])
    usage: list[Usage] = Field(default_factory=list)
    code: dict[str, Text | None] = Field(default_factory=dict)
    """By `CodeVersion.key`: how its copy of that code differs, or None if it will run it."""
    features: list[Label] = Field(default_factory=list)
    """The sweep-file keys and values that it understands, of those that the first release did not have."""

    def devices_for(self, sweep: Sweep) -> int:
        wanted = self.devices_per_trial or sweep.training.devices
        return min(wanted, self.slots or wanted)


class CodeVersion(Message):
    key: str
    sweep: str
    code: Code


class WandbRunInfo(Message):
    """Where a trial's W&B run belongs."""

    run_id: str
    sweep_id: str | None = None
    entity: str | None = None
    project: str | None = None
    attempt: int = 1
    commit: str | None = None
    """Of the agent's working folder, which the agent fills in."""


class LeaseRequest(Message):
    agent: AgentInfo
    token: Annotated[str, Field(pattern="^[0-9a-f]{32,64}$")]
    """Random, and names the attempt. The agent picks it, so asking again after a lost reply takes no second trial."""
    exit_when_done: bool = False
    wait: float = Field(default=0, ge=0, le=60)


class Assignment(Message):
    token: str
    """Once the lease has ended, a message that carries it changes nothing."""
    sweep: Sweep
    number: int
    attempt: int
    params: Params
    tracking: WandbRunInfo
    source: CodeVersion | None
    holdings: TrialCheckpoints
    seconds: float
    """What earlier attempts have taken."""
    lease_seconds: float
    most_reports: Small = 1
    """How many reports one request may hold. An older controller takes them one at a time."""


class LeaseReply(Message):
    assignment: Assignment | None = None
    sources: list[CodeVersion] | None = None
    """Code that the agent must compare with its own before it asks again."""
    done: bool = False
    """The agent asked to hear when its sweeps have all ended, and they have."""


class Heartbeat(Message):
    agent: AgentInfo
    updates: Whole | None = None
    seconds: Seconds = 0
    """Over all of the trial's attempts."""


class Renewal(Message):
    next_seconds: float
    """When to send the next heartbeat."""


class Progress(Message):
    """News from a running trial. Absent fields keep their values."""

    note: Text | None = None
    """For the user. Trials tend to repeat each other, so each text is shown once."""
    plan: Text | None = None
    micro_batch: Whole | float | None = None
    accumulation_steps: Small | None = None
    split_invariant: bool | None = None
    applied_lr: float | None = None

    @classmethod
    def of_plan(cls, plan: str, described: dict[str, Any]) -> Self:
        return cls(
            plan=plan, **{key: described[key] for key in ("micro_batch", "accumulation_steps", "split_invariant")}
        )

    @property
    def fields(self) -> dict[str, Any]:
        """What it changes in the trial's record."""
        return self.model_dump(exclude={"note", "plan"}, exclude_none=True)


class Report(Message):
    step: Annotated[int, Field(ge=0, lt=2**31)]
    """Its place in the trial's curve, from 0."""
    value: float
    result: float | None = None
    """What the trial's value would be if it ended now, where that is not `value`."""
    updates: Whole
    metrics: dict[str, float] = Field(default_factory=dict)
    noise_scale: float | None = None

    @property
    def so_far(self) -> float:
        return self.value if self.result is None else self.result


class Reports(Message):
    """Several that have queued up, in order."""

    reports: Annotated[list[Report], Field(min_length=1, max_length=MOST_REPORTS)]


class PruneDecision(Message):
    prune: bool = False


class PruneDecisions(Message):
    pruned_at: int | None = None
    """The step of the report at which the trial is pruned. Later ones were not stored."""


class DataFingerprint(Message):
    """Identifies the data that a trial is about to train on."""

    fingerprint: Label
    data_params: list[str] | None = None
    """The names of the parameters that decide the data. Trials that agree on these must have the same fingerprint.

    Version 0.1.0 sends none, which stands for every parameter under `data.` except `data.workers`.
    """

    def select_params(self, params: Params) -> Params:
        """Return those of a trial's parameters that decide its data."""
        names = self.data_params
        if names is None:
            names = [name for name in params if name.startswith("data.") and name != "data.workers"]
        return {name: value for name, value in params.items() if name in names}


class FingerprintCheck(Message):
    reason: Text | None = None


class SelfTestParams(Message):
    params: Params | None
    """Of a trial that is known to train, for an agent to test itself with; None if there is none yet."""
    has_validated: bool = False


class Outcome(Message):
    state: Literal["complete", "pruned", "failed", "released"]
    """`released` hands the trial back unharmed."""
    value: float | None = None
    """None also for a program that completed and never logged the metric."""
    updates: Whole = 0
    seconds: Seconds = 0
    error: Text | None = None
    cause: Cause = "error"
    had_free_memory: bool = False
    """The agent saw that no other process held the trial's share of memory as the attempt began."""

    @model_validator(mode="after")
    def _result_has_value(self) -> Self:
        if self.state == "pruned" and self.value is None:
            raise ValueError("a pruned trial needs a value")
        return self


class Receipt(Message):
    trial: TrialRecord
    """As the controller now has it."""
    untidy: list[TrialCheckpoints] = Field(default_factory=list)
    done: bool = False
    """Every sweep that the agent asked about has now ended."""
