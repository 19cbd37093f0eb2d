"""Moves each trial's reports and checkpoints from JSON columns to tables of their own, and adds its mode."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_TRIALS_PER_BATCH = 200
"""How many trials are copied at once, so that a large database need not fit in memory."""

_trials = sa.table(
    "isosweep_trials", sa.column("id", sa.Integer), sa.column("curve", sa.JSON), sa.column("checkpoints", sa.JSON)
)


def upgrade() -> None:
    reports = op.create_table(
        "isosweep_reports",
        sa.Column("trial_id", sa.Integer, sa.ForeignKey("isosweep_trials.id"), primary_key=True),
        sa.Column("step", sa.Integer, primary_key=True),
        sa.Column("value", sa.Double, nullable=False),
        sa.Column("updates", sa.BigInteger),
        sa.Column("verdict", sa.String(16)),
    )
    checkpoints = op.create_table(
        "isosweep_checkpoints",
        sa.Column("trial_id", sa.Integer, sa.ForeignKey("isosweep_trials.id"), primary_key=True),
        sa.Column("updates", sa.BigInteger, primary_key=True),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("progress", sa.BigInteger),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("sha256", sa.String(64), nullable=False),
        sa.Column("resumable", sa.Boolean, nullable=False),
        sa.Column("is_result", sa.Boolean, nullable=False),
    )
    _copy_lists(reports, checkpoints)
    op.drop_column("isosweep_trials", "curve")
    op.drop_column("isosweep_trials", "checkpoints")
    op.add_column("isosweep_trials", sa.Column("mode", sa.String(16)))


def _copy_lists(reports: sa.Table, checkpoints: sa.Table) -> None:
    """Insert a row for every item of the JSON lists. Reports had no stored updates or verdict, so those stay null."""
    connection = op.get_bind()
    first_trials = sa.select(_trials).order_by(_trials.c.id).limit(_TRIALS_PER_BATCH)
    batch = connection.execute(first_trials).all()
    while batch:
        report_rows = []
        checkpoint_rows = []
        for trial in batch:
            for step, value in enumerate(trial.curve):
                report_rows.append({"trial_id": trial.id, "step": step, "value": value})
            for checkpoint in trial.checkpoints:
                checkpoint_rows.append({"trial_id": trial.id, "progress": None, **checkpoint})  # 0.1.0 has no progress.
        if report_rows:
            connection.execute(sa.insert(reports), report_rows)
        if checkpoint_rows:
            connection.execute(sa.insert(checkpoints), checkpoint_rows)
        batch = connection.execute(first_trials.where(_trials.c.id > batch[-1].id)).all()
