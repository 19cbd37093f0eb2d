"""Makes every change to the tables. Each is one transaction, guarded by the state that it starts from."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import to_jsonable_python
from sqlalchemy import (
    ColumnElement,
    Connection,
    Engine,
    Insert,
    Update,
    delete,
    exists,
    insert,
    literal,
    select,
    text,
    update,
)

from isosweep.protocol.agent_api import Report
from isosweep.protocol.curves import AttemptCurve
from isosweep.protocol.records import LOG_TAIL, OPEN_STATES, Checkpoint, Code, new_run_id
from isosweep.storage.database import VERSION_TABLE
from isosweep.storage.tables import (
    StoredSweep,
    StoredTrial,
    Verdict,
    attempts,
    checkpoints,
    curves,
    reports,
    sweeps,
    trials,
)
from isosweep.sweepfile.schema import Params, Sweep

_IS_OPEN = attempts.c.ending.is_(None)


class StateConflictError(Exception):
    """The row was not in the state that the change starts from. Nothing was changed."""


class Writer:
    """Changes the database, through the engine that `own_database` gives.

    A method that changes a trial takes the trial as it is stored, and returns it as it then is, so that its reports
    need not be read again. `changes` are new values by field name, and `checkpoints` among them replaces the trial's
    whole list. `reports_kept` drops all but that many of its reports. Each such method raises `StateConflictError` if
    the trial is in the wrong state.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def ping(self) -> None:
        """Raise unless a write would succeed.

        It reconnects if the database has restarted, which takes the database's lock again. The test write is rolled
        back, but by then SQLite has read the file, locked it and written a journal.
        """
        with self._engine.connect() as connection:
            connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = 'ping'"))
            connection.rollback()

    def add_sweep(
        self, submitted: Sweep, name: str, code: Code | None, first_trials: Sequence[StoredTrial] = (), **columns: Any
    ) -> StoredSweep:
        """Store a new sweep under `name`, which may differ from the name that was submitted.

        It starts with copies of `first_trials`, and is running unless `columns` has another state.
        """
        statement = insert(sweeps).values(
            name=name,
            spec=submitted.model_dump(mode="json") | {"name": name},
            family=submitted.name,
            fingerprint=submitted.fingerprint,
            code=code,
            state="running",
            forgiven=0,
            created_at=time.time(),
            launched_at=time.time(),
        )
        with self._engine.begin() as connection:
            sweep = _write_sweep(connection, statement.values(**columns))
            for trial in first_trials:
                _insert_copy(connection, sweep.id, trial)
        return sweep

    def update_sweep(self, sweep_id: int, **changes: Any) -> StoredSweep:
        """Change some of a sweep's columns."""
        statement = update(sweeps).where(sweeps.c.id == sweep_id).values(to_jsonable_python(changes))
        with self._engine.begin() as connection:
            return _write_sweep(connection, statement)

    def delete_sweep(self, sweep_id: int) -> None:
        """Delete a sweep that has ended, with its trials and all that they have."""
        trial_ids = select(trials.c.id).where(trials.c.sweep_id == sweep_id)
        with self._engine.begin() as connection:
            for table in (attempts, reports, curves, checkpoints):
                connection.execute(delete(table).where(table.c.trial_id.in_(trial_ids)))
            connection.execute(delete(trials).where(trials.c.sweep_id == sweep_id))
            statement = delete(sweeps).where(sweeps.c.id == sweep_id, sweeps.c.state.not_in(OPEN_STATES))
            if connection.execute(statement).rowcount != 1:
                raise StateConflictError

    def add_trial(self, sweep_id: int, number: int, params: Params, sampler: str, **columns: Any) -> StoredTrial:
        """Store a new queued trial. `columns` are those that only some trials have, such as `budget`."""
        statement = insert(trials).values(
            sweep_id=sweep_id,
            number=number,
            state="queued",
            params=params,
            sampler=sampler,
            run_id=new_run_id(),
            metrics={},
            updates=0,
            attempts=0,
            strikes=0,
            seconds=0,
            device_seconds=0,
            **columns,
        )
        with self._engine.begin() as connection:
            row = connection.execute(statement.returning(trials)).one()
        return StoredTrial.model_validate(row._asdict())

    def update_trial(self, trial: StoredTrial, curve: Sequence[float] = (), **changes: Any) -> StoredTrial:
        """Change a trial that no attempt holds, as when a queued one is cancelled.

        `curve` adds values that no agent has reported, such as those of a trial that was run elsewhere.
        """
        guard = (trials.c.state == trial.state) & (trials.c.state != "running")
        with self._engine.begin() as connection:
            trial = _change_trial(connection, trial, guard, changes)
            for value in curve:
                trial = _insert_report(connection, trial, value, updates=None, verdict="continue")
        return trial

    def start_attempt(self, trial: StoredTrial, token: str, agent: str, devices: int) -> StoredTrial:
        """Move a queued or paused trial to running, and store the attempt that now holds it."""
        changes = {"state": "running", "agent": agent, "attempts": trials.c.attempts + 1, "error": None, "cause": None}
        new_attempt = insert(attempts).values(
            token=token,
            trial_id=trial.id,
            agent=agent,
            devices=devices,
            started_at=time.time(),
            from_update=trial.updates,
        )
        with self._engine.begin() as connection:
            trial = _change_trial(connection, trial, trials.c.state.in_(("queued", "paused")), changes)
            connection.execute(new_attempt)
        return trial

    def update_running(self, updates: Sequence[tuple[StoredTrial, str, Mapping[str, Any]]]) -> list[StoredTrial]:
        """Change several running trials. Each item is a trial, the token of the attempt that holds it, and changes."""
        with self._engine.begin() as connection:
            return [_change_trial(connection, trial, _held_by(token), changes) for trial, token, changes in updates]

    def add_report(
        self, trial: StoredTrial, token: str, report: Report, verdict: Verdict, **changes: Any
    ) -> StoredTrial:
        """Store a running trial's report with its verdict, and what it changes in the trial's row.

        A report of a step that the trial has already replaces only that step's value.
        """
        with self._engine.begin() as connection:
            trial = _change_trial(connection, trial, _held_by(token), changes)
            if report.step < len(trial.curve):
                return _replace_value(connection, trial, report.step, report.value)
            return _insert_report(connection, trial, report.value, report.updates, verdict)

    def set_curves(self, trial: StoredTrial, by_name: Mapping[str, AttemptCurve]) -> None:
        """Store curves of the trial's latest attempt, in place of what it has sent under those names before."""
        key = {"trial_id": trial.id, "attempt": trial.attempts}
        rows = [{**key, "name": name, "curve": curve.model_dump()} for name, curve in by_name.items()]
        with self._engine.begin() as connection:
            connection.execute(delete(curves).filter_by(**key).where(curves.c.name.in_(by_name)))
            connection.execute(insert(curves), rows)

    def set_plan(self, token: str, plan: str) -> None:
        """Store an attempt's batch plan, and the time. Later plans of the same attempt are ignored."""
        statement = update(attempts).where(attempts.c.token == token, _IS_OPEN, attempts.c.plan.is_(None))
        with self._engine.begin() as connection:
            connection.execute(statement.values(plan=plan, planned_at=time.time()))

    def end_attempt(self, trial: StoredTrial, token: str, ending: str, **changes: Any) -> StoredTrial:
        """Close an attempt, and move its trial from running to the `state` that is among the changes."""
        error = changes.get("error") or ""
        reason = error.partition(LOG_TAIL)[0]
        close = update(attempts).where(attempts.c.token == token)
        with self._engine.begin() as connection:
            trial = _change_trial(connection, trial, _held_by(token), changes)
            connection.execute(close.values(ending=ending, ended_at=time.time(), fault=reason))
        return trial


