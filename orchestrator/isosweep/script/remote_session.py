"""Implements the trial's `Session` inside a program, over the socket: for any code that reports, and for a trainer."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from isosweep.script import connection, stages, value_weights
from isosweep.script.import_hooks import UNDER_WRAPPER

_CLEANUP_SECONDS = 5
"""How long a pruned program's `finally` blocks may run before its run is closed."""


@cache
def _describe_python() -> None:
    """Tell the trial, once, which Python logs the metric. Under a wrapper, the agent cannot know that beforehand."""
    if UNDER_WRAPPER in os.environ:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        connection.call_trial("python", version=version, path=[os.fspath(folder) for folder in sys.path])


class RemoteSession:
    """Stands in for the trial's session in one process of a program. `FitSession` adds what a trainer needs."""

    def __init__(self) -> None:
        self.run: Any = None
        """The trial's W&B run, while the program has it open."""
        self.run_pid: int | None = None
        """The process that opened the run. A forked one must not close it."""
        self.is_pruned = False
        self.has_logged_metric = False
        """Whether the program has itself logged a value of the sweep's metric that counts."""
        self.take_new_updates: Callable[[], int] = lambda: 0
        """The function that gives the updates which the program's own loop has made since the trial was last told."""
        self._has_chosen_steps = False
        """Whether the program has logged with `step=`. W&B would drop such a row if one of ours had taken its step."""
        self._source = connection.OWN_SOURCE
        """Who is logging at this moment."""
        self._stage: str | None = None
        """The stage from which the row that is being logged comes, if that is not the trainer's present stage."""
        self._is_printed = False
        """Whether the row that is being logged holds a value that `metric.pattern` has found."""
        self._own_names: set[str] = set()
        """The names that the program has logged itself. Its trainer's and TensorBoard's values of them are left out."""

    @property
    def owns_run(self) -> bool:
        """Whether the W&B run is open, and this process opened it."""
        return self.run is not None and self.run_pid == os.getpid()

    def report(
        self,
        values: Mapping[str, Any],
        commit: bool | None = None,
        step: int | None = None,
        write: Callable[[dict[str, Any]], None] | None = None,
    ) -> None:
        """Give a row to the trial and to its W&B run. Raises `SystemExit` if the trial is pruned.

        A row that the program has passed to its run comes with `write`, which logs it there with some added keys.
        """
        if write is not None:
            self._has_chosen_steps |= step is not None
            reply = self._send_row(values, is_tracked=True, step=step, commit=commit)
            write(reply.get("mark", {}))
            self._exit_if_pruned(reply)
        elif self.run is not None:
            self.run.log(values, commit=commit)  # The patched method comes back here with `write`.
        else:
            self._exit_if_pruned(self._send_row(values, is_tracked=False))

    def report_on_behalf(self, values: dict[str, Any], source: str, stage: str | None = None) -> None:
        """Report values that the program has given only to that trainer.

        `stage` is the one in which they were given, if that has ended. If the program logs the sweep's metric itself,
        the values go only into the trial's record and curves.
        """
        if self.has_logged_metric:
            connection.call_trial("other_metrics", values=self._without_own_names(values))
            return
        self._source, self._stage = source, stage
        try:
            self.report(values, commit=not self._has_chosen_steps)
        finally:
            self._source, self._stage = connection.OWN_SOURCE, None

    def report_printed(self, value: float) -> None:
        """Report a value of the metric that the program has printed."""
        self._is_printed = True
        try:
            self.report({connection.trial_info()["metric"]: value}, commit=not self._has_chosen_steps)
        finally:
            self._is_printed = False

    def report_scalars(self, values: Mapping[str, Any], step: int | None, writer: str) -> None:
        """Report what the TensorBoard writer with that folder was given. A W&B run of the program's does not get it."""
        others = self._without_own_names(values)
        if others and not self.is_pruned:
            reply = self._send_row(others, connection.TENSORBOARD_SOURCE, is_tracked=False, step=step, writer=writer)
            self._exit_if_pruned(reply)

    def finish_pruned_run(self) -> None:
        """Close the W&B run, after which the trial signals whatever is left of the program."""
        if self.owns_run:
            self.run.finish()
        connection.call_trial("stopping")

    def _without_own_names(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name not in self._own_names}

    def _send_row(self, values: Mapping[str, Any], source: str | None = None, **fields: Any) -> dict[str, Any]:
        """Send the trial a row. Its reply says whether to `prune`, and has the keys that `mark` it in the history."""
        metric = connection.trial_info()["metric"]
        source = source or self._source
        row = connection.plain(values)
        if source == connection.OWN_SOURCE:
            self._own_names.update(row.keys() - {metric})
        value = dict(connection.numbers(row)).get(metric)
        stage = None if value is None else self._stage or stages.current()
        if value is not None:
            _describe_python()
        fields.update(pid=os.getpid(), source=source, stage=stage, new_updates=self.take_new_updates())
        fields.update(is_printed=self._is_printed)
        reply = connection.call_trial("log", values=row, wrong_type=connection.wrong_type(values, metric), **fields)
        self.has_logged_metric |= source == connection.OWN_SOURCE and bool(reply.get("counts"))
        if value is not None and reply.get("wants_weights"):
            value_weights.save_for(value, stage)
        return reply

    def _exit_if_pruned(self, reply: dict[str, Any]) -> None:
        """Raise `SystemExit`, so that a pruned program runs its own `finally` blocks with its run still open."""
        if not reply.get("prune") or self.is_pruned:
            return
        self.is_pruned = True
        timer = threading.Timer(_CLEANUP_SECONDS, self.finish_pruned_run)
        timer.daemon = True
        timer.start()
        if threading.current_thread() is threading.main_thread():
            raise SystemExit(connection.STOPPED)


session = RemoteSession()
"""The session that `isosweep.report`, the patched `wandb.log` and each trainer report to."""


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
        """The function that rank 0 calls after each checkpoint, to add files that must travel with it."""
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
        session.report(values, commit=self._commits_rows)

    def report_limits(self, max_epochs: float | None, max_steps: int | None) -> None:
        """Tell the trial how long the script has set its trainer to run, which the report states as the budget."""
        connection.call_trial("trainer_limits", **connection.plain({"max_epochs": max_epochs, "max_steps": max_steps}))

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
        session.has_logged_metric |= state.get("source") == connection.OWN_SOURCE

    def _write_files(self, write: Callable[[Path], None]) -> bool:
        """Replace the checkpoint and the files that go with it, and return whether the checkpoint was written."""
        from isobatch import UsageError  # A program that only reports need not have isobatch.

        self._is_saving = True
        try:
            self.folder.mkdir(exist_ok=True)
            write(self._file)
        except (OSError, UsageError) as error:
            connection.warn(f"Warning: no checkpoint was saved, and training goes on. {error}")
            return False
        finally:
            self._is_saving = False
        if self._trainer.is_global_zero:
            self.after_save()
            for earlier_number in range(self.number):
                connection.fit_checkpoint(self.folder, earlier_number).unlink(missing_ok=True)
        return True
