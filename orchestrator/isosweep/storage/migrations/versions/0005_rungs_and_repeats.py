"""Adds a trial's rung on a ladder of budgets, and for a repeat its seed and the trial that it repeats."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("isosweep_trials", sa.Column("budget", sa.Double))
    op.add_column("isosweep_trials", sa.Column("repeat_of", sa.Integer))
    op.add_column("isosweep_trials", sa.Column("seed", sa.BigInteger))
