"""Runs the queries on a database, with or without a controller."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import JSON, ColumnElement, Connection, Table, column, func, inspect, null, select

from isosweep.errors import InputError, NoSuchSweepError, suggest
from isosweep.protocol.curves import AttemptCurve
from isosweep.protocol.operator_api import AttemptRecord
from isosweep.protocol.records import OPEN_STATES, TRIAL_STATES, Leader, SweepStatus, TrialRecord
from isosweep.storage.database import VERSION, Database, stored_version
from isosweep.storage.forecast import ActiveTrial, estimate_hours_left, estimate_ladder_hours_left
from isosweep.storage.leaders import rank_leaders
from isosweep.storage.tables import (
    EXTRA_SAMPLERS,
    StoredAttempt,
    StoredSweep,
    StoredTrial,
    TrialRow,
    attempts,
    checkpoints,
    curves,
    reports,
    sweeps,
    trials,
)

_NO_SWEEPS = "There are no sweeps yet. Start one with `sweep launch FILE`."
_MAX_TRIAL_NUMBER = 2**31 - 1
_VERSIONS_WITH_JSON_LISTS = ("0001", "0002", "0003")
"""The database versions that keep a trial's reports and checkpoints in the JSON columns `curve` and `checkpoints`."""


class NoSweepsError(InputError):
    """Nothing has been launched on this database."""


