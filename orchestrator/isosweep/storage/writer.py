"""Every change of state. Each is one transaction, guarded by the state that it starts from."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python
from sqlalchemy import Connection, Engine, insert, select, text, update

from isosweep.protocol.records import LOG_TAIL, Code
from isosweep.storage.database import VERSION_TABLE
from isosweep.storage.tables import StoredSweep, StoredTrial, attempts, sweeps, trials
from isosweep.sweepfile.schema import Params, Sweep

_HELD = attempts.c.ending.is_(None)
_FRESH = {"updates": 0, "attempts": 0, "strikes": 0, "seconds": 0, "device_seconds": 0, "curve": [], "metrics": {}}


class Refused(Exception):
    """The row was not in the state that the change starts from. Nothing was changed."""


class Writer:
    """`engine` comes from `ownership.owned`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def ping(self) -> None:
        """Raise unless a write would succeed. It reconnects if the database has restarted, which takes its lock again.

        The trial write is rolled back. By then SQLite has read the file, locked it and written a journal.
        """
        with self._engine.connect() as connection:
            connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = 'ping'"))
            connection.rollback()

    def add_sweep(self, submitted: Sweep, name: str, code: Code | None) -> StoredSweep:
        values = {
            "name": name,
            "spec": submitted.model_dump(mode="json") | {"name": name},
            "family": submitted.name,
            "fingerprint": submitted.fingerprint,
            "code": code,
            "created_at": time.time(),
            "launched_at": time.time(),
        }
        return self._sweep(insert(sweeps).values(state="running", forgiven=0, **values))

    def update_sweep(self, sweep_id: int, **values: Any) -> StoredSweep:
        return self._sweep(update(sweeps).where(sweeps.c.id == sweep_id).values(to_jsonable_python(values)))

    def add_trial(self, sweep_id: int, number: int, params: Params, sampler: str, **origin: Any) -> StoredTrial:
        values: dict[str, Any] = {"params": params, "sampler": sampler, **origin, **_FRESH}
        row = insert(trials).values(sweep_id=sweep_id, number=number, state="queued", checkpoints=[], **values)
        with self._engine.begin() as connection:
            # W&B never lets a deleted run's id be used again, so ids are random.
            return _trial(connection, row.values(run_id=secrets.token_hex(8)))

    def update_trial(self, trial: StoredTrial, **values: Any) -> StoredTrial:
        """A change to a trial that no attempt holds, such as queued -> cancelled."""
        guard = (trials.c.id == trial.id, trials.c.state == trial.state, trials.c.state != "running")
        with self._engine.begin() as connection:
            return _trial(connection, update(trials).where(*guard).values(_plain(values)))

    def lease(self, trial: StoredTrial, token: str, agent: str, devices: int) -> StoredTrial:
        """queued -> running."""
        change = update(trials).where(trials.c.id == trial.id, trials.c.state == "queued")
        values = {"state": "running", "agent": agent, "attempts": trials.c.attempts + 1, "error": None, "cause": None}
        attempt = {"token": token, "trial_id": trial.id, "agent": agent, "devices": devices, "started_at": time.time()}
        with self._engine.begin() as connection:
            leased = _trial(connection, change.values(values))
            connection.execute(insert(attempts).values(attempt | {"from_update": trial.updates}))
        return leased

    def note(self, changes: Mapping[str, Mapping[str, Any]]) -> list[StoredTrial]:
        """Changes to running trials, each by its attempt's token."""
        holder = select(attempts.c.trial_id).where(_HELD)
        with self._engine.begin() as connection:
            return [
                _trial(
                    connection,
                    update(trials)
                    .where(trials.c.id == holder.where(attempts.c.token == token).scalar_subquery())
                    .values(_plain(values)),
                )
                for token, values in changes.items()
            ]

    def note_plan(self, token: str, plan: str) -> None:
        """An attempt's first."""
        unplanned = (attempts.c.token == token, _HELD, attempts.c.plan.is_(None))
        with self._engine.begin() as connection:
            connection.execute(update(attempts).where(*unplanned).values(plan=plan, planned_at=time.time()))

    def end_attempt(self, token: str, ending: str, **values: Any) -> StoredTrial:
        """running -> whichever `state` is in `values`."""
        ended = {"ending": ending, "ended_at": time.time(), "fault": (values.get("error") or "").partition(LOG_TAIL)[0]}
        close = update(attempts).where(attempts.c.token == token, _HELD).values(ended)
        with self._engine.begin() as connection:
            trial_id = connection.scalar(close.returning(attempts.c.trial_id))
            return _trial(connection, update(trials).where(trials.c.id == trial_id).values(_plain(values)))

    def _sweep(self, change: Any) -> StoredSweep:
        with self._engine.begin() as connection:
            return StoredSweep.model_validate(connection.execute(change.returning(sweeps)).one()._asdict())


def _trial(connection: Connection, change: Any) -> StoredTrial:
    if (row := connection.execute(change.returning(trials)).first()) is None:
        raise Refused
    return StoredTrial.model_validate(row._asdict())


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: to_jsonable_python(value) if name == "checkpoints" else value for name, value in values.items()}
