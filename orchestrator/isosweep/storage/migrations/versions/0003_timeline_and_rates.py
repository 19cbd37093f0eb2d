"""Adds a trial's applied learning rate and noise scale, and each attempt's first update, plan and error."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("isosweep_trials", sa.Column("applied_lr", sa.Double))
    op.add_column("isosweep_trials", sa.Column("noise_scale", sa.Double))
    op.add_column("isosweep_attempts", sa.Column("from_update", sa.BigInteger))
    op.add_column("isosweep_attempts", sa.Column("planned_at", sa.Double))
    op.add_column("isosweep_attempts", sa.Column("plan", sa.Text))
    op.add_column("isosweep_attempts", sa.Column("fault", sa.Text))
