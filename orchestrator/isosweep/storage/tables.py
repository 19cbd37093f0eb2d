"""Defines the current tables, and their rows as objects. `migrations/` leads here from each earlier version."""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, field_validator
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    TypeDecorator,
)

from isosweep.errors import valid_unicode
from isosweep.protocol.records import (
    Cause,
    Checkpoint,
    Code,
    DataDigests,
    Imports,
    Message,
    NoPause,
    SweepState,
    TrialCheckpoints,
    TrialRecord,
    TrialWithCurve,
    WandbSweep,
)
from isosweep.sweepfile.schema import Sweep

INHERITED_SHARE = "inherited_share"
"""The key of a trial's `memo` that says how much of its data it had seen when `--from` copied it."""
EXTRA_SAMPLERS = ("enqueue", "retry", "repeat", "inherited")
"""The values of `sampler` that mark a trial which a user asked for."""

Changes = dict[str, Any]
"""New values for some fields of a stored trial or sweep, by field name."""
Verdict = Literal["continue", "prune"]
"""What a trial is told to do after a report."""


class AnyText(TypeDecorator[str]):
    """Stores any string, with "?" in place of what a database would refuse.

    PostgreSQL refuses NUL, and both databases refuse half a surrogate pair. A trial's output may hold either.
    """

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        if value is None:
            return None
        return valid_unicode(value.replace("\0", "?"))


metadata = MetaData()

sweeps = Table(
    "isosweep_sweeps",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", AnyText, nullable=False, unique=True),
    Column("family", AnyText, nullable=False),
    Column("fingerprint", String(64), nullable=False),
    Column("spec", JSON, nullable=False),
    Column("code", JSON(none_as_null=True)),
    Column("state", String(16), nullable=False),
    Column("ended_by", String(16)),
    Column("error", AnyText),
    Column("forgiven", Integer, nullable=False),
    Column("wandb", JSON(none_as_null=True)),
    Column("created_at", Double, nullable=False),
    Column("launched_at", Double, nullable=False),
    Column("labels", JSON(none_as_null=True)),
    Column("archives", JSON(none_as_null=True)),
    Column("data", JSON(none_as_null=True)),
    Column("imports", JSON(none_as_null=True)),
    Column("logs_own_metric", Boolean),
)

