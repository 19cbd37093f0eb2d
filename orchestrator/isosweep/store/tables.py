"""The tables as they are today. `migrations/` holds how to get here from each earlier version."""

from sqlalchemy import JSON, Boolean, Column, Double, ForeignKey, Index, Integer, MetaData, String, Table, Text

metadata = MetaData()

sweeps = Table(
    "isosweep_sweeps",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", String(256), nullable=False, unique=True),
    Column("family", String(256), nullable=False),  # the name that was asked for: "hubert" for "hubert-2"
    Column("fingerprint", String(64), nullable=False),
    Column("spec", JSON, nullable=False),
    Column("state", String(16), nullable=False),
    Column("error", Text),
    Column("wandb", JSON(none_as_null=True)),
    Column("launched_at", Double, nullable=False),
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
    Column("run_id", String(64), nullable=False),
    Column("value", Double),
    Column("metrics", JSON, nullable=False),
    Column("micro_batch", Double),
    Column("accumulation_steps", Integer),
    Column("split_invariant", Boolean),
    Column("updates", Integer, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("agent", String(256)),
    Column("error", Text),
    Index("isosweep_trials_number", "sweep_id", "number", unique=True),
    Index("isosweep_trials_state", "sweep_id", "state"),
)

attempts = Table(
    "isosweep_attempts",
    metadata,
    Column("token", String(64), primary_key=True),
    Column("trial_id", ForeignKey("isosweep_trials.id"), nullable=False, index=True),
    Column("agent", String(256), nullable=False),
    Column("started_at", Double, nullable=False),
    Column("ended_at", Double),
    Column("ending", String(16)),  # null while the lease is held; then an outcome's state, or "expired"
)