def _write_sweep(connection: Connection, statement: Insert | Update) -> StoredSweep:
    row = connection.execute(statement.returning(sweeps)).one()
    return StoredSweep.model_validate(row._asdict())


def _insert_copy(connection: Connection, sweep_id: int, trial: StoredTrial) -> None:
    row = trial.model_dump(include=set(trials.c.keys()) - {"id"}) | {"sweep_id": sweep_id}
    trial_id = connection.execute(insert(trials).values(row).returning(trials.c.id)).scalar_one()
    if trial.curve:
        rows = [{"trial_id": trial_id, "step": step, "value": value} for step, value in enumerate(trial.curve)]
        connection.execute(insert(reports), rows)
    _replace_checkpoints(connection, trial_id, trial.checkpoints)
    if trial.sampler == "inherited":  # It still has the id of its original.
        originals = select(literal(trial_id), curves.c.attempt, curves.c.name, curves.c.curve)
        connection.execute(insert(curves).from_select(list(curves.c), originals.where(curves.c.trial_id == trial.id)))


def _held_by(token: str) -> ColumnElement[bool]:
    """Return the condition that a trial is held by the attempt with that token."""
    return exists().where(attempts.c.token == token, attempts.c.trial_id == trials.c.id, _IS_OPEN)


def _change_trial(
    connection: Connection, trial: StoredTrial, guard: ColumnElement[bool], changes: Mapping[str, Any]
) -> StoredTrial:
    """Apply the changes if the trial's row meets `guard`, and return the changed trial."""
    columns = dict(changes)
    kept = columns.pop("checkpoints", trial.checkpoints)
    reports_kept = columns.pop("reports_kept", len(trial.curve))
    if not columns:
        columns = {"state": trials.c.state}  # The guard is still to be checked, and an UPDATE must set something.
    statement = update(trials).where(trials.c.id == trial.id, guard).values(columns)
    row = connection.execute(statement.returning(trials)).first()
    if row is None:
        raise StateConflictError
    if kept != trial.checkpoints:
        _replace_checkpoints(connection, trial.id, kept)
    if reports_kept < len(trial.curve):
        connection.execute(delete(reports).where(reports.c.trial_id == trial.id, reports.c.step >= reports_kept))
    verdicts = {step: verdict for step, verdict in trial.verdicts.items() if step < reports_kept}
    lists = {"curve": trial.curve[:reports_kept], "verdicts": verdicts, "checkpoints": kept}
    return StoredTrial.model_validate(row._asdict() | lists)


def _insert_report(
    connection: Connection, trial: StoredTrial, value: float, updates: int | None, verdict: Verdict
) -> StoredTrial:
    row = {"trial_id": trial.id, "step": len(trial.curve), "value": value, "updates": updates, "verdict": verdict}
    connection.execute(insert(reports), row)
    return trial.with_report(value, verdict)


def _replace_value(connection: Connection, trial: StoredTrial, step: int, value: float) -> StoredTrial:
    connection.execute(
        update(reports).where(reports.c.trial_id == trial.id, reports.c.step == step).values(value=value)
    )
    curve = list(trial.curve)
    curve[step] = value
    return trial.model_copy(update={"curve": curve})


def _replace_checkpoints(connection: Connection, trial_id: int, kept: Sequence[Checkpoint]) -> None:
    connection.execute(delete(checkpoints).where(checkpoints.c.trial_id == trial_id))
    if kept:
        rows = [{"trial_id": trial_id, **checkpoint.model_dump()} for checkpoint in kept]
        connection.execute(insert(checkpoints), rows)
