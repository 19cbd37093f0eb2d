"""Defines `isosweep.load`, and the sweep that it and `isosweep.launch` return."""

import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from isosweep.cli import output
from isosweep.client.connection import Unreachable
from isosweep.errors import SweepError
from isosweep.operations.background import BackgroundCommand, raise_if_all_failed
from isosweep.operations.results import find_controller, open_results
from isosweep.protocol.operator_api import Feed
from isosweep.protocol.records import OPEN_STATES, SweepStatus, TrialRecord
from isosweep.python import display
from isosweep.settings import Settings

if TYPE_CHECKING:
    import optuna
    import pandas

    from isosweep.analysis.budget_trend import BudgetRecommendation
    from isosweep.analysis.recommend import Recommendation

_POLL_SECONDS = 1
_PAUSE_SECONDS = 0.2
_RESTART_SECONDS = 30
"""How long to wait for a controller that has stopped answering."""


def load(name: str | None = None, db: str | Path | None = None) -> "Sweep":
    """Return the sweep of that name, or else the latest, whether it is running or has ended.

    It is found as the commands find it: in `db`, at SWEEP_URL, or in the state folder.
    """
    return Sweep(name, None if db is None else str(db))


class Sweep:
    """Reads one sweep. Each call gives what is true at that moment. A notebook shows its progress or its report."""

    def __init__(
        self, name: str | None, database: str | None, agents: Sequence[BackgroundCommand] = (), cursor: int = 0
    ) -> None:
        self._source = open_results(database)
        self._settings = Settings.load()
        self._database = database
        self.name = self._source.status(name).name
        self._agents = agents
        """Those that `launch` has started for it."""
        self._cursor = cursor
        """The place in the sweep's events as far as which they have been shown."""

    def status(self) -> SweepStatus:
        """Return the fields of `sweep status --json`, such as `state` and `counts`."""
        return self._source.status(self.name)

    def trials(self) -> list[TrialRecord]:
        """Return all trials, by number. Their fields are those of `sweep trials --json`, such as `value`."""
        return self._source.trials(self.name)

    def best(self) -> TrialRecord:
        """Return the trial that `sweep best` shows. Raises `SweepError` if none has completed with a value."""
        status = self.status()
        if status.best is None:
            raise SweepError(f"No trial has completed with a value. {output.describe_sweep(status)}")
        return status.best

    def dataframe(self) -> "pandas.DataFrame":
        """Return a row for each trial, with the columns of `sweep trials --csv`."""
        import pandas

        from isosweep.analysis.exports import as_table

        headings, rows = as_table(self.trials())
        return pandas.DataFrame(rows, columns=headings).astype({"value": float})

    def study(self) -> "optuna.Study":
        """Return a copy of the sweep's Optuna study, in memory. Changing it changes nothing in the sweep."""
        from isosweep.search.study import study_in_memory

        history = self._source.sweep_history(self.name)
        return study_in_memory(history.sweep, history.trials)

    def recommend(
        self,
        *,
        budget: float | None = None,
        batch: float | None = None,
        batch_name: str | None = None,
        lr_name: str | None = None,
        budget_name: str | None = None,
    ) -> "Recommendation | BudgetRecommendation":
        """Return the fields of `sweep recommend --json`: a batch and a rate for a budget, or a rate for a batch."""
        from isosweep.analysis.advice import recommend
        from isosweep.analysis.params import BatchAndLrParams

        history = self._source.sweep_history(self.name)
        params = BatchAndLrParams.find(history.sweep, batch_name, lr_name, budget_name)
        return recommend(params, history.trials, budget, batch)

    def wait(self, timeout: float | None = None) -> Self:
        """Show progress until the sweep has ended, and return it. An interrupt leaves it running.

        Raises `TimeoutError` after `timeout` seconds, and `SweepError` if the sweep fails or has no controller.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        view = display.open_view(self._source.sync_manifest(self.name).sweep)
        for feed in self._feeds():
            view.update(feed)
            self._cursor = feed.cursor
            if feed.status.needs_user:
                raise SweepError(feed.status.error)
            if feed.status.state in OPEN_STATES:
                raise_if_all_failed(self._agents)
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"Sweep {self.name} has not ended after {timeout:g} s. It goes on.")
        return self

    def __repr__(self) -> str:
        return f"<{output.sanitize(output.describe_sweep(self.status()))}>"

    def _repr_html_(self) -> str:
        return display.sweep_html(self._source.sweep_history(self.name))

    def _ipython_display_(self) -> None:
        """Show the report, or the progress, which a thread keeps up to date and in the end replaces with the report."""
        feeds = self._feeds() if self.status().state in OPEN_STATES else None
        display.show_sweep(self, self._source.sync_manifest(self.name).sweep, feeds)

    def _feeds(self) -> Iterator[Feed]:
        """Yield the sweep's news about once a second, ending with those in which it has ended."""
        heard_at = time.monotonic()
        cursor = self._cursor
        client = None
        while True:
            try:
                client = client or find_controller(self._settings, self._database)
                feed = client.feed(self.name, cursor, _POLL_SECONDS) if client else None
            except Unreachable:
                feed = None
            if feed is None:
                feed = self._feed_without_controller(cursor, time.monotonic() - heard_at)
            else:
                heard_at = time.monotonic()
            if feed is not None:
                yield feed
                if feed.status.state not in OPEN_STATES:
                    return
                cursor = feed.cursor
            time.sleep(_PAUSE_SECONDS)

    def _feed_without_controller(self, cursor: int, silent_seconds: float) -> Feed | None:
        """Return what the database says, or None if there is none here. Raises `SweepError` after too long a wait."""
        try:
            status = self.status()
        except Unreachable:
            if silent_seconds > _RESTART_SECONDS:
                raise
            return None
        if status.state in OPEN_STATES and silent_seconds > _RESTART_SECONDS:
            raise SweepError(f"Sweep {self.name} has not ended, but no controller is running. Launch it again.")
        return Feed(events=[], cursor=cursor, status=status, active=[])
