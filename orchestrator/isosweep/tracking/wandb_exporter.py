"""A trial's W&B run, where no program keeps one of its own.

Bringing one ended trial's W&B run up to our own record of it.
"""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import wandb

from isosweep.errors import SweepError
from isosweep.protocol.agent_api import Cause, WandbRunInfo
from isosweep.protocol.operator_api import SyncEntry
from isosweep.protocol.records import TrialRecord, WandbSweep
from isosweep.script.wandb_init import reason_of, start, tear_down
from isosweep.script.wandb_steps import add_missing_rows
from isosweep.settings import redacted
from isosweep.sweepfile.schema import Params, Sweep
from isosweep.tracking import wandb_client
from isosweep.tracking.history import History, row_counter_key
from isosweep.tracking.wandb_client import DISABLED, FinishTimeout, forget_other_runs, why_offline

log = logging.getLogger("isosweep")

_UPDATES, _DATA = "trainer/global_step", "trainer/data_seen"
Entries = Callable[[int], Iterator[dict[str, Any]]]
"""An attempt's history, from its number."""

_OPEN_SECONDS, _FINISH_SECONDS = 20, 120
_AS_IT_WAS = {"x_disable_meta": True, "x_disable_stats": True, "x_save_requirements": False, "disable_code": True}
"""Nothing of this machine's replaces what the run has from the one that it ran on."""


class Run:
    def __init__(
        self, sweep: Sweep, number: int, params: Params, tracking: WandbRunInfo, folder: Path, history: History
    ) -> None:
        self._sweep, self._metric, self._history = sweep, sweep.objective.name, history
        self._run: Any = None
        forget_other_runs()
        about = {"name": wandb_client.run_name(sweep, number), "group": os.environ.get("WANDB_RUN_GROUP")}
        arguments = {
            **wandb_client.run_project(sweep, tracking),
            **about,
            "id": tracking.run_id,
            "config": wandb_client.run_config(sweep, params),
            "dir": os.environ.get("WANDB_DIR") or folder,
        }
        with self._tolerated():
            self._run = _start(arguments, tracking)
        is_offline = self._run is not None and self._run.offline
        kept = {"commit": tracking.commit, "folder": self._run.settings.sync_dir if is_offline else None}
        history.add(open=about | kept)
        self.configure({"git_commit": tracking.commit})
        self._tag(wandb_client.run_tags(tracking.attempt))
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
        values = wandb_client.sweep_config(self._sweep, values)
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
        cutoff = None if self._run.offline else FinishTimeout()
        with self._tolerated():
            if outcome is not None:
                write_final_state(self._run, self._sweep, outcome, cause)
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


def write_final_state(run: Any, sweep: Sweep, trial: TrialRecord, cause: Cause | None) -> None:
    """Give the run its trial's state, value and tags."""
    run.summary.update(wandb_client.sweep_config(sweep, {"state": trial.state}))
    if trial.value is not None:
        run.summary[sweep.objective.name] = trial.value
    run.tags = tuple(dict.fromkeys((*run.tags, *wandb_client.run_tags(trial.attempts, trial.state, cause))))


def _start(arguments: dict[str, Any], tracking: WandbRunInfo) -> Any:
    if (reason := why_offline()) == DISABLED:
        return None
    if reason:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        log.info("W&B is offline: %s.", reason)
        log.info("Offline runs are kept in %s.", Path(arguments["dir"]) / "wandb")
    settings = {"sweep_id": tracking.sweep_id, "git_commit": tracking.commit, "silent": True, "console": "off"}
    ours = {"resume": "allow", "mode": "offline" if reason else "online", "settings": settings}
    return start(wandb, wandb.init, arguments | ours, lambda line: log.warning("%s", line))


@dataclass
class _Record:
    """All of the attempts' histories, but for their rows."""

    about: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    definitions: list[dict[str, Any]] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    folders: list[tuple[int, Path]] = field(default_factory=list)

    def add(self, attempt: int, entry: dict[str, Any]) -> None:
        self.about |= entry.get("open", {})
        self.config |= entry.get("config", {})
        self.summary |= entry.get("summary", {})
        self.tags += entry.get("tags", [])
        if "define" in entry and entry["define"] not in self.definitions:
            self.definitions.append(entry["define"])
        if folder := entry.get("open", {}).get("folder"):
            self.folders.append((attempt, Path(folder)))


