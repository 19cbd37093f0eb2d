"""Answers the calls that `script.patches.wandb` makes about a W&B run which the program has opened itself."""

import os
from typing import Any

from isosweep.script.connection import numbers
from isosweep.tracking import run_layout, wandb_client
from isosweep.tracking.history import row_entry
from isosweep.tracking.wandb_client import FinishTimeout
from isosweep.trial.program.metrics import ProgramMetrics
from isosweep.trial.session import TrialSession


class ProgramWandbRun:
    """Chooses the id, name, tags and last summary of a program's run, and writes its calls to the session's history.

    No exporter applies those entries while the trial runs, since the program's own client sends the same things.
    """

    def __init__(self, session: TrialSession, metrics: ProgramMetrics) -> None:
        self._session = session
        self._metrics = metrics
        self._sweep = session.job.sweep
        self._history = session.run.history
        self._is_online = False
        self._finish_timeout: FinishTimeout | None = None
        self.was_opened = False
        """Whether the program has called `wandb.init`."""
        self.failure_code: str | None = None
        """The `exit_code` that the program finished its latest run with, unless that was 0."""

    def on_opening(self) -> dict[str, Any]:
        """Return the arguments for `wandb.init`: `fixed` replace the program's, and `defaults` give way to them."""
        self._session.run.hand_over()
        self.was_opened = True
        self.cancel_finish_timeout()
        self._finish_timeout = None
        run_info = self._session.run_info
        fixed = {"id": run_info.run_id, **wandb_client.run_project(self._sweep, run_info)}
        if run_info.sweep_id:
            # In a native sweep the client takes these from the environment, and warns if it is given them too.
            fixed = dict.fromkeys(fixed)
        defaults = {}
        if "WANDB_NAME" not in os.environ:
            defaults["name"] = run_layout.run_name(self._sweep, self._session.job.number)
        tags = run_layout.run_tags(run_info.attempt)
        return {"fixed": {**fixed, "resume": "allow"}, "defaults": defaults, "tags": tags}

    def on_opened(
        self, about: dict[str, Any], config: dict[str, Any], is_online: bool, syncs_tensorboard: bool
    ) -> None:
        """Record the run's names and config."""
        self.failure_code = None  # The program is trying again.
        self._is_online = is_online
        self._metrics.scalars.is_synced = syncs_tensorboard
        commit = about.get("commit") or self._session.run_info.commit
        self._history.append({"open": {**about, "commit": commit}})
        self._history.append({"config": config})

    def on_define(self, arguments: dict[str, Any]) -> None:
        """Record a call to `define_metric`."""
        self._history.append({"define": arguments})

    def record_row(self, values: dict[str, Any], step: int | None, commit: bool | None) -> dict[str, int]:
        """Record a call to `log`, and return the keys that the program must add to the row."""
        added_keys = self._history.number_next_row(step)
        self._history.append(row_entry(values | added_keys, step, commit))
        return added_keys

    def on_given_up(self, status: str) -> None:
        """Remember that the program has finished its run as failed."""
        self.failure_code = status

    def close(self, summary: dict[str, Any], config: dict[str, Any], tags: list[str], is_final: bool) -> dict[str, Any]:
        """Record the last state of a run that is closing, and return the `summary` and `tags` to add to it.

        The trial's value is added only if it `is_final`, which it is not when a later attempt will go on.
        """
        if not self._session.is_pruned:
            self._metrics.close_run(dict(numbers(summary)))
        added_tags = run_layout.run_tags(
            state="pruned" if self._session.is_pruned else None,
            cause="diverged" if self._session.has_diverged else None,
        )
        added_summary = run_layout.prefixed(self._sweep, self._session.run.fields)
        public_summary = {name: value for name, value in summary.items() if not name.startswith("_")}
        self._history.append({"config": config})
        self._history.append({"summary": public_summary | added_summary})
        self._history.append({"tags": tags + added_tags})
        if is_final and self._metrics.result is not None:
            added_summary[self._sweep.objective.name] = self._metrics.result
        self._finish_timeout = FinishTimeout() if self._is_online else None
        return {"summary": added_summary, "tags": added_tags}

    def on_closed(self) -> dict[str, Any]:
        """Stop timing the run's last upload, and say whether W&B's process had to be killed."""
        self.cancel_finish_timeout()
        return {"was_cut_off": self._finish_timeout is not None and self._finish_timeout.has_fired}

    def cancel_finish_timeout(self) -> None:
        """Stop timing the run's last upload."""
        if self._finish_timeout is not None:
            self._finish_timeout.cancel()
