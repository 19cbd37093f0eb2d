"""Attaches a trial's session to its `isobatch.Trainer`, in a recipe and in a program alike."""

from __future__ import annotations

import functools
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import Timer

import isobatch
from isosweep.script.checkpointer import Checkpointer, go_back_after
from isosweep.script.session import Session

_STATE_KEYS = ("isosweep", "_Keeper", "Reporter")
"""The key of the session's state in a checkpoint, and the keys that stored checkpoints of programs and recipes have."""


def attach(trainer: Any, session: Session, resume: isobatch.ExactResume, position: int = 0) -> TrialCallback:
    """Make the trainer's next `fit` resume, save, report its statistics and stop as the session says.

    The callbacks for that go at `position` among the trainer's, which must be before the user's own.
    """
    states = resume.saved_callback_states
    if stored_key := next((key for key in _STATE_KEYS if key in states), None):
        states[TrialCallback.state_key] = states.pop(stored_key)  # Lightning would silently skip it under another.
    callback = TrialCallback(session, resume)
    trainer.callbacks[position:position] = [
        resume,
        callback,
        isobatch.StatsMonitor(session.report, session.report_plan),
    ]
    trainer.enable_rollback(session.failed_modes)
    return callback


class TrialCallback(Callback):
    """Calls a `Checkpointer` from Lightning's hooks, and keeps the session's state in each checkpoint."""

    state_key = _STATE_KEYS[0]

    def __init__(self, session: Session, resume: isobatch.ExactResume) -> None:
        self._session = session
        self._resume = resume
        self._checkpointer = Checkpointer(session, resume)

    def state_dict(self) -> dict[str, Any]:
        return self._session.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._session.load_state_dict(state_dict)

    def request_checkpoint(self) -> None:
        """Save a checkpoint before the next update."""
        self._checkpointer.request_checkpoint()

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._checkpointer.restart_interval()

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.request_checkpoint()

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, *batch: Any) -> None:
        is_audited = trainer.stats.audited_updates >= trainer.global_step
        write = functools.partial(self._resume.save, trainer)
        self._checkpointer.before_update(is_audited, write, trainer.all_gather_object)

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if _has_run_out_of_time(trainer):
            self._session.report_time_limit()
        self._session.end_training(functools.partial(self._resume.save, trainer))

    def on_exception(self, trainer: Any, pl_module: LightningModule, exception: BaseException) -> None:
        go_back_after(exception, self._session, trainer.all_gather_object)


def _has_run_out_of_time(trainer: Any) -> bool:
    """Return whether a timer, such as that of `max_time`, has ended the run before its last update."""
    timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]
    is_overdue = any((timer.time_remaining() or 0) < 0 for timer in timers)
    # Lightning counts an epoch that is cut short as done.
    is_last_epoch = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= trainer.current_epoch
    has_made_all_updates = trainer.global_step == trainer.max_steps or (is_last_epoch and trainer.is_last_batch)
    return bool(is_overdue and trainer.should_stop and not has_made_all_updates)
