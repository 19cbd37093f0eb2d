"""Opens, fills and closes the W&B run of a trial's session."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from isosweep.protocol.records import Cause, TrialRecord
from isosweep.tracking import run_layout, wandb_client
from isosweep.tracking.history import Entry, History, row_entry
from isosweep.tracking.wandb_exporter import WandbExporter
from isosweep.trial.messages import Job


class SessionRun:
    """Holds an attempt's W&B run, which only rank zero opens, and its history, which is written in `history_dir`."""

    def __init__(self, job: Job, history_dir: Path | None, is_rank_zero: bool) -> None:
        assert job.tracking is not None, "a job that trains has a run"
        self._job = job
        self._run_info = job.tracking
        self.history = History(history_dir if is_rank_zero else None, job.tracking.attempt)
        self.fields: dict[str, Any] = {"git_commit": job.tracking.commit}
        """The fields that describe the attempt in its run. `describe` adds to them."""
        self._exporter: WandbExporter | None = None
        self._may_open = is_rank_zero

    @property
    def wandb_run(self) -> Any:
        """The `wandb.Run` that the session has opened, or None."""
        return None if self._exporter is None else self._exporter.run

    def open(self) -> None:
        """Open the trial's W&B run, unless that has been done or the program opens it itself."""
        if not self._may_open:
            return
        self._may_open = False
        sweep = self._job.sweep
        names = {"name": run_layout.run_name(sweep, self._job.number), "group": os.environ.get("WANDB_RUN_GROUP")}
        config = run_layout.run_config(sweep, self._job.params)
        arguments = {**wandb_client.run_project(sweep, self._run_info), **names, "config": config}
        self._exporter = WandbExporter.open_live(arguments, self._run_info, self._job.folder)
        self._track({"open": {**names, "commit": self._run_info.commit, "folder": self._exporter.offline_folder}})
        self._track(run_layout.fields_entry(sweep, self.fields))
        if tags := run_layout.run_tags(self._run_info.attempt):
            self._track({"tags": tags})
        for entry in run_layout.axis_entries(sweep):
            self._track(entry)
        self._exporter.catch_up(self.history.take_missing_rows)

    def hand_over(self) -> None:
        """Close the session's run for good, since the program is about to open it itself."""
        self.close()
        self._may_open = False

    def describe(self, fields: Mapping[str, Any]) -> None:
        """Add fields that describe the attempt to its W&B run, now or when that is opened."""
        self.fields.update(fields)
        self._track(run_layout.fields_entry(self._job.sweep, fields))

    def add_row(self, values: Mapping[str, Any], updates: int) -> None:
        """Add a row to the run, at that number of updates."""
        self.open()
        row = run_layout.row_with_axes(self._job.sweep, values, updates)
        self._track(row_entry(row | self.history.number_next_row()))

    def _track(self, entry: Entry) -> None:
        if self._exporter is not None:
            self.history.append(entry)
            self._exporter.apply(entry)

    def close(self, trial: TrialRecord | None = None, cause: Cause | None = None) -> None:
        """Close the run. `trial` is its record, or None if the attempt was cut short."""
        exporter = self._exporter
        if exporter is None:
            return
        self._exporter = None
        if trial is None:
            exporter.finish(has_failed=True)
        else:
            exporter.finish(trial.state == "failed", run_layout.final_entries(self._job.sweep, trial, cause))