class Reader:
    """Reads a database of the current version or of any earlier one.

    It never migrates or changes the database. A column that the stored version lacks reads as null.
    Raises `InputError` if the database has none of our tables.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        if database.file is None:
            # A trial is read from three tables, which must be seen at one moment. In SQLite they always are.
            self._engine = database.engine(isolation_level="REPEATABLE READ")
        else:
            self._engine = database.engine()
        with self._connect() as connection:
            self._version = stored_version(database, connection)
            if self._version is None:
                raise NoSweepsError(_NO_SWEEPS)
            self._sweep_columns = self._readable_columns(connection, sweeps)
            self._trial_columns = self._readable_columns(connection, trials)
            self._attempt_columns = self._readable_columns(connection, attempts)

    def close(self) -> None:
        """Close the connections to the database."""
        self._engine.dispose()

    def sweep_names(self) -> list[str]:
        """Return the names of all sweeps."""
        return [row.name for row in self._fetch(select(sweeps.c.name))]

    def sweep(self, name: str | None = None) -> StoredSweep:
        """Return the sweep of that name, or else the one launched last. Raises `InputError` if there is none."""
        query = select(*self._sweep_columns).order_by(sweeps.c.launched_at.desc()).limit(1)
        if name is not None:
            query = query.where(sweeps.c.name == name)
        if found := self._fetch(query):
            return StoredSweep.model_validate(found[0]._asdict())
        if names := self.sweep_names():
            raise NoSuchSweepError(f"There is no sweep named {name!r}. {suggest(name, names)}")
        raise NoSweepsError(_NO_SWEEPS)

    def sweeps_launched_as(self, name: str) -> list[StoredSweep]:
        """Return the sweeps that have this name or whose file asked for it, the latest first."""
        return self._fetch_sweeps((sweeps.c.family == name) | (sweeps.c.name == name))[::-1]

    def all_sweeps(self) -> list[StoredSweep]:
        """Return every sweep, the oldest first."""
        return self._fetch_sweeps()

    def open_sweeps(self) -> list[StoredSweep]:
        """Return the sweeps that have not ended, the oldest first."""
        return self._fetch_sweeps(sweeps.c.state.in_(OPEN_STATES))

    def trials(self, sweep_id: int) -> list[StoredTrial]:
        """Return a sweep's trials in order, with their reports and checkpoints."""
        return self._fetch_trials(trials.c.sweep_id == sweep_id)

    def trial_rows(self, sweep_id: int) -> list[TrialRow]:
        """Return a sweep's trials in order, without their reports and checkpoints, which is quicker."""
        return self._fetch_rows(trials.c.sweep_id == sweep_id)

    def trial(self, sweep: StoredSweep, number: int) -> StoredTrial:
        """Return one trial, with its reports and checkpoints. Raises `InputError` if there is no such trial."""
        found = self._fetch_trials(trials.c.sweep_id == sweep.id, trials.c.number == min(number, _MAX_TRIAL_NUMBER))
        if not found:
            raise InputError(f"Sweep {sweep.spec.name} has no trial {number}. `sweep trials` lists them.")
        return found[0]

    def metric_curves(self, sweep_id: int, numbers: Sequence[int]) -> dict[str, dict[int, AttemptCurve]]:
        """Return those trials' curves over all of their attempts, by the metric's name and the trial's number."""
        query = select(curves.c.name, trials.c.number, curves.c.curve).select_from(curves.join(trials))
        query = query.where(trials.c.sweep_id == sweep_id, trials.c.number.in_(numbers)).order_by(curves.c.attempt)
        with self._connect() as connection:
            rows = connection.execute(query).all() if inspect(connection).has_table(curves.name) else []
        found: dict[str, dict[int, AttemptCurve]] = {}
        for name, number, stored in rows:
            curve = AttemptCurve.model_validate(stored)
            by_trial = found.setdefault(name, {})
            by_trial[number] = curve.after(by_trial[number]) if number in by_trial else curve
        return found

    def status(self, name: str | None = None) -> SweepStatus:
        """Return a summary of the sweep of that name, or else of the one launched last."""
        sweep = self.sweep(name)
        query = select(trials.c.state, func.count(), func.sum(trials.c.device_seconds))
        counts = dict.fromkeys(TRIAL_STATES, 0)
        hours_spent = 0.0
        for state, count, total in self._fetch(query.where(trials.c.sweep_id == sweep.id).group_by(trials.c.state)):
            counts[state] = count
            hours_spent += total / 3600

        hours_left = None
        if sweep.state in OPEN_STATES and sweep.spec.ladder:
            hours_left = estimate_ladder_hours_left(sweep.spec, self.trial_rows(sweep.id), sweep.state == "stopping")
        elif sweep.state in OPEN_STATES:
            mean_seconds = self._mean_seconds(sweep, "complete", "pruned")
            whole_seconds = self._mean_seconds(sweep, "complete")
            active = self._active_trials(sweep)
            unstarted = self._count_unstarted(sweep)
            hours_left = estimate_hours_left(sweep.spec, active, mean_seconds, unstarted, hours_spent, whole_seconds)

        leaders = self._leaders(sweep)
        return SweepStatus(
            name=sweep.spec.name,
            state=sweep.state,
            counts=counts,
            best=self._best_trial(sweep, leaders),
            wandb_url=sweep.wandb.url if sweep.wandb else None,
            metric=sweep.spec.objective.name or None,
            run_cap=sweep.spec.trial_limit,
            device_hours=hours_spent,
            device_hours_left=hours_left,
            limit=sweep.ended_by,
            error=sweep.error,
            leaders=leaders,
        )

    def last_attempt_end(self, sweep_id: int) -> float:
        """Return when an attempt of the sweep last ended, in seconds since 1970, or 0 if none has."""
        query = select(func.max(attempts.c.ended_at)).select_from(attempts.join(trials))
        ended_at = self._fetch(query.where(trials.c.sweep_id == sweep_id))[0][0]
        return float(ended_at or 0)

    def attempt_records(self, sweep_id: int) -> list[AttemptRecord]:
        """Return all of a sweep's attempts, in the order in which they started."""
        query = select(trials.c.number.label("trial"), *self._attempt_columns).select_from(attempts.join(trials))
        rows = self._fetch(query.where(trials.c.sweep_id == sweep_id).order_by(attempts.c.started_at))
        return [AttemptRecord.model_validate(row._asdict()) for row in rows]

    def open_attempts(self, sweep_id: int) -> list[StoredAttempt]:
        """Return the sweep's attempts whose leases have not ended."""
        return self._fetch_attempts(
            trials.c.sweep_id == sweep_id, trials.c.state == "running", attempts.c.ending.is_(None)
        )

    def attempt(self, token: str) -> StoredAttempt | None:
        """Return the attempt that has this token, or None if there has been none."""
        found = self._fetch_attempts(attempts.c.token == token)
        return found[0] if found else None

    def census(self) -> dict[str, dict[str, int]]:
        """Count the sweeps and the trials in each state, and the attempts that have had each ending."""
        groupings = {"sweeps": sweeps.c.state, "trials": trials.c.state, "attempts": attempts.c.ending}
        counts = {}
        for name, grouping in groupings.items():
            rows = self._fetch(select(grouping, func.count()).group_by(grouping))
            counts[name] = {value: count for value, count in rows if value}
        return counts

    def _leaders(self, sweep: StoredSweep) -> list[Leader]:
        if sweep.spec.repeat is None:
            return []
        in_sweep = trials.c.sweep_id == sweep.id
        is_repeated = trials.c.number.in_(select(trials.c.repeat_of).where(in_sweep))
        rows = self._fetch_rows(in_sweep, is_repeated | trials.c.repeat_of.is_not(None))
        query = select(trials.c.number, attempts.c.ending).select_from(attempts.join(trials))
        query = query.where(in_sweep, trials.c.state == "failed").order_by(attempts.c.started_at)
        last_endings = dict(self._fetch(query))
        expired = [number for number, ending in last_endings.items() if ending == "expired"]
        return rank_leaders(rows, sweep.spec.objective.sign, expired)

    def _best_trial(self, sweep: StoredSweep, leaders: Sequence[Leader]) -> TrialRecord | None:
        """Return the first leader, or with none the first trial in the order of `leaders.rank_complete`."""
        query = select(*self._trial_columns).where(
            trials.c.sweep_id == sweep.id, trials.c.state == "complete", trials.c.value.is_not(None)
        )
        # An older database lacks these columns, and has no sweep that uses them.
        if leaders:
            query = query.where(trials.c.number == leaders[0].trial)
        if sweep.spec.repeat is not None:
            query = query.where(trials.c.repeat_of.is_(None))
        if sweep.spec.ladder:
            query = query.order_by(trials.c.budget.desc())
        rows = self._fetch(query.order_by(trials.c.value * sweep.spec.objective.sign, trials.c.number).limit(1))
        return TrialRow.model_validate(rows[0]._asdict()).record if rows else None

    def _mean_seconds(self, sweep: StoredSweep, *states: str) -> float | None:
        """Return the mean device time of the sweep's own trials in these states, or None if there are none."""
        query = select(func.avg(trials.c.device_seconds)).where(
            trials.c.sweep_id == sweep.id, trials.c.state.in_(states), trials.c.sampler != "inherited"
        )
        mean: float | None = self._fetch(query)[0][0]
        return mean

    def _active_trials(self, sweep: StoredSweep) -> list[ActiveTrial]:
        query = select(trials.c.params, trials.c.updates, trials.c.device_seconds)
        query = query.where(trials.c.sweep_id == sweep.id, trials.c.state.in_(("queued", "running")))
        return [ActiveTrial(*row) for row in self._fetch(query)]

    def _count_unstarted(self, sweep: StoredSweep) -> int | None:
        """Return how many more trials the sweep will sample, or None if it has no cap."""
        if sweep.state == "stopping":
            return 0
        if sweep.spec.trial_limit is None:
            return None
        query = select(func.count()).where(trials.c.sweep_id == sweep.id, trials.c.sampler.not_in(EXTRA_SAMPLERS))
        sampled: int = self._fetch(query)[0][0]
        return max(0, sweep.spec.trial_limit - sampled)

    def _fetch_sweeps(self, *conditions: ColumnElement[bool]) -> list[StoredSweep]:
        query = select(*self._sweep_columns).where(*conditions).order_by(sweeps.c.id)
        return [StoredSweep.model_validate(row._asdict()) for row in self._fetch(query)]

    def _fetch_rows(self, *conditions: ColumnElement[bool]) -> list[TrialRow]:
        query = select(*self._trial_columns).where(*conditions).order_by(trials.c.number)
        return [TrialRow.model_validate(row._asdict()) for row in self._fetch(query)]

    def _fetch_trials(self, *conditions: ColumnElement[bool]) -> list[StoredTrial]:
        """Return whole trials, with one query for each table however many trials there are."""
        query = select(*self._trial_columns).where(*conditions).order_by(trials.c.number)
        with self._connect() as connection:
            if self._has_json_lists(connection):
                rows = connection.execute(query.add_columns(column("curve", JSON), column("checkpoints", JSON))).all()
                return [StoredTrial.model_validate(row._asdict()) for row in rows]
            rows = connection.execute(query).all()
            checkpoint_columns = self._readable_columns(connection, checkpoints)
            lists = _fetch_reports_and_checkpoints(connection, conditions, checkpoint_columns)
        return [StoredTrial.model_validate(row._asdict() | lists[row.id]) for row in rows]

    def _fetch_attempts(self, *conditions: ColumnElement[bool]) -> list[StoredAttempt]:
        query = select(
            attempts.c.token, sweeps.c.name, trials.c.number, attempts.c.agent, attempts.c.devices, attempts.c.ending
        )
        query = query.select_from(attempts.join(trials).join(sweeps)).where(*conditions)
        return [StoredAttempt(*row) for row in self._fetch(query)]

    def _fetch(self, query: Any) -> Sequence[Any]:
        with self._connect() as connection:
            return connection.execute(query).all()

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        with self.database.used(), self._engine.connect() as connection:
            yield connection

    def _has_json_lists(self, connection: Connection) -> bool:
        """Return whether reports and checkpoints are JSON columns. A controller may have migrated them meanwhile."""
        if self._version not in _VERSIONS_WITH_JSON_LISTS:
            return False
        return stored_version(self.database, connection) in _VERSIONS_WITH_JSON_LISTS

    def _readable_columns(self, connection: Connection, table: Table) -> list[ColumnElement[Any]]:
        """Return the table's current columns, with null in place of each one that this database lacks."""
        if self._version == VERSION:
            return list(table.columns)
        present = {stored["name"] for stored in inspect(connection).get_columns(table.name)}
        return [wanted if wanted.name in present else null().label(wanted.name) for wanted in table.columns]


def _fetch_reports_and_checkpoints(
    connection: Connection, conditions: Sequence[ColumnElement[bool]], checkpoint_columns: Sequence[ColumnElement[Any]]
) -> dict[int, dict[str, Any]]:
    """Return the `curve`, `verdicts` and `checkpoints` of the trials that meet the conditions, by trial id."""
    lists: dict[int, dict[str, Any]] = defaultdict(lambda: {"curve": [], "verdicts": {}, "checkpoints": []})
    trial_ids = select(trials.c.id).where(*conditions)

    report_query = select(reports.c.trial_id, reports.c.step, reports.c.value, reports.c.verdict)
    report_query = report_query.where(reports.c.trial_id.in_(trial_ids)).order_by(reports.c.trial_id, reports.c.step)
    for trial_id, step, value, verdict in connection.execute(report_query):
        lists[trial_id]["curve"].append(value)
        if verdict not in (None, "continue"):
            lists[trial_id]["verdicts"][step] = verdict

    checkpoint_query = select(*checkpoint_columns).where(checkpoints.c.trial_id.in_(trial_ids))
    for row in connection.execute(checkpoint_query.order_by(checkpoints.c.updates)):
        lists[row.trial_id]["checkpoints"].append(row._asdict())
    return lists
