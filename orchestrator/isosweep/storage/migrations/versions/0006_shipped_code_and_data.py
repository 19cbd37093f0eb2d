"""Adds the archives of a sweep's shipped code, and the digests of its `same_data`."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("isosweep_sweeps", sa.Column("archives", sa.JSON(none_as_null=True)))
    op.add_column("isosweep_sweeps", sa.Column("data", sa.JSON(none_as_null=True)))
