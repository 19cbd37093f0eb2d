"""Adds the modes that have failed an audit in a trial, and how far each checkpoint's run had been audited."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("isosweep_trials", sa.Column("failed_modes", sa.JSON(none_as_null=True)))
    op.add_column("isosweep_checkpoints", sa.Column("audited_checkpoint", sa.BigInteger))
    op.add_column("isosweep_checkpoints", sa.Column("audited_iterations", sa.BigInteger))
