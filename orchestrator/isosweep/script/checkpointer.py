"""Decides when a trainer of any framework saves a checkpoint, stops, or goes back, as its trial's session says."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from isobatch.errors import LateAuditError, ResumeError
from isosweep.script.connection import as_message
from isosweep.script.session import PAUSE, PREEMPT, PRUNE, Session, TrialStopped

Gather = Callable[[Any], "list[Any]"]
"""A function that all ranks call together, and that gives each of them every rank's item."""

_MAX_CAUSE_LENGTH = 1000


class Resume(Protocol):
    """Says how an adapter's saving and resuming has gone. `isobatch.ExactResume` describes these attributes."""

    received_sigterm: bool
    unsaved: list[str]
    inexact_because: list[str]

    @property
    def has_checkpoint(self) -> bool:
        """Whether there is a checkpoint that is still to be loaded."""


class Checkpointer:
    """Saves a checkpoint when asked to and every `checkpoint_every` seconds, and obeys stop requests.

    It does both just before an update, where a run can be saved exactly, and all ranks decide together. It also
    tells the session how the trainer's audits and its resume go. It pauses only if a checkpoint holds the whole run.
    """

    def __init__(self, session: Session, resume: Resume) -> None:
        self._session = session
        self._resume = resume
        self._saved_at = 0.0
        self._saved_progress = 0
        self._is_checkpoint_requested = False
        self._has_save_failed = False
        self._is_resuming = resume.has_checkpoint

    def request_checkpoint(self) -> None:
        """Save a checkpoint before the next update."""
        self._is_checkpoint_requested = True

    def restart_interval(self) -> None:
        """Take the run as saved. Call this when training starts, after any checkpoint has been loaded."""
        self._saved_at = time.monotonic()
        self._saved_progress = self._session.progress
        self._is_checkpoint_requested = False

    def before_update(self, is_audited: bool, write: Callable[[Path], None], gather: Gather) -> None:
        """Have `write` save a checkpoint if one is due. Raises `TrialStopped` if the update must not be made."""
        self._session.set_audited(is_audited)
        if self._is_resuming:
            self._is_resuming = False
            self._session.report_resume(self._resume.inexact_because)
        is_due, requests = self._gather_votes(gather)
        if PRUNE in requests:
            raise TrialStopped(is_pruned=True)
        if (is_due or requests) and self._session.progress > self._saved_progress:
            self._save(write, gather)
        if any(request != PAUSE for request in requests) or (requests and self._may_pause(gather)):
            raise TrialStopped(is_pruned=False)

    def _save(self, write: Callable[[Path], None], gather: Gather) -> None:
        has_saved = self._session.save_checkpoint(write)
        self._has_save_failed = not all(gather(has_saved))
        self.restart_interval()
        if unsaved := self._resume.unsaved:
            self._session.forbid_pause(
                as_message(f"a checkpoint cannot hold {', '.join(unsaved[:5])}", _MAX_CAUSE_LENGTH)
            )

    def _may_pause(self, gather: Gather) -> bool:
        """Return whether the latest checkpoint holds the whole run, and tell the session."""
        if self._has_save_failed:
            self._session.forbid_pause("its checkpoint could not be saved")
        if self._has_save_failed or self._resume.unsaved:
            return False
        self._session.begin_pause()
        gather(None)
        return True

    def _gather_votes(self, gather: Gather) -> tuple[bool, list[str]]:
        """Return whether a checkpoint is due on any rank, and the stop requests that the ranks have had."""
        request = self._session.stop_request()
        if request is None and self._resume.received_sigterm:
            request = PREEMPT
        is_due = self._is_checkpoint_requested or time.monotonic() - self._saved_at >= self._session.checkpoint_every
        votes = gather((is_due, request))
        is_due_anywhere = any(is_due for is_due, _ in votes)
        requests = [request for _, request in votes if request is not None]
        return is_due_anywhere, requests


def go_back_after(exception: BaseException, session: Session, gather: Gather) -> None:
    """Have the trial go back if the exception says that an audit has failed, or that it cannot resume."""
    if isinstance(exception, LateAuditError):
        cause = as_message(exception.cause, _MAX_CAUSE_LENGTH)
        session.roll_back(exception.failed_modes, cause, to_start=exception.audited_updates == 0)
    elif isinstance(exception, ResumeError):
        session.start_again(as_message(exception, _MAX_CAUSE_LENGTH))
    else:
        return
    gather(None)  # A launcher may kill rank 0 once another has exited, so they wait for it.