class Delivery:
    def __init__(self, sweep: Sweep, mirror: WandbSweep, entry: SyncEntry, entries: Entries) -> None:
        self._sweep, self._mirror, self._entry, self._entries = sweep, mirror, entry, entries
        self._attempts = range(1, entry.trial.attempts + 1)
        self._record = _Record(config=wandb_client.run_config(sweep, entry.trial.params))
        for attempt in self._attempts:
            for line in entries(attempt):
                self._record.add(attempt, line)

    def run(self) -> bool:
        """Returns whether anything was missing."""
        try:
            return self._deliver()
        except SweepError:
            raise
        except Exception as error:  # when its own process dies, the client raises errors of several kinds
            reason = redacted(reason_of(error))
            raise SweepError(f"W&B did not take trial {self._entry.trial.number} ({reason}).") from None

    def _deliver(self) -> bool:
        trial, metric, run = self._entry.trial, self._sweep.objective.name, self._open()
        marks, tags = self._marks(run), set(run.tags)
        was_whole = run.resumed and (trial.value is None or run.summary.get(metric) == trial.value)
        was_missing = False
        for attempt in self._attempts:  # in order, so that the run's rows are too
            if not marks[attempt] and (folders := self._unsent_folders(attempt)):
                self._finish(run)  # it is in the sweep now, which an offline run cannot ask for
                self._upload(folders)
                run = self._open()
                marks[attempt], was_missing = self._marks(run)[attempt], True
            self._define_metrics(run)
            last = add_missing_rows(run, run.log, self._entries(attempt), row_counter_key(attempt), marks[attempt])
            was_missing = was_missing or last != marks[attempt]
            marks[attempt] = last
        run.summary.update(
            self._record.summary | {row_counter_key(attempt): mark for attempt, mark in marks.items() if mark}
        )
        run.tags = tuple(dict.fromkeys((*run.tags, *self._record.tags)))
        write_final_state(run, self._sweep, trial, self._entry.cause)
        was_whole = was_whole and set(run.tags) == tags
        self._finish(run)
        return was_missing or not was_whole

    def _define_metrics(self, run: Any) -> None:
        for definition in self._record.definitions:
            with suppress(TypeError, ValueError, wandb.Error):
                run.define_metric(**definition)

    def _open(self) -> Any:
        mirror, about = self._mirror, self._record.about
        limits = {"init_timeout": _OPEN_SECONDS, "finish_timeout": _FINISH_SECONDS, "finish_timeout_raises": True}
        quiet = {"silent": True, "console": "off", "disable_git": True}
        return wandb.init(
            entity=mirror.entity,
            project=mirror.project,
            id=self._entry.run_id,
            name=about.get("name") or wandb_client.run_name(self._sweep, self._entry.trial.number),
            **{key: about.get(key) or None for key in ("group", "job_type", "notes")},
            config=self._record.config,
            resume="allow",
            mode="online",
            settings={"sweep_id": mirror.sweep_id, "git_commit": about.get("commit"), **limits, **quiet, **_AS_IT_WAS},
        )

    def _finish(self, run: Any) -> None:
        run.finish(exit_code=int(self._entry.trial.state == "failed"))

    def _marks(self, run: Any) -> dict[int, int]:
        return {attempt: int(run.summary.get(row_counter_key(attempt)) or 0) for attempt in self._attempts}

    def _unsent_folders(self, attempt: int) -> list[Path]:
        return [path for number, path in self._record.folders if number == attempt and self._is_unsent(path)]

    def _is_unsent(self, folder: Path) -> bool:
        """Whether this machine has that offline run of this trial's. It holds media and system metrics too."""
        file = folder / f"run-{self._entry.run_id}.wandb"
        return os.access(file, os.R_OK) and not file.with_suffix(".wandb.synced").exists()

    def _upload(self, folders: list[Path]) -> None:
        """Whatever this fails to send, our own rows make up for."""
        place = [f"--project={self._mirror.project}", *[f"--entity={self._mirror.entity}"] * bool(self._mirror.entity)]
        command = [sys.executable, "-P", "-m", "wandb", "sync", *place, "--", *map(str, folders)]
        apart = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}  # it may crash that
        subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=apart, check=False)
