"""Makes each `isobatch.Trainer` of a program keep to the agent's limits, and resume by itself."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import isobatch
from isobatch import hooks
from isosweep import _compat
from isosweep.script import connection
from isosweep.script.checkpoint_dir import relocate
from isosweep.script.lightning.attach import attach
from isosweep.script.lightning.best_files import BestFiles
from isosweep.script.lightning.metric_reporter import FitMetricReporter, has_wandb_logger
from isosweep.script.lightning.weights_recorder import WeightsRecorder
from isosweep.script.remote_session import FitSession
from isosweep.script.session import TrialStopped


def install(module: Any) -> None:
    """Install the hook in the trainer that the program has just imported."""
    hooks.installed = ProgramHook()


class ProgramHook:
    """Implements `isobatch.hooks.TrialHook` with the settings that the trial has given the program."""

    def __init__(self) -> None:
        self._info = connection.trial_info()
        self._fit_indices = itertools.count()
        self.split_options: dict[str, Any] = self._info["split_options"]

    def configure(self, trainer: Any) -> None:
        """Apply the agent's limits where they are stricter, name the objective, and copy each evaluation's weights."""
        info = self._info
        trainer.tighten_limits(**info["limits"])
        if info["logged_metric"] and (info["replace_trainer"] or has_wandb_logger(trainer)):
            trainer.check_logged_value(info["logged_metric"])
        trainer.callbacks.insert(0, WeightsRecorder())

    @contextmanager
    def fitting(self, trainer: Any) -> Iterator[bool]:
        """Give a call to `fit` that really trains a session and the trial's callbacks, for as long as it runs."""
        if trainer.is_dry_run:
            trainer.callbacks[:] = [each for each in trainer.callbacks if not isinstance(each, WeightsRecorder)]
        if trainer.is_dry_run or any(map(_compat.only_tunes, trainer.callbacks)):
            yield False
            return
        own_count = len(trainer.callbacks)
        has_checkpoint = self._add_callbacks(trainer)
        added = trainer.callbacks[: len(trainer.callbacks) - own_count]
        try:
            yield has_checkpoint  # The trial's checkpoint is later than any that the program passes.
        except (isobatch.LateAuditError, isobatch.ResumeError):
            raise TrialStopped(is_pruned=False) from None  # The program must not catch it and go on with these weights.
        finally:
            trainer.callbacks[:] = [callback for callback in trainer.callbacks if callback not in added]
            connection.call_trial("trained")

    def _add_callbacks(self, trainer: Any) -> bool:
        """Put the trial's callbacks before the trainer's own, and return whether they resume from a checkpoint."""
        fit_index = next(self._fit_indices)
        session = FitSession(trainer, fit_index, commits_rows=has_wandb_logger(trainer))
        session.report_limits(trainer.max_epochs, trainer.max_steps)
        resume = isobatch.ExactResume(
            checkpoint=session.resume_from,
            max_loader_workers=self._info["loader_workers"],
            seed_offset=fit_index,
            handle_sigterm=True,
            verify=self._info["verify"],
            relocate=relocate,
        )
        attach(trainer, session, resume)
        best_files = BestFiles(session, resume)
        session.after_save = functools.partial(best_files.keep, trainer)
        trainer.callbacks.insert(0, best_files)
        if self._info["replace_trainer"]:
            trainer.callbacks.insert(0, FitMetricReporter())
        return resume.has_checkpoint
