"""A trial's W&B run, where no program keeps one of its own."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb

from isosweep.protocol.agents import Cause, Tracking
from isosweep.protocol.records import TrialRecord
from isosweep.script.starting import start, tear_down
from isosweep.script.steps import add_missing_rows
from isosweep.sweepfile.schema import Params, Sweep
from isosweep.tracking import labels
from isosweep.tracking.cutoff import Cutoff
from isosweep.tracking.history import History
from isosweep.tracking.login import DISABLED, forget_other_runs, why_offline

log = logging.getLogger("isosweep")

_UPDATES, _DATA = "trainer/global_step", "trainer/data_seen"


class Run:
    def __init__(
        self, sweep: Sweep, number: int, params: Params, tracking: Tracking, folder: Path, history: History
    ) -> None:
        self._sweep, self._metric, self._history = sweep, sweep.objective.name, history
        self._run: Any = None
        forget_other_runs()
        about = {"name": labels.name(sweep, number), "group": os.environ.get("WANDB_RUN_GROUP")}
        arguments = {
            **labels.place(sweep, tracking),
            **about,
            "id": tracking.run_id,
            "config": labels.config(sweep, params),
            "dir": os.environ.get("WANDB_DIR") or folder,
        }
        with self._tolerated():
            self._run = _start(arguments, tracking)
        is_offline = self._run is not None and self._run.offline
        kept = {"commit": tracking.commit, "folder": self._run.settings.sync_dir if is_offline else None}
        history.add(open=about | kept)
        self.configure({"git_commit": tracking.commit})
        self._tag(labels.tags(tracking.attempt))
        self._define(name=_UPDATES)
        self._define(name="*", step_metric=_UPDATES)
        self._define(name="by_data_seen/*", step_metric=_DATA, summary="none")
        if self._metric:
            # W&B would copy each logged value to the summary, also from an attempt that has lost its lease.
            self._define(name=self._metric, step_metric=_UPDATES, summary="none")
        self._catch_up()

    @property
    def client(self) -> Any:
        """The `wandb.Run`; None if W&B is disabled or has failed."""
        return self._run

    def configure(self, values: Mapping[str, Any]) -> None:
        """For a program they go in the summary, since it may pass its whole config on as arguments."""
        values = labels.ours(self._sweep, values)
        self._history.add(**{"config" if self._sweep.recipe else "summary": values})
        with self._tolerated():
            if self._run is not None and self._sweep.recipe:
                self._run.config.update(values, allow_val_change=True)
            elif self._run is not None:
                self._run.summary.update(values)

    def log(self, values: Mapping[str, Any], update: int) -> None:
        """W&B draws a key against one axis, so the objective and the loss get a second key for the second."""
        names = [name for name in (self._metric, "trainer/loss") if name in values and _DATA in values]
        row = {**values, _UPDATES: update, **{f"by_data_seen/{name}": values[name] for name in names}}
        row |= self._history.log(row)
        with self._tolerated():
            if self._run is not None:
                self._run.log(row)

    def finish(self, outcome: TrialRecord | None, cause: Cause | None = None) -> None:
        """`outcome` is what the controller accepted; None if the trial will be run again."""
        if self._run is None:
            return
        cutoff = None if self._run.offline else Cutoff()
        with self._tolerated():
            if outcome is not None:
                conclude(self._run, self._sweep, outcome, cause)
            self._run.finish(exit_code=int(outcome is None or outcome.state == "failed"))
        tear_down(wandb)
        self._run = None
        if cutoff is not None:
            cutoff.cancel()

    def _catch_up(self) -> None:
        """Log the rows that the previous attempt had no time to send."""
        with self._tolerated():
            if self._run is not None and self._run.resumed:
                missing = self._history.missing_rows(dict(self._run.summary))
                if missing:
                    add_missing_rows(self._run, self._run.log, **missing)

    def _define(self, **definition: str) -> None:
        self._history.add(define=definition)
        with self._tolerated():
            if self._run is not None:
                self._run.define_metric(**definition)

    def _tag(self, tags: list[str]) -> None:
        with self._tolerated():
            if self._run is not None and tags:
                self._run.tags = tuple(dict.fromkeys((*self._run.tags, *tags)))

    @contextmanager
    def _tolerated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # when its own process dies, the client raises errors of several kinds
            log.warning("W&B failed (%s). Trials go on, and `sweep sync` mends their runs.", type(error).__name__)
            self._run = None


def conclude(run: Any, sweep: Sweep, trial: TrialRecord, cause: Cause | None) -> None:
    """Give the run its trial's state, value and tags."""
    run.summary.update(labels.ours(sweep, {"state": trial.state}))
    if trial.value is not None:
        run.summary[sweep.objective.name] = trial.value
    run.tags = tuple(dict.fromkeys((*run.tags, *labels.tags(trial.attempts, trial.state, cause))))


def _start(arguments: dict[str, Any], tracking: Tracking) -> Any:
    if (reason := why_offline()) == DISABLED:
        return None
    if reason:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        log.info("W&B is offline: %s.", reason)
        log.info("Offline runs are kept in %s.", Path(arguments["dir"]) / "wandb")
    settings = {"sweep_id": tracking.sweep_id, "git_commit": tracking.commit, "silent": True, "console": "off"}
    ours = {"resume": "allow", "mode": "offline" if reason else "online", "settings": settings}
    return start(wandb, wandb.init, arguments | ours, lambda line: log.warning("%s", line))
