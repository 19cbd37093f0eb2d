"""Adds the version of each trial's code, whether it has resumed exactly, and why it must not be paused."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("isosweep_trials", sa.Column("code_version", sa.Text))
    op.add_column("isosweep_trials", sa.Column("exact_resume", sa.Boolean))
    op.add_column("isosweep_trials", sa.Column("no_pause", sa.String(16)))
