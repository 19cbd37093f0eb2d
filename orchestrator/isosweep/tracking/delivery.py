"""Bringing one ended trial's W&B run up to our own record of it."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import wandb

from isosweep.errors import SweepError
from isosweep.protocol.operators import LedgerEntry
from isosweep.protocol.records import Mirror
from isosweep.redaction import redacted
from isosweep.script.starting import reason_of
from isosweep.script.steps import add_missing_rows
from isosweep.sweepfile.schema import Sweep
from isosweep.tracking import labels
from isosweep.tracking.history import mark_of
from isosweep.tracking.run import conclude

Entries = Callable[[int], Iterator[dict[str, Any]]]
"""An attempt's history, from its number."""

_OPEN_SECONDS, _FINISH_SECONDS = 20, 120
_AS_IT_WAS = {"x_disable_meta": True, "x_disable_stats": True, "x_save_requirements": False, "disable_code": True}
"""Nothing of this machine's replaces what the run has from the one that it ran on."""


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
    def __init__(self, sweep: Sweep, mirror: Mirror, entry: LedgerEntry, entries: Entries) -> None:
        self._sweep, self._mirror, self._entry, self._entries = sweep, mirror, entry, entries
        self._attempts = range(1, entry.trial.attempts + 1)
        self._record = _Record(config=labels.config(sweep, entry.trial.params))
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
            last = add_missing_rows(run, run.log, self._entries(attempt), mark_of(attempt), marks[attempt])
            was_missing = was_missing or last != marks[attempt]
            marks[attempt] = last
        run.summary.update(self._record.summary | {mark_of(attempt): mark for attempt, mark in marks.items() if mark})
        run.tags = tuple(dict.fromkeys((*run.tags, *self._record.tags)))
        conclude(run, self._sweep, trial, self._entry.cause)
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
            name=about.get("name") or labels.name(self._sweep, self._entry.trial.number),
            **{key: about.get(key) or None for key in ("group", "job_type", "notes")},
            config=self._record.config,
            resume="allow",
            mode="online",
            settings={"sweep_id": mirror.sweep_id, "git_commit": about.get("commit"), **limits, **quiet, **_AS_IT_WAS},
        )

    def _finish(self, run: Any) -> None:
        run.finish(exit_code=int(self._entry.trial.state == "failed"))

    def _marks(self, run: Any) -> dict[int, int]:
        return {attempt: int(run.summary.get(mark_of(attempt)) or 0) for attempt in self._attempts}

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
