"""Reports what a `Trainer` logs, under the names that its own W&B callback would use, unless it has that callback.

This module is loaded while transformers is still being imported, so it imports that only in its functions.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from isosweep.script import connection, value_weights
from isosweep.script.patches.replacing import patch
from isosweep.script.patches.tensorboard import leave_to_trainer
from isosweep.script.remote_session import session


def patch_integrations(module: Any) -> None:
    """Keep the sweep's metric under its own name too, when a logger turns `eval_loss` into `eval/loss`."""
    metric = connection.trial_info()["metric"]
    leave_to_trainer(module.TensorBoardCallback, "on_log")

    @patch(module, "rewrite_logs")
    def rewrite_logs(original: Any, logs: Mapping[str, Any]) -> dict[str, Any]:
        renamed: dict[str, Any] = original(logs)
        return {**renamed, metric: logs[metric]} if metric in logs else renamed


class MetricReporter:
    """Passes on one trainer's rows. `source` is its name, which is the same in every attempt."""

    def __init__(self, trainer: Any, source: str) -> None:
        self._trainer = trainer
        self._source = source
        self._evaluation_row: dict[str, Any] | None = None
        """What the running evaluation has logged so far."""

    @property
    def has_wandb_callback(self) -> bool:
        """Whether the trainer passes what it logs to W&B, and so to the trial."""
        from transformers.integrations.integration_utils import WandbCallback

        return any(isinstance(callback, WandbCallback) for callback in self._trainer.callback_handler.callbacks)

    def add(self, logs: Mapping[str, Any]) -> None:
        """Report what the trainer has logged, or keep it for the row of the running evaluation."""
        if self._evaluation_row is None:
            self._report(logs)
            return
        self._evaluation_row.update(logs)
        if value_weights.latest is not None:
            numbers = connection.numbers(connection.plain(logs))
            value_weights.latest.logged_values.update(value for _, value in numbers)

    @contextmanager
    def evaluation(self) -> Iterator[None]:
        """Report the block's values as one row at its end, since the script may log the metric itself until then."""
        row: dict[str, Any] = {}
        self._evaluation_row = row
        try:
            yield
        finally:
            self._evaluation_row = None
        self._report(row)

    def _report(self, logs: Mapping[str, Any]) -> None:
        from transformers.integrations import integration_utils

        if logs and connection.is_rank_zero() and not self.has_wandb_callback:
            renamed = integration_utils.rewrite_logs(logs)  # type: ignore[no-untyped-call]
            row = {**renamed, "train/global_step": self._trainer.state.global_step}
            session.report_on_behalf(connection.plain(row), self._source)
