"""Reading a database, which needs no controller.

How many device-hours a sweep has left, from what its trials have taken.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from sqlalchemy import Connection, Table, event, func, inspect, select, text

from isosweep.errors import InputError, suggest
from isosweep.protocol.operator_api import AttemptRecord
from isosweep.protocol.records import OPEN_STATES, TRIAL_STATES, SweepStatus
from isosweep.storage.database import VERSION, Database, stored_version
from isosweep.storage.tables import EXTRA_SAMPLERS, StoredAttempt, StoredSweep, StoredTrial, attempts, sweeps, trials
from isosweep.sweepfile.schema import Params, Sweep

_SETTLED_UPDATES = 50
"""Before this many, or a quarter of its length, a trial's time is mostly its start."""

Unended = tuple[Params, int, float]
"""A trial's parameters, updates and device-seconds so far."""
_NO_SWEEPS = "There are no sweeps yet. Start one with `sweep launch FILE`."


def hours_left(sweep: Sweep, unended: Sequence[Unended], typical: float | None, unstarted: int | None) -> float | None:
    """`typical` is the mean device-seconds of a trial that gave a result, and so allows for pruning.

    None if nothing shows the pace yet, or if there is no end to the trials that are `unstarted`.
    """
    totals = [_total(sweep, *trial) for trial in unended]
    if typical is None and (known := [total for total in totals if total is not None]):
        typical = fmean(known)
    if typical is None or unstarted is None:
        return None
    rests = (max(0, (total or typical) - seconds) for total, (_, _, seconds) in zip(totals, unended, strict=True))
    return (sum(rests) + unstarted * typical) / 3600


def _total(sweep: Sweep, params: Params, updates: int, seconds: float) -> float | None:
    """At its pace so far. Only a recipe's length is known."""
    if sweep.recipe is None or not seconds:
        return None
    length = sweep.training.max_updates(params.get("notional_batch"))
    return seconds * length / updates if updates >= min(_SETTLED_UPDATES, length / 4) else None


