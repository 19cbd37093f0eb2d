"""Implements `Session` over the socket, for one call to `fit` in a program."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import isobatch
from isosweep.script import connection, remote_session


class FitSession:
    """Stands in for the trial's session during one call to `fit`. `script.session.Session` describes its methods.

    Checkpoints go inside SWEEP_CHECKPOINT_DIR, which the trial saves when it changes. Of a program's several calls to
    `fit`, the one that was cut short resumes, and the earlier ones run again.
    """

    def __init__(self, trainer: Any, fit_index: int, commits_rows: bool) -> None:
        """`fit_index` counts this process's earlier calls. Of `trainer`, only its step and its rank are read."""
        info = connection.trial_info()
        self._trainer = trainer
        self._commits_rows = commits_rows
        self.checkpoint_every: float = info["checkpoint_every"]
        self.failed_modes: Sequence[str] = info["failed_modes"]
        self.after_save: Callable[[], None] = lambda: None
        """Called on rank 0 after each checkpoint is written, to add files that must travel with it."""
        is_rank_zero = connection.is_rank_zero() and trainer.is_global_zero  # Under srun, only the trainer knows yet.
        caller = {"pid": os.getpid(), "index": fit_index, "is_rank_zero": is_rank_zero}
        self.number: int = connection.call_trial_from_any_rank("fitting", **caller).get("number", fit_index)
        """How many calls to `fit` the program has made before, in this process and in earlier ones."""
        self.folder = Path(info["trainer_folder"])
        self._file = connection.fit_checkpoint(self.folder, self.number)
        self.resume_from = self._file if self._file.exists() else None
        saved_numbers = [int(file.stem.removeprefix("fit")) for file in self.folder.glob("fit*.ckpt")]
        self._has_later_checkpoint = any(number > self.number for number in saved_numbers)
        self._trial_state: dict[str, Any] = {}
        self._is_saving = False
        self._is_audited = False

    @property
    def progress(self) -> int:
        updates: int = self._trainer.global_step
        return updates

    def report(self, values: Mapping[str, Any]) -> None:
        remote_session.session.report(values, commit=self._commits_rows)

    def report_plan(self, plan: str, fields: dict[str, Any]) -> None:
        connection.call_trial("plan", plan=plan, fields=fields)

    def set_audited(self, is_audited: bool) -> None:
        """Keep this for `stop_request` to send. An audit of this `fit` says nothing of a later one's checkpoint."""
        self._is_audited = is_audited and not self._has_later_checkpoint

    def roll_back(self, failed_modes: Sequence[str], cause: str, to_start: bool) -> None:
        connection.call_trial("audit_failed", failed_modes=list(failed_modes), cause=cause, to_start=to_start)

    def start_again(self, cause: str) -> None:
        connection.call_trial("resume_failed", cause=cause)

    def report_resume(self, inexact_because: Sequence[str]) -> None:
        connection.call_trial("has_resumed", updates=self.progress, inexact_because=list(inexact_because))

    def report_time_limit(self) -> None:
        connection.call_trial("out_of_time")

    def forbid_pause(self, cause: str) -> None:
        connection.call_trial("cannot_pause", cause=cause)

    def begin_pause(self) -> None:
        connection.call_trial("pausing")

    def stop_request(self) -> str | None:
        reply = connection.call_trial("training", updates=self.progress, is_audited=self._is_audited)
        self._trial_state = reply.get("state", {})
        return reply.get("stop")

    def save_checkpoint(self, write: Callable[[Path], None]) -> bool:
        if self._has_later_checkpoint:
            return True
        connection.call_trial("saving")
        has_saved = False
        try:
            has_saved = self._write_files(write)
        finally:
            connection.call_trial("saved", has_failed=not has_saved)
        return has_saved

    def end_training(self, write: Callable[[Path], None]) -> None:
        """Send the last number of updates. `weights_recorder` saves the weights."""
        connection.call_trial("training", updates=self.progress, is_finished=True)

    def state_dict(self) -> dict[str, Any]:
        """Return nothing for the checkpoints that the program saves itself, so that they load outside a sweep."""
        return self._trial_state if self._is_saving else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        connection.call_trial("resumed", state=state)
        remote_session.session.has_logged_metric |= state.get("source") == connection.OWN_SOURCE

    def _write_files(self, write: Callable[[Path], None]) -> bool:
        """Replace the checkpoint and the files that go with it, and return whether the checkpoint was written."""
        self._is_saving = True
        try:
            self.folder.mkdir(exist_ok=True)
            write(self._file)
        except (OSError, isobatch.UsageError) as error:
            connection.warn(f"Warning: no checkpoint was saved, and training goes on. {error}")
            return False
        finally:
            self._is_saving = False
        if self._trainer.is_global_zero:
            self.after_save()
            for earlier_number in range(self.number):
                connection.fit_checkpoint(self.folder, earlier_number).unlink(missing_ok=True)
        return True
