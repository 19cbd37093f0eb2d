"""Adds what Optuna's samplers and pruners note on a trial, and the fingerprints of a sweep's data."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("isosweep_trials", sa.Column("memo", sa.JSON))
    op.add_column("isosweep_sweeps", sa.Column("labels", sa.JSON))
