"""Attaches a trial's session to its `isobatch.Trainer`, in a recipe and in a program alike."""

from __future__ import annotations

import functools
import time
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import Timer

import isobatch
from isosweep.script.connection import as_message
from isosweep.script.session import PAUSE, PREEMPT, PRUNE, Session, TrialStopped

_STATE_KEYS = ("isosweep", "_Keeper", "Reporter")
"""The key of the session's state in a checkpoint, and the keys that stored checkpoints of programs and recipes have."""
_MAX_CAUSE_LENGTH = 1000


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
    """Saves a checkpoint after each validation and every `checkpoint_every` seconds, and obeys stop requests.

    It does both just before an update, where `resume` can save the run exactly, and all ranks decide together. It also
    tells the session how the trainer's audits and its resume go. It pauses only if a checkpoint holds the whole run.
    """

    state_key = _STATE_KEYS[0]

    def __init__(self, session: Session, resume: isobatch.ExactResume) -> None:
        self._session = session
        self._resume = resume
        self._saved_at = 0.0
        self._saved_progress = 0
        self._is_checkpoint_requested = False
        self._has_save_failed = False
        self._is_resuming = resume.has_checkpoint

    def state_dict(self) -> dict[str, Any]:
        return self._session.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._session.load_state_dict(state_dict)

    def request_checkpoint(self) -> None:
        """Save a checkpoint before the next update."""
        self._is_checkpoint_requested = True

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._restart_interval()

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.request_checkpoint()

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, *batch: Any) -> None:
        self._session.set_audited(trainer.stats.audited_updates >= trainer.global_step)
        if self._is_resuming:
            self._is_resuming = False
            self._session.report_resume(self._resume.inexact_because)
        is_due, requests = self._gather_votes(trainer)
        if PRUNE in requests:
            raise TrialStopped(is_pruned=True)
        if (is_due or requests) and self._session.progress > self._saved_progress:
            self._save(trainer)
        if any(request != PAUSE for request in requests) or (requests and self._may_pause(trainer)):
            raise TrialStopped(is_pruned=False)

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if _has_run_out_of_time(trainer):
            self._session.report_time_limit()
        self._session.end_training(functools.partial(self._resume.save, trainer))

    def on_exception(self, trainer: Any, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, isobatch.LateAuditError):
            cause = as_message(exception.cause, _MAX_CAUSE_LENGTH)
            self._session.roll_back(exception.failed_modes, cause, to_start=exception.audited_updates == 0)
        elif isinstance(exception, isobatch.ResumeError):
            self._session.start_again(as_message(exception, _MAX_CAUSE_LENGTH))
        else:
            return
        trainer.all_gather_object(None)  # A launcher may kill rank 0 once another has exited, so they wait for it.

    def _save(self, trainer: Any) -> None:
        has_saved = self._session.save_checkpoint(functools.partial(self._resume.save, trainer))
        self._has_save_failed = not all(trainer.all_gather_object(has_saved))
        self._restart_interval()
        if unsaved := self._resume.unsaved:
            self._session.forbid_pause(
                as_message(f"a checkpoint cannot hold {', '.join(unsaved[:5])}", _MAX_CAUSE_LENGTH)
            )

    def _may_pause(self, trainer: Any) -> bool:
        """Return whether the latest checkpoint holds the whole run, and tell the session."""
        if self._has_save_failed:
            self._session.forbid_pause("its checkpoint could not be saved")
        if self._has_save_failed or self._resume.unsaved:
            return False
        self._session.begin_pause()
        trainer.all_gather_object(None)
        return True

    def _gather_votes(self, trainer: Any) -> tuple[bool, list[str]]:
        """Return whether a checkpoint is due on any rank, and the stop requests that the ranks have had."""
        request = self._session.stop_request()
        if request is None and self._resume.received_sigterm:
            request = PREEMPT
        is_due = self._is_checkpoint_requested or time.monotonic() - self._saved_at >= self._session.checkpoint_every
        votes = trainer.all_gather_object((is_due, request))
        is_due_anywhere = any(is_due for is_due, _ in votes)
        requests = [request for _, request in votes if request is not None]
        return is_due_anywhere, requests

    def _restart_interval(self) -> None:
        self._saved_at = time.monotonic()
        self._saved_progress = self._session.progress
        self._is_checkpoint_requested = False


def _has_run_out_of_time(trainer: Any) -> bool:
    """Return whether a timer, such as that of `max_time`, has ended the run before its last update."""
    timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]
    is_overdue = any((timer.time_remaining() or 0) < 0 for timer in timers)
    # Lightning counts an epoch that is cut short as done.
    is_last_epoch = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= trainer.current_epoch
    has_made_all_updates = trainer.global_step == trainer.max_steps or (is_last_epoch and trainer.is_last_batch)
    return bool(is_overdue and trainer.should_stop and not has_made_all_updates)
