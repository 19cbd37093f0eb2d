"""Holds the callback that saves and stops a trial's `isobatch.Trainer`, in a recipe and in a program alike."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import Timer

import isobatch
from isosweep.script import connection

# These are the values of `trial.messages.StopRequest`, which a program cannot import.
PRUNE = "prune"
PREEMPT = "preempt"
PAUSE = "pause"
_MAX_CAUSE_LENGTH = 1000


class Session(Protocol):
    """Lists what `TrialCallback` needs of its trial.

    A recipe passes its `trial.session.TrialSession`. A program passes a `RemoteSession`, which calls that
    session over a socket. Every rank makes each call.
    """

    @property
    def progress(self) -> int:
        """The number of updates that have been made."""

    def set_audited(self, is_audited: bool) -> None:
        """Take note of whether all updates so far are known to be exact."""

    def roll_back(self, failed_modes: Sequence[str], cause: str, to_start: bool) -> None:
        """Take note that an audit has failed, so that the work since the last one which passed may be wrong, or all."""

    def start_again(self, cause: str) -> None:
        """Take note that the checkpoint is of another run, so that the trial must go back to its start."""

    def report_resume(self, inexact_because: Sequence[str]) -> None:
        """Take note that the trainer has resumed, and why that may not be exact."""

    def report_time_limit(self) -> None:
        """Take note that the trainer has run out of time, so that a faster machine would have got further."""

    def forbid_pause(self, cause: str) -> None:
        """Take note that a pause would lose something. `stop_request` then never asks for one."""

    def begin_pause(self) -> None:
        """Take note that the trainer has saved for the pause that was asked for, and is about to stop."""

    def stop_request(self) -> str | None:
        """Return why the trial must end before its next update, if it must."""

    def save_checkpoint(self, write: Callable[[Path], None]) -> bool:
        """Have `write` save a checkpoint to resume from, where the session chooses. Return False if that fails."""

    def end_training(self, write: Callable[[Path], None]) -> None:
        """Take note that the last update has been made, and have `write` save the weights if they are wanted."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold for the session to go on counting."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned."""


class TrialStopped(SystemExit):
    """Ends `fit` on a stop request. A program that does not catch it exits as it would on SIGTERM."""

    def __init__(self, is_pruned: bool) -> None:
        super().__init__(connection.STOPPED)
        self.is_pruned = is_pruned


class TrialCallback(Callback):
    """Saves a checkpoint after each validation and every `checkpoint_every` seconds, and obeys stop requests.

    It does both just before an update, where `resume` can save the run exactly, and all ranks decide together. It must
    come after `resume` in the trainer's callbacks. Checkpoints hold the session's state under `state_key`. It also
    tells the session how the trainer's audits and its resume go. It pauses only if a checkpoint holds the whole run.
    """

    def __init__(self, session: Session, resume: isobatch.ExactResume, checkpoint_every: float, state_key: str) -> None:
        self._session = session
        self._resume = resume
        self._checkpoint_every = checkpoint_every
        self._state_key = state_key
        self._saved_at = 0.0
        self._saved_progress = 0
        self._is_checkpoint_requested = False
        self._has_save_failed = False
        self._is_resuming = resume.has_checkpoint

    @property
    def state_key(self) -> str:
        return self._state_key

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
            cause = _as_message(exception.cause)
            self._session.roll_back(exception.failed_modes, cause, to_start=exception.audited_updates == 0)
        elif isinstance(exception, isobatch.ResumeError):
            self._session.start_again(_as_message(str(exception)))
        else:
            return
        trainer.all_gather_object(None)  # A launcher may kill rank 0 once another has exited, so they wait for it.

    def _save(self, trainer: Any) -> None:
        has_saved = self._session.save_checkpoint(functools.partial(self._resume.save, trainer))
        self._has_save_failed = not all(trainer.all_gather_object(has_saved))
        self._restart_interval()
        if unsaved := self._resume.unsaved:
            self._session.forbid_pause(_as_message(f"a checkpoint cannot hold {', '.join(unsaved[:5])}"))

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
        is_due = self._is_checkpoint_requested or time.monotonic() - self._saved_at >= self._checkpoint_every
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


def _as_message(text: str) -> str:
    """Shorten a text, and replace what JSON cannot hold, such as a file name that is not UTF-8."""
    return text[:_MAX_CAUSE_LENGTH].encode(errors="replace").decode()
