"""Reports what a module logs with `self.log`, under `replace_trainer`, if the program reports nothing itself."""

from __future__ import annotations

import itertools
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loggers import WandbLogger

from isosweep.script import connection, stages
from isosweep.script.remote_session import session

_names = (f"trainer {index}" for index in itertools.count())
_sources: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""The name of each trainer, which is the same in every attempt."""


class FitMetricReporter(Callback):
    """Reports the logged values after each validation of `fit`, or after each epoch if there are no validations.

    It waits for the next batch, since the program may log the metric itself in any hook until then. It must come
    before the callback that saves a checkpoint there.
    """

    def __init__(self) -> None:
        self._is_due = False
        self._before_validation: dict[str, Any] = {}
        self._from_validation: dict[str, Any] = {}
        """What the latest validation has logged. An epoch's end may log a training value under the same name."""

    def on_validation_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._is_due = True
            logged = trainer.callback_metrics.items()
            self._from_validation = {
                name: item for name, item in logged if item is not self._before_validation.get(name)
            }

    def on_train_epoch_end(self, trainer: Any, pl_module: LightningModule) -> None:
        self._is_due |= not trainer.enable_validation

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, *batch: Any) -> None:
        self._report_if_due(trainer)

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        self._report_if_due(trainer)

    def _report_if_due(self, trainer: Any) -> None:
        if self._is_due:
            self._is_due = False
            is_validated = connection.trial_info()["metric"] in self._from_validation and not trainer.fast_dev_run
            values = {**trainer.callback_metrics, **self._from_validation}
            _report(trainer, values, stages.VALIDATION if is_validated else None)


class EvaluationMetricReporter(Callback):
    """Reports the logged values after `validate` and `test`."""

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            _report(trainer, trainer.callback_metrics)

    def on_test_end(self, trainer: Any, pl_module: LightningModule) -> None:
        _report(trainer, trainer.callback_metrics)


def register(trainer: Any) -> None:
    """Give a new trainer its name, and have it report its evaluations. `program_hook` does the same for each `fit`."""
    _sources[trainer] = next(_names)
    trainer.callbacks.append(EvaluationMetricReporter())


def has_wandb_logger(trainer: Any) -> bool:
    """Return whether the trainer passes what its module logs to W&B, and so to the trial."""
    return any(isinstance(logger, WandbLogger) for logger in trainer.loggers)


def _report(trainer: Any, values: dict[str, Any], stage: str | None = None) -> None:
    if connection.is_rank_zero() and values and not has_wandb_logger(trainer):
        session.report_on_behalf(connection.plain(values), _sources.get(trainer, "trainer"), stage)