trials = Table(
    "isosweep_trials",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("sweep_id", ForeignKey("isosweep_sweeps.id"), nullable=False),
    Column("number", Integer, nullable=False),
    Column("state", String(16), nullable=False),
    Column("params", JSON, nullable=False),
    Column("sampler", String(16), nullable=False),
    Column("retry_of", Integer),
    Column("run_id", String(64), nullable=False),
    Column("value", Double),
    Column("metrics", JSON, nullable=False),
    Column("micro_batch", Double),
    Column("accumulation_steps", Integer),
    Column("split_invariant", Boolean),
    Column("updates", BigInteger, nullable=False),
    Column("seconds", Double, nullable=False),
    Column("device_seconds", Double, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("strikes", Integer, nullable=False),
    Column("outgrew", BigInteger),
    Column("trained_in", BigInteger),
    Column("agent", AnyText),
    Column("cause", String(16)),
    Column("error", AnyText),
    Column("memo", JSON(none_as_null=True)),
    Column("applied_lr", Double),
    Column("noise_scale", Double),
    Column("mode", String(16)),
    Column("budget", Double),
    Column("repeat_of", Integer),
    Column("seed", BigInteger),
    Column("failed_modes", JSON(none_as_null=True)),
    Column("code_version", AnyText),
    Column("exact_resume", Boolean),
    Column("no_pause", String(16)),
    Column("packages", JSON(none_as_null=True)),
    Column("trainer_limits", JSON(none_as_null=True)),
    Index("isosweep_trials_number", "sweep_id", "number", unique=True),
    Index("isosweep_trials_state", "sweep_id", "state"),
)

attempts = Table(
    "isosweep_attempts",
    metadata,
    Column("token", String(64), primary_key=True),
    Column("trial_id", ForeignKey("isosweep_trials.id"), nullable=False, index=True),
    Column("agent", AnyText, nullable=False),
    Column("devices", Integer, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("ended_at", Double),
    Column("ending", String(16)),
    Column("from_update", BigInteger),
    Column("planned_at", Double),
    Column("plan", AnyText),
    Column("fault", AnyText),
)

reports = Table(
    "isosweep_reports",
    metadata,
    Column("trial_id", ForeignKey("isosweep_trials.id"), primary_key=True),
    Column("step", Integer, primary_key=True),
    Column("value", Double, nullable=False),
    # These two are null in a report that a migration or `--from` has copied.
    Column("updates", BigInteger),
    Column("verdict", String(16)),
)

curves = Table(
    "isosweep_curves",
    metadata,
    Column("trial_id", ForeignKey("isosweep_trials.id"), primary_key=True),
    Column("attempt", Integer, primary_key=True),
    Column("name", AnyText, primary_key=True),
    Column("curve", JSON, nullable=False),
)

checkpoints = Table(
    "isosweep_checkpoints",
    metadata,
    Column("trial_id", ForeignKey("isosweep_trials.id"), primary_key=True),
    Column("updates", BigInteger, primary_key=True),
    Column("attempt", Integer, nullable=False),
    Column("progress", BigInteger),
    Column("size", BigInteger, nullable=False),
    Column("sha256", String(64), nullable=False),
    Column("resumable", Boolean, nullable=False),
    Column("is_result", Boolean, nullable=False),
    Column("audited_checkpoint", BigInteger),
    Column("audited_iterations", BigInteger),
)


class StoredSweep(Message):
    """Holds a row of the sweeps table."""

    id: int
    spec: Sweep
    family: str
    """The name that the sweep file asked for: "hubert" for the sweep "hubert-2"."""
    fingerprint: str
    """The digest of the sweep file as it was launched. `sweep extend` changes `spec`, but not this."""
    created_at: float
    """When the sweep was first launched, in seconds since 1970."""
    state: SweepState = "running"
    code: Code | None = None
    ended_by: str | None = None
    """The limit that ended the sweep, such as run_cap."""
    error: str | None = None
    forgiven: int = 0
    """The number of the first trial whose failure counts towards stopping a sweep in which every trial fails."""
    wandb: WandbSweep | None = None
    labels: dict[str, tuple[str, str]] | None = None
    """The data's fingerprint and the agent that first sent it, by a digest of the parameters that decide the data."""
    archives: list[str] | None = None
    """The digest of each version of the sweep's code that has been shipped. Trials run the last."""
    data: DataDigests | None = None
    """The digests of the sweep's `same_data`, as the launcher or else the first agent had it."""
    imports: Imports | None = None
    """What the code of the latest launch imports."""
    logs_own_metric: bool | None = None
    """Whether a trial has logged the metric itself after giving it to TensorBoard."""

    @property
    def key(self) -> str:
        """Return a text that no other sweep has, in any database."""
        identity = f"{self.fingerprint} {self.spec.name} {self.created_at!r}"
        return hashlib.sha256(identity.encode()).hexdigest()[:16]


class TrialRow(TrialRecord):
    """Holds a row of the trials table, which has neither the trial's reports nor its checkpoints."""

    id: int
    run_id: str
    """The name of the trial's W&B run, and of its checkpoint folder and log files."""
    seconds: float = 0
    """The time that all of the trial's attempts have taken."""
    device_seconds: float = 0
    strikes: int = 0
    """A weighted count of the attempts that were killed or crashed since the trial last made progress."""
    outgrew: int | None = None
    """The largest device memory, in bytes, in which the trial did not fit."""
    trained_in: int | None = None
    """The largest device memory, in bytes, in which the trial has saved a checkpoint."""
    cause: Cause | None = None
    """Why the trial's latest attempt failed."""
    memo: dict[str, Any] | None = None
    """Optuna's system attributes: CMA-ES's state, the rungs reached in successive halving, and a copy's origin."""
    failed_modes: list[str] | None = None
    """The ways of running a batch that have failed an audit, and that the trial's later attempts do not use."""
    no_pause: NoPause | None = None
    trainer_limits: dict[str, float] | None = None

    @field_validator("micro_batch", "budget")
    @classmethod
    def _restore_integer(cls, size: float | None) -> float | None:
        """Return a whole number as an int, since the column holds floats."""
        if size is not None and size == int(size):
            return int(size)
        return size

    @property
    def is_extra(self) -> bool:
        """Return whether a user asked for the trial, in which case it does not count against the run cap."""
        return self.sampler in EXTRA_SAMPLERS

    @property
    def failed_by_params(self) -> bool:
        """Return whether the trial diverged or fitted on no agent, so that a search should avoid its parameters."""
        return self.state == "failed" and self.cause in ("diverged", "too_big")

    @property
    def was_queued_by_user(self) -> bool:
        """Return whether the trial came from `enqueue`, `retry` or `repeat`, and so is outside the limit on data."""
        return self.sampler in ("enqueue", "retry", "repeat")

    @property
    def has_only_run_elsewhere(self) -> bool:
        """Return whether `--from` has copied the trial, and it has had no device in this sweep."""
        return self.sampler == "inherited" and not self.device_seconds

    @property
    def inherited_share(self) -> float:
        """Return the share of its data that the trial had seen in the sweep from which `--from` has copied it."""
        return float((self.memo or {}).get(INHERITED_SHARE, 0))

    @property
    def record(self) -> TrialRecord:
        """Return the fields that agents and commands see."""
        fields = {name: getattr(self, name) for name in TrialRecord.model_fields}
        return TrialRecord.model_construct(**fields)


class StoredTrial(TrialRow, TrialWithCurve):
    """Holds a trial's row, together with its reports and its checkpoints."""

    curve: list[float] = Field(default_factory=list)
    verdicts: dict[int, Verdict] = Field(default_factory=dict)
    """The verdicts other than "continue", by the step of their report."""
    checkpoints: list[Checkpoint] = Field(default_factory=list)
    """The checkpoints that are kept, oldest first."""

    @property
    def can_resume(self) -> bool:
        """Return whether the trial has a checkpoint from which training can go on."""
        return any(checkpoint.resumable for checkpoint in self.checkpoints)

    def with_report(self, value: float, verdict: Verdict) -> "StoredTrial":
        """Return a copy that has one more report."""
        verdicts = dict(self.verdicts)
        if verdict != "continue":
            verdicts[len(self.curve)] = verdict
        return self.model_copy(update={"curve": [*self.curve, value], "verdicts": verdicts})

    def locate_checkpoints(self, sweep: Sweep) -> TrialCheckpoints:
        """Return the trial's checkpoints, with the place where they are kept."""
        return TrialCheckpoints(
            url=sweep.training.checkpoint_url, folder=self.run_id, attempts=self.attempts, checkpoints=self.checkpoints
        )


@dataclass(frozen=True)
class StoredAttempt:
    """Holds what the controller needs of an attempt to rebuild its lease."""

    token: str
    sweep: str
    number: int
    """The trial's number."""
    agent: str
    devices: int
    ending: str | None
    """How the attempt ended: its outcome's state, "expired" or "cancelled". It is None while the lease is held."""
