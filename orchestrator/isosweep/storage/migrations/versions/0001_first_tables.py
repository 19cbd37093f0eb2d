"""Creates the tables of sweeps, trials and attempts."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "isosweep_sweeps",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, nullable=False, unique=True),
        sa.Column("family", sa.Text, nullable=False),
        sa.Column("fingerprint", sa.String(64), nullable=False),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("code", sa.JSON),
        sa.Column("ended_by", sa.String(16)),
        sa.Column("error", sa.Text),
        sa.Column("forgiven", sa.Integer, nullable=False),
        sa.Column("wandb", sa.JSON),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("launched_at", sa.Double, nullable=False),
    )
    op.create_table(
        "isosweep_trials",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("sweep_id", sa.Integer, sa.ForeignKey("isosweep_sweeps.id"), nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("params", sa.JSON, nullable=False),
        sa.Column("sampler", sa.String(16), nullable=False),
        sa.Column("run_id", sa.String(64), nullable=False),
        sa.Column("value", sa.Double),
        sa.Column("retry_of", sa.Integer),
        sa.Column("curve", sa.JSON, nullable=False),
        sa.Column("metrics", sa.JSON, nullable=False),
        sa.Column("checkpoints", sa.JSON, nullable=False),
        sa.Column("micro_batch", sa.Double),
        sa.Column("accumulation_steps", sa.Integer),
        sa.Column("split_invariant", sa.Boolean),
        sa.Column("updates", sa.BigInteger, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("device_seconds", sa.Double, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("strikes", sa.Integer, nullable=False),
        sa.Column("outgrew", sa.BigInteger),
        sa.Column("trained_in", sa.BigInteger),
        sa.Column("agent", sa.Text),
        sa.Column("cause", sa.String(16)),
        sa.Column("error", sa.Text),
        sa.Index("isosweep_trials_number", "sweep_id", "number", unique=True),
        sa.Index("isosweep_trials_state", "sweep_id", "state"),
    )
    op.create_table(
        "isosweep_attempts",
        sa.Column("token", sa.String(64), primary_key=True),
        sa.Column("trial_id", sa.Integer, sa.ForeignKey("isosweep_trials.id"), nullable=False, index=True),
        sa.Column("agent", sa.Text, nullable=False),
        sa.Column("devices", sa.Integer, nullable=False),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double),
        sa.Column("ending", sa.String(16)),
    )
