"""Brings an ended trial's W&B run up to date with the histories of its attempts, for `sweep sync`."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import wandb

from isosweep import _compat
from isosweep.errors import SweepError
from isosweep.protocol.operator_api import SyncEntry
from isosweep.protocol.records import WandbSweep
from isosweep.script.wandb_init import reason_of
from isosweep.settings import redacted
from isosweep.sweepfile.schema import Sweep
from isosweep.tracking import history, run_layout
from isosweep.tracking.history import Entry, row_counter_key
from isosweep.tracking.wandb_exporter import WandbExporter


class TrialSync:
    """Gives a `WandbExporter` the entries of one trial that W&B lacks.

    `read_history` takes the number of an attempt, and yields its entries.
    """

    def __init__(
        self, sweep: Sweep, wandb_sweep: WandbSweep, target: SyncEntry, read_history: Callable[[int], Iterator[Entry]]
    ) -> None:
        self._sweep = sweep
        self._wandb_sweep = wandb_sweep
        self._run_id = target.run_id
        self._trial = target.trial
        self._cause = target.cause
        self._read_history = read_history
        self._attempts = range(1, self._trial.attempts + 1)
        self._merged = _MergedEntries(config=run_layout.run_config(sweep, self._trial.params))
        for attempt in self._attempts:
            for entry in read_history(attempt):
                self._merged.add(attempt, entry)

    def run(self) -> bool:
        """Update the run, and return whether anything was missing. Raises `SweepError` if W&B does not take it."""
        try:
            return self._sync()
        except SweepError:
            raise
        except Exception as error:  # When its own process dies, the client raises errors of several kinds.
            reason = redacted(reason_of(error))
            raise SweepError(f"W&B did not take trial {self._trial.number} ({reason}).") from None

    def _sync(self) -> bool:
        has_failed = self._trial.state == "failed"
        exporter = self._open()
        rows_present = {attempt: _rows_present(exporter, attempt) for attempt in self._attempts}
        was_missing = not self._has_value_and_tags(exporter.run)
        row_counters = {}
        for attempt in self._attempts:  # They go in order, so that the run's rows are in order too.
            offline_folders = [] if rows_present[attempt] else self._unsent_folders(attempt)
            if offline_folders:
                exporter.finish(has_failed)  # Opening it put the run in the sweep, which an offline run cannot ask for.
                self._upload(offline_folders)
                exporter = self._open()
                rows_present[attempt] = _rows_present(exporter, attempt)
                was_missing = True
            self._define_metrics(exporter)
            counter_key = row_counter_key(attempt)
            last_row = exporter.apply_missing_rows(self._read_history(attempt), counter_key, rows_present[attempt])
            if last_row != rows_present[attempt]:
                was_missing = True
            if last_row:
                row_counters[counter_key] = last_row
        exporter.apply({"summary": self._merged.summary | row_counters})
        exporter.apply({"tags": self._merged.tags})
        exporter.finish(has_failed, run_layout.final_entries(self._sweep, self._trial, self._cause))
        return was_missing

    def _open(self) -> WandbExporter:
        opened = self._merged.opened
        arguments = {key: opened.get(key) or None for key in ("group", "job_type", "notes")}
        arguments["name"] = opened.get("name") or run_layout.run_name(self._sweep, self._trial.number)
        arguments["config"] = self._merged.config
        return WandbExporter.open_for_sync(arguments, self._run_id, self._wandb_sweep, opened.get("commit"))

    def _has_value_and_tags(self, run: Any) -> bool:
        """Return whether W&B already had the run, with the trial's value and all of its tags."""
        trial = self._trial
        if not run.resumed:
            return False
        if trial.value is not None and run.summary.get(self._sweep.objective.name) != trial.value:
            return False
        tags = self._merged.tags + run_layout.run_tags(trial.attempts, trial.state, self._cause)
        return set(tags) <= set(run.tags)

    def _define_metrics(self, exporter: WandbExporter) -> None:
        for definition in self._merged.definitions:
            with suppress(TypeError, ValueError, wandb.Error):  # The program may have had another version of wandb.
                exporter.apply({"define": definition})

    def _unsent_folders(self, attempt: int) -> list[Path]:
        """Return the attempt's offline runs that are on this machine. They hold media and system metrics too."""
        folders = self._merged.offline_folders.get(attempt, [])
        return [folder for folder in folders if _compat.is_unsynced_wandb_run(folder, self._run_id)]

    def _upload(self, folders: list[Path]) -> None:
        """Run `wandb sync` on offline runs. The history's rows make up for whatever it fails to send."""
        command = [sys.executable, "-P", "-m", "wandb", "sync", f"--project={self._wandb_sweep.project}"]
        if self._wandb_sweep.entity:
            command.append(f"--entity={self._wandb_sweep.entity}")
        command += ["--", *map(str, folders)]
        environment = dict(os.environ)
        environment.pop("WANDB_SERVICE", None)  # It gets a W&B process of its own, since it may crash that process.
        subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=environment, check=False)


@dataclass
class _MergedEntries:
    """Holds all that a trial's histories say, apart from their rows. A later entry overrides an earlier one."""

    opened: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    definitions: list[dict[str, Any]] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    offline_folders: dict[int, list[Path]] = field(default_factory=dict)
    """The folders of each attempt's offline runs."""

    def add(self, attempt: int, entry: Entry) -> None:
        """Merge in one entry of that attempt."""
        self.opened |= entry.get("open", {})
        self.config |= entry.get("config", {})
        self.summary |= entry.get("summary", {})
        self.tags += entry.get("tags", [])
        if "define" in entry and entry["define"] not in self.definitions:
            self.definitions.append(entry["define"])
        if folder := history.offline_folder(entry):
            self.offline_folders.setdefault(attempt, []).append(Path(folder))


def _rows_present(exporter: WandbExporter, attempt: int) -> int:
    """Return how many of the attempt's rows the run has."""
    return int(exporter.run.summary.get(row_counter_key(attempt)) or 0)
