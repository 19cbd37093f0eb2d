"""Adds what each sweep's code imports, and the versions of those packages that each trial ran with."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("isosweep_sweeps", sa.Column("imports", sa.JSON))
    op.add_column("isosweep_trials", sa.Column("packages", sa.JSON))
