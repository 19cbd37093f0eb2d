"""Defines the messages between an agent and the controller."""

from bisect import bisect_left
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from isosweep.protocol.curves import AttemptCurve
from isosweep.protocol.packages import Packages
from isosweep.protocol.records import (
    MAX_METRIC_NAME,
    AuditMark,
    Code,
    DataDigests,
    Imports,
    Message,
    NonNegativeInt64,
    NoPause,
    Sha256,
    ShortText,
    TrialCheckpoints,
    TrialRecord,
)
from isosweep.protocol.records import Cause as Cause
from isosweep.sweepfile.schema import Params, Sweep

PositiveInt32 = Annotated[int, Field(ge=1, lt=2**31)]
Seconds = Annotated[float, Field(ge=0, le=1e12)]
Text = Annotated[str, Field(max_length=20_000)]
Mode = Annotated[str, Field(max_length=32)]
MAX_REPORTS = 64
"""How many reports one request may hold."""


class Usage(Message):
    """Describes how much of one device all processes use. What the driver does not tell is None."""

    device: Text
    total: NonNegativeInt64
    """The device's memory in bytes."""
    used: NonNegativeInt64 | None
    utilisation: NonNegativeInt64 | None
    """How busy the device is, in percent."""


class Card(Message):
    """Describes one GPU of an agent whose GPUs differ."""

    memory: NonNegativeInt64
    """The bytes that a trial may use on this GPU."""
    precisions: list[ShortText]
    is_free: bool = True
    """Whether the GPU had a free slot when the agent last asked for a trial."""


class AgentInfo(Message):
    """Describes an agent, which sends this with every request for a trial and every heartbeat."""

    id: ShortText
    """A random name for the agent's process, which is new each time that the agent starts."""
    name: ShortText
    sweep: str | None = None
    """The only sweep that the agent works on, or None for all."""
    devices: Text = ""
    """The agent's devices, in words."""
    slots: PositiveInt32 | None = None
    """The most GPUs that the agent can give one trial, or None on the CPU."""
    devices_per_trial: PositiveInt32 | None = None
    """How many devices the agent gives each trial. If set, this overrides the sweep's `training.devices`."""
    memory: NonNegativeInt64 = 0
    """The bytes that a trial may use on the agent's smallest device."""
    precisions: list[str] = Field(default_factory=lambda: ["32-true"])
    cards: list[Card] = Field(default_factory=list)
    """Each of the agent's GPUs, if they differ. `memory` and `precisions` are then what all of them have."""
    usage: list[Usage] = Field(default_factory=list)
    code: dict[str, Text | None] = Field(default_factory=dict)
    """How the agent's copy of some code differs, or None if it will run that code, by `CodeVersion.key`."""

    def devices_for(self, sweep: Sweep) -> int:
        """Return how many devices the agent gives to a trial of this sweep."""
        wanted = self.devices_per_trial or sweep.training.devices
        return wanted if self.slots is None else min(wanted, self.slots)

    def for_sweep(self, sweep: Sweep, only_free: bool = False) -> Self:
        """Return the agent as if it had only the GPUs that it would choose for a trial of this sweep.

        With `only_free`, those are the ones that it would choose now. If too few are free, a trial of several GPUs
        takes whichever come free first, so it can count only on the smallest.
        """
        capable = [card for card in self.cards if sweep.training.precision in card.precisions]
        count = min(self.devices_for(sweep), len(capable))
        free = [card for card in capable if card.is_free]
        if only_free and (count == 1 or len(free) >= count):
            capable = free
        elif only_free:
            count = len(capable)
        if not capable:
            return self
        smallest_chosen = sorted(capable, key=lambda card: card.memory, reverse=True)[count - 1]
        return self.model_copy(update={"memory": smallest_chosen.memory, "precisions": smallest_chosen.precisions})


class CodeVersion(Message):
    """Says which code and data a sweep was launched with, for an agent to fetch or to compare with its own."""

    key: str
    """A name for this version of the code and the data, which changes whenever they do."""
    sweep: str
    sweep_key: Annotated[str, Field(pattern="^[0-9a-f]+$")]
    """A name for the sweep that no other sweep has, and that stays when the code changes."""
    code: Code
    """The digests of the source files that are not shipped."""
    archive: Sha256 | None = None
    """The digest of the shipped code."""
    imports: Imports
    spec: Sweep
    """The sweep's settings, which name its data and say which Python runs it."""

    @property
    def data_paths(self) -> list[str]:
        """Return the sweep's `same_data`."""
        return self.spec.same_data


class DataOffer(Message):
    """Gives the digests of an agent's data, which become the sweep's if that has none yet."""

    sweep: str
    digests: DataDigests