class Reader:
    """It never changes the database, which an older controller may have open. It sees older tables through views."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._engine = database.engine()
        with database.used(), self._engine.connect() as connection:
            version = stored_version(database, connection)
            if version is None:
                raise InputError(_NO_SWEEPS)
            views = [] if version == VERSION else [_view(connection, table) for table in (sweeps, trials, attempts)]
        if views:
            self._engine.dispose()
            event.listen(self._engine, "connect", lambda connection, _: _create_views(connection, views))

    def close(self) -> None:
        self._engine.dispose()

    def names(self) -> list[str]:
        return [row.name for row in self._rows(select(sweeps.c.name))]

    def sweep(self, name: str | None = None) -> StoredSweep:
        """By name, or else the one launched last."""
        query = select(sweeps).order_by(sweeps.c.launched_at.desc()).limit(1)
        for found in self._sweeps(query if name is None else query.where(sweeps.c.name == name)):
            return found
        if names := self.names():
            raise InputError(f"There is no sweep named {name!r}. {suggest(name, names)}")
        raise InputError(_NO_SWEEPS)

    def family(self, name: str) -> list[StoredSweep]:
        """The sweeps that were launched under this name, the latest first."""
        query = select(sweeps).where((sweeps.c.family == name) | (sweeps.c.name == name))
        return self._sweeps(query.order_by(sweeps.c.id.desc()))

    def open_sweeps(self) -> list[StoredSweep]:
        return self._sweeps(select(sweeps).where(sweeps.c.state.in_(OPEN_STATES)).order_by(sweeps.c.id))

    def trials(self, sweep_id: int, *states: str) -> list[StoredTrial]:
        query = select(trials).where(trials.c.sweep_id == sweep_id).order_by(trials.c.number)
        return self._trials(query.where(trials.c.state.in_(states)) if states else query)

    def trial(self, sweep: StoredSweep, number: int) -> StoredTrial:
        query = select(trials).where(trials.c.sweep_id == sweep.id, trials.c.number == min(number, 2**31 - 1))
        for found in self._trials(query):
            return found
        raise InputError(f"Sweep {sweep.spec.name} has no trial {number}. `sweep trials` lists them.")

    def status(self, name: str | None = None) -> SweepStatus:
        sweep = self.sweep(name)
        own, metric = trials.c.sweep_id == sweep.id, sweep.spec.objective
        tally = select(trials.c.state, func.count(), func.sum(trials.c.device_seconds)).where(own).group_by("state")
        totals = self._rows(tally)
        complete = select(trials).where(own, trials.c.state == "complete", trials.c.value.is_not(None))
        best = self._trials(complete.order_by(trials.c.value * metric.sign, "number").limit(1))
        spent = sum(row[2] for row in totals) / 3600
        return SweepStatus(
            name=sweep.spec.name,
            state=sweep.state,
            counts=dict.fromkeys(TRIAL_STATES, 0) | {row[0]: row[1] for row in totals},
            best=best[0].record if best else None,
            wandb_url=sweep.wandb.url if sweep.wandb else None,
            metric=metric.name or None,
            run_cap=sweep.spec.trial_limit,
            device_hours=spent,
            device_hours_left=self._hours_left(sweep, totals, spent) if sweep.state in OPEN_STATES else None,
            limit=sweep.ended_by,
            error=sweep.error,
        )

    def _hours_left(self, sweep: StoredSweep, totals: list[Any], spent: float) -> float | None:
        spec, own = sweep.spec, trials.c.sweep_id == sweep.id
        results = [row for row in totals if row[0] in ("complete", "pruned")]
        typical = sum(row[2] for row in results) / sum(row[1] for row in results) if results else None
        so_far = select(trials.c.params, trials.c.updates, trials.c.device_seconds)
        unended = self._rows(so_far.where(own, trials.c.state.in_(("queued", "running"))))
        sampled = self._rows(select(func.count()).where(own, trials.c.sampler.not_in(EXTRA_SAMPLERS)))[0][0]
        unstarted = 0 if sweep.state == "stopping" else spec.trial_limit and max(0, spec.trial_limit - sampled)
        started, whole = (hours_left(spec, unended, typical, count) for count in (0, unstarted))
        if started is None or spec.limits.device_hours is None:
            return whole
        return max(started, min(math.inf if whole is None else whole, spec.limits.device_hours - spent))

    def last_ending(self, sweep_id: int) -> float:
        """When an attempt last ended; 0 if none has."""
        query = select(func.max(attempts.c.ended_at)).select_from(attempts.join(trials))
        return float(self._rows(query.where(trials.c.sweep_id == sweep_id))[0][0] or 0)

    def timeline(self, sweep_id: int) -> list[AttemptRecord]:
        columns = [attempts.c[name] for name in AttemptRecord.model_fields if name != "trial"]
        query = select(trials.c.number.label("trial"), *columns).select_from(attempts.join(trials))
        rows = self._rows(query.where(trials.c.sweep_id == sweep_id).order_by(attempts.c.started_at))
        return [AttemptRecord.model_validate(row._asdict()) for row in rows]

    def held(self, sweep_id: int) -> list[StoredAttempt]:
        return self._attempts(trials.c.sweep_id == sweep_id, trials.c.state == "running", attempts.c.ending.is_(None))

    def attempt(self, token: str) -> StoredAttempt | None:
        return next(iter(self._attempts(attempts.c.token == token)), None)

    def census(self) -> dict[str, dict[str, int]]:
        """How many sweeps and trials are in each state, and how many attempts have had each ending."""
        columns = {"sweeps": sweeps.c.state, "trials": trials.c.state, "attempts": attempts.c.ending}
        return {
            name: {row[0]: row[1] for row in self._rows(select(column, func.count()).group_by(column)) if row[0]}
            for name, column in columns.items()
        }

    def _attempts(self, *conditions: Any) -> list[StoredAttempt]:
        columns = (sweeps.c.name, trials.c.number, attempts.c.agent, attempts.c.devices, attempts.c.ending)
        query = select(attempts.c.token, *columns).select_from(attempts.join(trials).join(sweeps)).where(*conditions)
        return [StoredAttempt(*row) for row in self._rows(query)]

    def _sweeps(self, query: Any) -> list[StoredSweep]:
        return [StoredSweep.model_validate(row._asdict()) for row in self._rows(query)]

    def _trials(self, query: Any) -> list[StoredTrial]:
        return [StoredTrial.model_validate(row._asdict()) for row in self._rows(query)]

    def _rows(self, query: Any) -> list[Any]:
        with self.database.used(), self._engine.connect() as connection:
            return list(connection.execute(query))


def _view(connection: Connection, table: Table) -> str:
    """Return the SQL for a temporary view that hides an older table, and has null in the columns added since."""
    present = {column["name"] for column in inspect(connection).get_columns(table.name)}
    columns = [
        column.name
        if column.name in present
        else f"CAST(NULL AS {column.type.compile(connection.dialect)}) AS {column.name}"
        for column in table.columns
    ]
    schema = "main" if connection.dialect.name == "sqlite" else connection.scalar(text("SELECT current_schema()"))
    return f'CREATE TEMPORARY VIEW {table.name} AS SELECT {", ".join(columns)} FROM "{schema}".{table.name}'


def _create_views(connection: Any, views: list[str]) -> None:
    for view in views:
        connection.execute(view)
    connection.commit()
