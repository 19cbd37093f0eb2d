"""Connects a recipe's trainer to its `TrialSession`: a callback that validates and reports, and a logger for W&B."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loggers import Logger
from torch.optim.lr_scheduler import ReduceLROnPlateau

from isobatch import DivergedError
from isosweep import _compat
from isosweep.errors import InputError, suggest
from isosweep.tracking.run_layout import DATA_SEEN_KEY
from isosweep.trial.session import TrialSession

NEVER = 2**62
"""A validation interval, in batches, that no run reaches."""
_STILL_RUNNING_SECONDS = 0.25


class ValidationSchedule(Callback):
    """Counts updates, validates at even points of the budget, and reports the metric each time.

    It ends the run once that is pruned or has made `max_updates`. `after_report` is called after each validation's
    reports, also where there is no validation loader and the metric comes from training.

    A `ReduceLROnPlateau` that steps by epoch needs a new value then, so it gets further validations that are not
    reported. This callback must come after any that may stop the run, whose last validation is then reported.
    """

    def __init__(self, session: TrialSession, max_updates: int) -> None:
        self._session = session
        self._max_updates = max_updates
        self.after_report: Callable[[], None] = lambda: None
        self._validation_updates = session.job.sweep.training.validation_updates(max_updates)
        self._metric_name = session.job.sweep.objective.name
        self._logged_name = session.job.sweep.objective.logged_name
        self._still_running_at = 0.0

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        has_scheduler = any(isinstance(callback, GradientAccumulationScheduler) for callback in trainer.callbacks)
        if has_scheduler or trainer.accumulate_grad_batches != 1:
            raise InputError(
                "A recipe's budget counts each of its loader's batches as one update. Give the loader the whole batch, "
                "and remove accumulate_grad_batches and its scheduler: each machine cuts the batch to fit."
            )
        budget = self._session.job.sweep.training.budget
        if budget and budget.key == "epochs" and budget.rungs[-1] * trainer.num_training_batches != self._max_updates:
            raise InputError(
                "The budget is in epochs, but the training loader's length changes from one build of the recipe to "
                "the next. If it follows from max_updates, give the budget in updates or units."
            )

    def on_train_batch_end(self, trainer: Any, pl_module: LightningModule, *step: Any) -> None:
        self._session.updates = self._session.progress + 1
        self._report_still_running()
        is_due = self._session.updates in self._validation_updates
        is_due |= trainer.should_stop
        is_due_for_scheduler = trainer.is_last_batch and _has_plateau_scheduler(trainer)
        _compat.set_validation_interval(trainer, 1 if is_due or is_due_for_scheduler else NEVER)
        if is_due and not _has_validation_batches(trainer):
            self._report(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if not _compat.batches_started_in_epoch(trainer):
            raise InputError("The training loader yields no more batches. Give a loader, not a one-time iterator.")

    def on_validation_batch_end(self, trainer: Any, pl_module: LightningModule, *step: Any) -> None:
        self._report_still_running(is_validating=True)

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        is_due = self._session.progress in self._validation_updates or trainer.should_stop
        if is_due and not trainer.sanity_checking:
            self._report(trainer)

    def _report_still_running(self, is_validating: bool = False) -> None:
        if time.monotonic() - self._still_running_at > _STILL_RUNNING_SECONDS:
            self._still_running_at = time.monotonic()
            self._session.report_still_running(is_validating)

    def _report(self, trainer: Any) -> None:
        session = self._session
        logged = {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
        value = self._metric_value(logged)
        stats = trainer.stats
        if self._logged_name in stats.split_dependent_logs:
            session.report_split_dependence()
        finite = {name: number for name, number in logged.items() if math.isfinite(number)}
        # With fewer updates than validations, one validation stands for several steps of the curve.
        steps = max(1, self._validation_updates.count(session.progress))
        for _ in range(steps):
            session.add_value(value)
            is_pruned = session.report_iteration(session.iterations - 1, finite, stats.noise_scale)
            session.is_pruned = trainer.strategy.broadcast(is_pruned)
            if session.is_pruned:
                break
        self.after_report()
        if session.is_pruned or session.progress >= self._max_updates:
            trainer.should_stop = True

    def _metric_value(self, logged: dict[str, float]) -> float:
        """Return the metric. Raises `InputError` if it was not logged, and `DivergedError` if it is not finite."""
        name = self._metric_name
        if name not in logged:
            fix = suggest(name, logged) if logged else f"Call self.log({name!r}, ...) in validation_step."
            raise InputError(f"The sweep's metric is {name!r}, but the module did not log it. {fix}")
        if not math.isfinite(logged[name]):
            raise DivergedError(f"Training diverged: {name} is {logged[name]} after {self._session.progress} updates.")
        return logged[name]


class SessionLogger(Logger):
    """Sends what the module logs to the session's W&B run, against the number of updates.

    Set `trainer` before training starts. With no session, as in a self-test, it drops everything.
    """

    def __init__(self, session: TrialSession | None) -> None:
        super().__init__()
        self._session = session
        self.trainer: Any = None

    @property
    def name(self) -> str:
        return "isosweep"

    @property
    def version(self) -> int:
        return 0

    @property
    def experiment(self) -> Any:
        """The `wandb.Run`, or an object that ignores every call where there is no run."""
        if self._session is None or self._session.run.wandb_run is None:
            return _compat.dummy_experiment()
        return self._session.run.wandb_run

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since the run's config already holds the trial's parameters."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._session is not None:
            self._session.report({**metrics, DATA_SEEN_KEY: self.trainer.stats.units_seen}, self._session.progress)


def _has_plateau_scheduler(trainer: Any) -> bool:
    """Return whether a scheduler reads a metric at each epoch's end, stepped by Lightning or by the module itself."""
    return any(
        config.interval == "epoch" and (config.reduce_on_plateau or isinstance(config.scheduler, ReduceLROnPlateau))
        for config in trainer.lr_scheduler_configs
    )


def _has_validation_batches(trainer: Any) -> bool:
    return bool(trainer.enable_validation and sum(trainer.num_val_batches))