class WandbRunInfo(Message):
    """Says where a trial's W&B run belongs."""

    run_id: str
    sweep_id: str | None = None
    entity: str | None = None
    project: str | None = None
    attempt: int = 1
    commit: str | None = None
    """The Git commit of the agent's working folder, which the agent fills in."""


class LeaseRequest(Message):
    """Asks the controller for a trial."""

    agent: AgentInfo
    token: Annotated[str, Field(pattern="^[0-9a-f]{32,64}$")]
    """A random name for the attempt. The agent picks it, so asking again after a lost reply takes no second trial."""
    exit_when_done: bool = False
    """Whether the agent wants to be told when all of its sweeps have ended."""
    wait: float = Field(default=0, ge=0, le=60)
    """How many seconds the controller may wait for a trial before it answers."""


class Assignment(Message):
    """Holds all that an agent needs to run one attempt of a trial."""

    token: str
    """The attempt's token. Once the lease has ended, a message that carries it changes nothing."""
    sweep: Sweep
    number: int
    attempt: int
    params: Params
    tracking: WandbRunInfo
    source: CodeVersion | None
    """The code that the trial must run, if the launcher had a copy of it."""
    checkpoints: TrialCheckpoints
    """The trial's checkpoints, from which the attempt resumes."""
    seconds: float
    """The time that earlier attempts have taken."""
    lease_seconds: float
    require_exact: bool = False
    """Whether to refuse an inexact split although the sweep allows one, since a larger agent can try."""
    failed_modes: list[Mode] = Field(default_factory=list)
    """The ways of running a batch that have failed an audit in earlier attempts."""
    has_restarted: bool = False
    """Whether the trial has had to start again, because a checkpoint turned out to be of another run."""
    logs_own_metric: bool = False
    """Whether the program is known to log the metric in a way that replaces what it gives to TensorBoard."""


class LeaseReply(Message):
    """Answers a `LeaseRequest`. With every field at its default, it means that there is no trial now."""

    assignment: Assignment | None = None
    code_versions: list[CodeVersion] | None = None
    """Code that the agent must compare with its own before it asks again."""
    done: bool = False
    """Whether the agent asked to be told when all of its sweeps have ended, and they have."""


class Heartbeat(Message):
    """Renews an attempt's lease, and says how far the trial has got."""

    agent: AgentInfo
    updates: NonNegativeInt64 | None = None
    seconds: Seconds = 0
    """The time that all of the trial's attempts have taken."""


class Renewal(Message):
    """Answers a `Heartbeat`, and confirms that the lease is still held."""

    next_seconds: float
    """How long to wait before the next heartbeat."""


class Progress(Message):
    """Carries news of a running trial, such as its batch plan. Fields that are absent keep their stored values."""

    note: Text | None = None
    """A line for the user. Trials tend to repeat each other, so each text is shown once."""
    plan: Text | None = None
    """How the batch is split, in words."""
    micro_batch: NonNegativeInt64 | float | None = None
    accumulation_steps: PositiveInt32 | None = None
    mode: Mode | None = None
    split_invariant: bool | None = None
    applied_lr: float | None = None
    code_version: ShortText | None = None
    """A short digest of the code that this attempt runs."""
    packages: Packages | None = None
    trainer_limits: dict[Literal["max_epochs", "max_steps"], float] | None = None
    exact_resume: bool | None = None
    no_pause: NoPause | None = None
    """Why the trial cannot be paused. With `restarted`, its program has begun again, and its reports are dropped."""
    curves: dict[Annotated[str, Field(max_length=MAX_METRIC_NAME)], AttemptCurve] = Field(default_factory=dict)
    """The attempt's curves that have changed, by the metric's name."""
    logs_own_metric: bool = False
    """Whether the program has logged the metric itself after giving it to TensorBoard, whose reports are dropped."""

    @classmethod
    def of_plan(cls, plan: str, described: dict[str, Any]) -> Self:
        """Return the message for a batch plan, given in words and as the trainer's dict of fields."""
        return cls(
            plan=plan,
            micro_batch=described["micro_batch"],
            accumulation_steps=described["accumulation_steps"],
            mode=described["mode"],
            split_invariant=described["split_invariant"],
        )

    @property
    def fields(self) -> dict[str, Any]:
        """Return what the message changes in the trial's record."""
        return self.model_dump(exclude={"note", "plan", "curves", "logs_own_metric"}, exclude_none=True)


