"""The tables as they are today. `migrations/` holds how to get here from each earlier version."""

from typing import Any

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
