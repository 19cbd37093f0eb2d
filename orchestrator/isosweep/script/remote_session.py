"""Reports a program's values to its trial, whether they come from `isosweep.report`, `wandb.log` or a trainer."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

from isosweep.script import connection, stages, value_weights

_CLEANUP_SECONDS = 5
"""How long a pruned program's `finally` blocks may run before its run is closed."""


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
        self._has_chosen_steps = False
        """Whether the program has logged with `step=`. W&B would drop such a row if one of ours had taken its step."""
        self._source = connection.OWN_SOURCE
        """Who is logging at this moment."""
        self._stage: str | None = None
        """The stage from which the row that is being logged comes, if that is not the trainer's present stage."""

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
        """Report values that the program has given only to that trainer, unless it logs the sweep's metric itself.

        `stage` is the one in which they were given, if that has ended.
        """
        if self.has_logged_metric:
            return
        self._source, self._stage = source, stage
        try:
            self.report(values, commit=not self._has_chosen_steps)
        finally:
            self._source, self._stage = connection.OWN_SOURCE, None

    def finish_pruned_run(self) -> None:
        """Close the W&B run, after which the trial signals whatever is left of the program."""
        if self.owns_run:
            self.run.finish()
        connection.call_trial("stopping")

    def _send_row(self, values: Mapping[str, Any], **fields: Any) -> dict[str, Any]:
        """Send the trial a row. Its reply says whether to `prune`, and has the keys that `mark` it in the history."""
        metric = connection.trial_info()["metric"]
        row = connection.plain(values)
        value = dict(connection.numbers(row)).get(metric)
        stage = None if value is None else self._stage or stages.current()
        fields.update(pid=os.getpid(), source=self._source, stage=stage)
        reply = connection.call_trial("log", values=row, wrong_type=connection.wrong_type(values, metric), **fields)
        self.has_logged_metric |= self._source == connection.OWN_SOURCE and bool(reply.get("counts"))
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