class Report(Message):
    """Carries one value of the sweep's metric."""

    step: Annotated[int, Field(ge=0, lt=2**31)]
    """The value's place in the trial's curve, from 0."""
    value: float
    result: float | None = None
    """What the trial's value would be if it ended now, where that is not `value`."""
    updates: NonNegativeInt64
    metrics: dict[str, float] = Field(default_factory=dict)
    noise_scale: float | None = None
    is_from_tensorboard: bool = False
    """Whether the value is one of TensorBoard's, which is dropped if the program turns out to log the metric too."""

    @property
    def so_far(self) -> float:
        """Return what the trial's value would be if it ended now."""
        return self.value if self.result is None else self.result


class Reports(Message):
    """Carries several reports that have queued up, in order."""

    reports: Annotated[list[Report], Field(min_length=1, max_length=MAX_REPORTS)]


class PruneDecision(Message):
    """Tells a trial what to do after a `Report`."""

    prune: bool = False
    pause: bool = False
    """Whether the trial is to save a checkpoint and give up its slot."""


class PruneDecisions(Message):
    """Tells a trial what to do after several `Reports`."""

    pruned_at: int | None = None
    """The step of the report at which the trial is pruned. Later ones were not stored."""
    pause: bool = False
    """Whether the trial is to save a checkpoint and give up its slot."""


class DataFingerprint(Message):
    """Identifies the data that a trial is about to train on."""

    fingerprint: ShortText
    data_params: list[str]
    """The names of the parameters that decide the data. Trials that agree on these must have the same fingerprint."""

    def select_params(self, params: Params) -> Params:
        """Return those of a trial's parameters that decide its data."""
        return {name: value for name, value in params.items() if name in self.data_params}


class FingerprintCheck(Message):
    """Says whether the data in a `DataFingerprint` is the sweep's."""

    reason: Text | None = None
    """How the data differs from the sweep's, or None if it does not."""


class SelfTestParams(Message):
    """Holds the parameters of a trial that is known to train, with which an agent can test itself."""

    params: Params | None
    """The parameters of a trial that is known to train, or None if there is none yet."""
    has_validated: bool = False
    """Whether the trial with these parameters has also reported a value."""


class Rollback(Message):
    """Says that an audit has failed after unaudited updates, so that the trial must do those again in another mode."""

    audit_mark: AuditMark
    failed_modes: Annotated[list[Mode], Field(max_length=16)]
    """The ways of running a batch that have failed an audit, in this attempt or an earlier one."""
    is_restart: bool = False
    """Whether no audit has failed, but the trial goes back to its start because its checkpoint is of another run."""

    def reports_kept(self, sweep: Sweep) -> int:
        """Return how many steps of the trial's curve are exact."""
        return bisect_left(sweep.steps, self.audit_mark.iterations)


class Outcome(Message):
    """Says how an attempt ended."""

    state: Literal["complete", "pruned", "failed", "released", "paused"]
    """How the attempt ended. `released` and `paused` give the trial back, and count nothing against it."""
    value: float | None = None
    """The trial's value. It is None if the trial has none, as for a program that never logged the metric."""
    updates: NonNegativeInt64 = 0
    seconds: Seconds = 0
    """The time that all of the trial's attempts have taken."""
    error: Text | None = None
    cause: Cause = "error"
    had_free_memory: bool = False
    """Whether the agent saw that no other process held the trial's share of memory as the attempt began."""
    memory_was_taken: bool = False
    """Whether a trial that was `too_big` saw that another process held much of its GPU."""
    memory: NonNegativeInt64 | None = None
    """The bytes that the attempt had on each device, if the agent's GPUs differ."""
    fits_inexactly: bool = False
    """Whether a trial that was `too_big` would fit if its batch were cut in a way that changes its result."""
    rollback: Rollback | None = None
    """How far a trial that is `released` must go back, if it must. `error` then says so in words."""
    is_agents_disk: bool = False
    """Whether a failure of `storage` was on the agent's own disk, and not where the sweep keeps its checkpoints."""
    metrics: dict[str, float] = Field(default_factory=dict)
    """The last value of all that a complete program has logged in this attempt."""
    instead_of_value: Text | None = None
    """What a program that completed with no value did log, in words."""

    @model_validator(mode="after")
    def _require_value_if_pruned(self) -> Self:
        if self.state == "pruned" and self.value is None:
            raise ValueError("a pruned trial needs a value")
        return self


class Receipt(Message):
    """Confirms that a checkpoint or an outcome is stored."""

    trial: TrialRecord
    """The trial as the controller now has it. Its error is never another attempt's."""
    folders_to_clean: list[TrialCheckpoints] = Field(default_factory=list)
    """Folders at the sweep's `checkpoint_url` in which the agent should delete the files that are not listed."""
    done: bool = False
    """Whether every sweep that the agent asked about has now ended."""
