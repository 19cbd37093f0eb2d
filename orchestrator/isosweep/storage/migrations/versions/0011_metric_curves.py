"""Adds each attempt's curves, the limits of a program's trainer, and whether a program logs its metric itself."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "isosweep_curves",
        sa.Column("trial_id", sa.Integer, sa.ForeignKey("isosweep_trials.id"), primary_key=True),
        sa.Column("attempt", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("curve", sa.JSON, nullable=False),
    )
    op.add_column("isosweep_trials", sa.Column("trainer_limits", sa.JSON))
    op.add_column("isosweep_sweeps", sa.Column("logs_own_metric", sa.Boolean))
