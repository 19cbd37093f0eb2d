"""Attaches a trial's session to one call of a `Trainer`'s `train`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from isobatch.adapters.huggingface.interface import (
    Steps,
    TrainerResume,
    audited_updates,
    describe_plan,
    write_checkpoint,
)
from isosweep.script import connection, value_weights
from isosweep.script.checkpoint_dir import checkpoint_dir, relocate
from isosweep.script.checkpointer import Checkpointer
from isosweep.script.huggingface import best_checkpoint, weights_recorder
from isosweep.script.remote_session import FitSession

_SESSION_KEY = "isosweep"
"""The key of the session's state in a checkpoint."""
_fit_indices = itertools.count()


class TrialCallback(TrainerCallback):
    """Makes one call of `train` resume, report its plan, save after each evaluation, and stop as the session says."""

    def __init__(self, steps: Steps, commits_rows: bool) -> None:
        info = connection.trial_info()
        self._steps = steps
        self._trainer: Any = steps.trainer
        self.session = FitSession(self, next(_fit_indices), commits_rows)
        arguments = self._trainer.args  # Its max_steps overrides its epochs.
        self.session.report_limits(None if arguments.max_steps > 0 else arguments.num_train_epochs, arguments.max_steps)
        self.resume = TrainerResume(
            steps, self.session.resume_from, info["loader_workers"], info["verify"] == "refuse", relocate
        )
        self._checkpointer = Checkpointer(self.session, self.resume)
        self._store = self.session.folder / f"best{self.session.number}"
        """The folder with the copy of the trainer's best checkpoint."""
        self._has_started = False
        self._reported_plan: object = None

    @property
    def global_step(self) -> int:
        """The number of updates that have been made."""
        return int(self._trainer.state.global_step)

    @property
    def is_global_zero(self) -> bool:
        """Whether this is the first rank."""
        return self._steps.ranks.rank == 0

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Put the trial's callbacks between the adapter's and the script's for the block."""
        handler = self._trainer.callback_handler
        adapters = [each for each in handler.callbacks if type(each).__module__.startswith("isobatch.")]
        others = [each for each in handler.callbacks if not type(each).__module__.startswith("isobatch.")]
        handler.callbacks[:] = [*adapters, self.resume, self, *others]
        try:
            with self.resume.training():
                yield
        finally:
            handler.callbacks[:] = [each for each in handler.callbacks if each is not self.resume and each is not self]
            connection.call_trial("trained")

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        saved = self.resume.saved
        if saved is not None:
            best_checkpoint.restore(saved["state"], self._store, args.output_dir)
        best_checkpoint.delete_discarded(args.output_dir, saved["state"]["global_step"] if saved else self.global_step)
        self._steps.ranks.gather(None)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if not self._has_started:
            self._has_started = True
            if self.resume.saved is not None:
                self.session.load_state_dict(self.resume.saved[_SESSION_KEY])
            self._checkpointer.restart_interval()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        assert self._steps.engine is not None
        value_weights.latest = None
        is_audited = audited_updates(self._steps.engine, self.global_step) >= self.global_step
        self._checkpointer.before_update(is_audited, self._save, self._steps.ranks.gather)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        assert self._steps.engine is not None
        plan = describe_plan(self._steps.engine)
        if plan is not None and plan != self._reported_plan:
            self._reported_plan = plan
            self.session.report_plan(*plan)

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._checkpointer.request_checkpoint()

    def on_save(self, args: Any, *_: Any, **__: Any) -> None:
        if Path(args.output_dir).resolve().is_relative_to(checkpoint_dir()):  # The trial sends that folder on now.
            self._checkpointer.request_checkpoint()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.session.end_training(self._save)
        weights_recorder.keep_last_weights(self._trainer)

    def _save(self, path: Path) -> None:
        """Write the checkpoint, and only once the best checkpoint that it names has been copied."""
        checkpoint = self.resume.state_dict() | {_SESSION_KEY: self.session.state_dict()}
        if self.is_global_zero:
            best_folder = self._trainer.state.best_model_checkpoint
            best_checkpoint.keep(best_folder, self._store)
            write_checkpoint(checkpoint, path)
            best_checkpoint.delete_others(best_folder, self._store)
