"""The tables as they are today. `migrations/` holds how to get here from each earlier version.

Rows of the tables, as objects.
"""

import hashlib
from dataclasses import dataclass
from typing import Any

from pydantic import field_validator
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

from isosweep.protocol.agent_api import Cause
from isosweep.protocol.records import (
    Checkpoint,
    Code,
    Message,
    SweepState,
    TrialCheckpoints,
    TrialRecord,
    TrialWithCurve,
    WandbSweep,
)
from isosweep.sweepfile.schema import Sweep

EXTRA_SAMPLERS = ("enqueue", "retry")
PRUNED_AT = "isosweep:pruned_at"
"""In a trial's memo: the step of the report that was answered with the verdict to prune."""


class AnyText(TypeDecorator[str]):
    """PostgreSQL refuses NUL, and both databases refuse half a surrogate pair. A trial's output may hold either."""

    impl, cache_ok = Text, True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        return value and value.replace("\0", "?").encode(errors="replace").decode()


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
    Column("curve", JSON, nullable=False),
    Column("metrics", JSON, nullable=False),
    Column("checkpoints", JSON, nullable=False),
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
    Column("ending", String(16)),  # null while the lease is held; then an outcome's state, "expired" or "cancelled"
    Column("from_update", BigInteger),
    Column("planned_at", Double),
    Column("plan", AnyText),
    Column("fault", AnyText),
)


class StoredSweep(Message):
    id: int
    spec: Sweep
    family: str
    """The name that was asked for: "hubert" for "hubert-2"."""
    fingerprint: str
    """Of the file as it was launched. `sweep extend` changes `spec`, but not this."""
    code: Code | None
    state: SweepState
    ended_by: str | None
    error: str | None
    forgiven: int
    """The trials before this number do not count towards stopping a sweep whose first trials fail."""
    wandb: WandbSweep | None
    created_at: float
    labels: dict[str, tuple[str, str]] | None = None
    """By a digest of the parameters under `data`: the labels' fingerprint, and the agent that first had them."""

    @property
    def key(self) -> str:
        """A text that no other sweep has, in any database."""
        return hashlib.sha256(f"{self.fingerprint} {self.spec.name} {self.created_at!r}".encode()).hexdigest()[:16]


class StoredTrial(TrialWithCurve):
    id: int
    run_id: str
    """Names its W&B run, and its folders of checkpoints and logs."""
    checkpoints: list[Checkpoint]
    """Oldest first."""
    seconds: float
    device_seconds: float
    strikes: int
    """For attempts that were cut short since it last got further."""
    outgrew: int | None
    """The largest device memory in which it did not fit."""
    trained_in: int | None
    """The largest in which it saved a checkpoint."""
    cause: Cause | None
    memo: dict[str, Any] | None = None
    """What the search has noted: CMA-ES's state, the rungs reached in successive halving, and `PRUNED_AT`."""

    @field_validator("micro_batch")
    @classmethod
    def _whole_if_it_is(cls, size: float | None) -> Any:
        return int(size) if size is not None and size == int(size) else size

    @property
    def is_extra(self) -> bool:
        """Whether a user asked for it, so that it does not count against the cap."""
        return self.sampler in EXTRA_SAMPLERS

    @property
    def can_resume(self) -> bool:
        return any(point.resumable for point in self.checkpoints)

    @property
    def record(self) -> TrialRecord:
        return TrialRecord.model_construct(**{name: getattr(self, name) for name in TrialRecord.model_fields})

    def holdings(self, sweep: Sweep) -> TrialCheckpoints:
        return TrialCheckpoints(
            url=sweep.training.checkpoint_url, folder=self.run_id, attempts=self.attempts, checkpoints=self.checkpoints
        )


@dataclass(frozen=True)
class StoredAttempt:
    token: str
    sweep: str
    number: int
    agent: str
    devices: int
    ending: str | None
