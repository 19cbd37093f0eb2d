"""Defines `isosweep.load`, and the sweep that it and `isosweep.launch` return."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from isosweep.analysis.formatting import sanitize
from isosweep.analysis.wording import describe_sweep
from isosweep.errors import SweepError
from isosweep.operations.follow import SweepFollower
from isosweep.operations.results import open_results, require_best
from isosweep.protocol.records import OPEN_STATES, SweepStatus, TrialRecord
from isosweep.python import display

if TYPE_CHECKING:
    import optuna
    import pandas

    from isosweep.analysis.budget_trend import BudgetRecommendation
    from isosweep.analysis.recommend import Recommendation

_RESTART_SECONDS = 30
"""How long to wait for a controller that has stopped answering."""


def load(name: str | None = None, db: str | Path | None = None) -> "Sweep":
    """Return the sweep of that name, or else the latest, whether it is running or has ended.

    It is found as the commands find it: in `db`, at SWEEP_URL, or in the state folder.
    """
    database = None if db is None else str(db)
    return Sweep(SweepFollower(open_results(database).status(name).name, database))


class Sweep:
    """Reads one sweep's present state and results. In a notebook, it displays as its progress or its report."""

    def __init__(self, follower: SweepFollower) -> None:
        self._follower = follower
        self._source = follower.source
        self.name = follower.name

    def status(self) -> SweepStatus:
        """Return the fields of `sweep status --json`, such as `state` and `counts`."""
        return self._source.status(self.name)

    def trials(self) -> list[TrialRecord]:
        """Return all trials in order. Their fields are those of `sweep trials --json`, such as `value`."""
        return self._source.trials(self.name)

    def best(self) -> TrialRecord:
        """Return the trial that `sweep best` shows. Raises `SweepError` if none has completed with a value."""
        return require_best(self.status())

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
        with display.open_progress(self._source.sync_manifest(self.name).sweep) as show:
            seconds = math.inf if timeout is None else timeout
            status = self._follower.follow(show, timeout=seconds, max_silence=_RESTART_SECONDS)
        if status.needs_user:
            raise SweepError(status.error)
        return self

    def __repr__(self) -> str:
        return f"<{sanitize(describe_sweep(self.status()))}>"

    def _repr_html_(self) -> str:
        return display.sweep_html(self._source, self.name)

    def _ipython_display_(self) -> None:
        """Show the report, or the progress, which a thread keeps up to date and in the end replaces with the report."""
        follow = partial(replace(self._follower, agents=()).follow, max_silence=_RESTART_SECONDS)
        is_open = self.status().state in OPEN_STATES
        display.show_sweep(self, self._source.sync_manifest(self.name).sweep, follow if is_open else None)
