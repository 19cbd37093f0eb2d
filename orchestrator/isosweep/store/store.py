"""Every read and change of state. Each change is one transaction, guarded by the state that it starts from."""

import secrets
import time
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, func, insert, select, update

from isosweep.errors import InputError, suggest
from isosweep.protocol import TRIAL_STATES, SweepState, SweepStatus, TrialRecord
from isosweep.store.database import open_database
from isosweep.store.tables import attempts, sweeps, trials
from isosweep.sweepfile.schema import Params, Sweep

MAX_EXPIRIES = 5
"""A trial that takes this many agents down with it fails, so that it does not take them all."""


@dataclass(frozen=True)
class StoredSweep:
    id: int
    spec: Sweep
    family: str
    fingerprint: str
    state: SweepState
    error: str | None
    wandb: dict[str, str] | None


@dataclass(frozen=True)
class Lease:
    token: str
    run_id: str
    trial: TrialRecord


class Store:
    def __init__(self, database: str) -> None:
        self._engine = open_database(database)

    def close(self) -> None:
        self._engine.dispose()

    def names(self) -> list[str]:
        return [row.name for row in self._rows(select(sweeps.c.name))]

    def sweep(self, name: str | None = None) -> StoredSweep:
        """By name, or else the one launched last."""
        query = select(sweeps).order_by(sweeps.c.launched_at.desc()).limit(1)
        for row in self._rows(query if name is None else query.where(sweeps.c.name == name)):
            return _sweep(row)
        if names := self.names():
            raise InputError(f"There is no sweep named {name!r}. {suggest(name, names)}")
        raise InputError("There are no sweeps yet. Start one with `sweep launch FILE`.")

    def family(self, name: str) -> list[StoredSweep]:
        """The sweeps that were launched under this name, the latest first."""
        query = select(sweeps).where((sweeps.c.family == name) | (sweeps.c.name == name)).order_by(sweeps.c.id.desc())
        return [_sweep(row) for row in self._rows(query)]

    def running_sweeps(self) -> list[StoredSweep]:
        return [_sweep(row) for row in self._rows(select(sweeps).where(sweeps.c.state == "running"))]

    def add_sweep(self, submitted: Sweep, name: str) -> StoredSweep:
        spec = submitted.model_dump(mode="json") | {"name": name}
        values = {"family": submitted.name, "fingerprint": submitted.fingerprint, "launched_at": time.time()}
        with self._engine.begin() as connection:
            connection.execute(insert(sweeps).values(name=name, spec=spec, state="running", **values))
        return self.sweep(name)

    def update_sweep(self, sweep_id: int, **values: Any) -> None:
        with self._engine.begin() as connection:
            connection.execute(update(sweeps).where(sweeps.c.id == sweep_id).values(**values))

    def trials(self, sweep_id: int, *states: str) -> list[TrialRecord]:
        query = select(trials).where(trials.c.sweep_id == sweep_id).order_by(trials.c.number)
        return [_record(row) for row in self._rows(query.where(trials.c.state.in_(states)) if states else query)]

    def status(self, name: str | None = None) -> SweepStatus:
        sweep = self.sweep(name)
        own, metric = trials.c.sweep_id == sweep.id, sweep.spec.metric
        counts = {
            row[0]: row[1] for row in self._rows(select(trials.c.state, func.count()).where(own).group_by("state"))
        }
        ranked = (
            select(trials).where(own, trials.c.state == "complete").order_by(trials.c.value * metric.sign, "number")
        )
        return SweepStatus(
            name=sweep.spec.name,
            state=sweep.state,
            counts={state: counts.get(state, 0) for state in TRIAL_STATES},
            best=next((_record(row) for row in self._rows(ranked.limit(1))), None),
            wandb_url=(sweep.wandb or {}).get("url"),
            metric=metric.name,
            run_cap=sweep.spec.trial_limit,
            error=sweep.error,
        )

    def add_trial(self, sweep_id: int, number: int, params: Params, sampler: str) -> None:
        # W&B never lets a deleted run's id be used again, so ids are random.
        values = {"params": params, "sampler": sampler, "run_id": secrets.token_hex(8), "metrics": {}}
        row = insert(trials).values(sweep_id=sweep_id, number=number, state="queued", updates=0, attempts=0, **values)
        with self._engine.begin() as connection:
            connection.execute(row)

    def lease(self, sweep_id: int, agent: str) -> Lease | None:
        """queued -> running, for the sweep's oldest queued trial."""
        queued = (trials.c.sweep_id == sweep_id) & (trials.c.state == "queued")
        oldest = select(func.min(trials.c.id)).where(queued).scalar_subquery()
        change = update(trials).where(trials.c.id == oldest, queued).returning(trials)
        with self._engine.begin() as connection:
            row = connection.execute(
                change.values(state="running", agent=agent, attempts=trials.c.attempts + 1)
            ).first()
            if row is None:
                return None
            token = secrets.token_hex(16)
            connection.execute(
                insert(attempts).values(token=token, trial_id=row.id, agent=agent, started_at=time.time())
            )
        return Lease(token, row.run_id, _record(row))

    def held(self, sweep_id: int) -> list[Lease]:
        query = select(trials, attempts.c.token).join(attempts).where(trials.c.sweep_id == sweep_id, _HELD)
        return [Lease(row.token, row.run_id, _record(row)) for row in self._rows(query)]

    def ending(self, token: str) -> str | None:
        return next((row.ending for row in self._rows(select(attempts).where(attempts.c.token == token))), None)

    def note_progress(self, token: str, **values: Any) -> None:
        holder = select(attempts.c.trial_id).where(attempts.c.token == token, _HELD).scalar_subquery()
        with self._engine.begin() as connection:
            connection.execute(update(trials).where(trials.c.id == holder).values(**values))

    def end_attempt(self, token: str, ending: str, **values: Any) -> TrialRecord | None:
        """running -> complete, pruned or failed; or back to queued if released or expired. None for a stale token."""
        close = update(attempts).where(attempts.c.token == token, _HELD).values(ending=ending, ended_at=time.time())
        with self._engine.begin() as connection:
            trial_id = connection.scalar(close.returning(attempts.c.trial_id))
            if trial_id is None:
                return None
            if ending == "expired" and _expiries(connection, trial_id) >= MAX_EXPIRIES:
                values = {"state": "failed", "error": f"Its agent stopped answering, on {MAX_EXPIRIES} attempts."}
            elif ending in ("expired", "released"):
                values = {"state": "queued", "value": None, "updates": 0, "metrics": {}}
            change = update(trials).where(trials.c.id == trial_id).values({"state": ending, **values})
            return _record(connection.execute(change.returning(trials)).one())

    def _rows(self, query: Any) -> list[Any]:
        with self._engine.connect() as connection:
            return list(connection.execute(query))


_HELD = attempts.c.ending.is_(None)


def _expiries(connection: Connection, trial_id: int) -> int:
    query = select(func.count()).where(attempts.c.trial_id == trial_id, attempts.c.ending == "expired")
    return connection.scalar(query) or 0


def _sweep(row: Any) -> StoredSweep:
    return StoredSweep(
        row.id, Sweep.model_validate(row.spec), row.family, row.fingerprint, row.state, row.error, row.wandb
    )


def _record(row: Any) -> TrialRecord:
    values = {name: getattr(row, name) for name in TrialRecord.model_fields}
    if row.micro_batch is not None and row.micro_batch == int(row.micro_batch):
        values["micro_batch"] = int(row.micro_batch)
    return TrialRecord(**values)
