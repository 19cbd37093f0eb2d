"""Stops a program when its trial is pruned, pre-empted or paused, at a moment that loses as little as possible."""

import time
from collections.abc import Callable
from typing import Any

from isosweep.trial.messages import StopRequest
from isosweep.trial.program.folder import ProgramFolder
from isosweep.trial.program.process import ProgramProcess
from isosweep.trial.session import TrialSession

_KILL_SECONDS = 30
"""The time from SIGTERM to SIGKILL, as in W&B."""
_CLOSE_RUN_SECONDS = 20
"""How long a pruned program gets to close its W&B run, before SIGTERM."""
_EXIT_SECONDS = 2
"""How long a pruned program gets to exit once it has closed its run."""
_UPDATE_SECONDS = 90
"""How long a pre-empted `isobatch.Trainer` gets to reach its next update, before SIGTERM."""
_MIN_QUIET_SECONDS = 1
_QUIET_SHARE = 0.1
"""The share of an iteration's time that must pass with no change before a save of several files counts as whole."""


class ProgramStopper:
    """Decides when a program must stop, and schedules the signals that end it if it does not leave by itself.

    Our trainer saves and stops before its next update. A script that saves for itself is paused just after a save.
    """

    def __init__(self, session: TrialSession, process: ProgramProcess, folder: ProgramFolder) -> None:
        self._session = session
        self._process = process
        self._files = folder.files
        self._fits = folder.fits
        self.save_timing = SaveTiming()
        self.is_releasing = False
        """Whether the program is being stopped so that a later attempt can resume it."""
        self._has_paused_in_log = False

    @property
    def is_stopping(self) -> bool:
        """Whether the program is being stopped, for any reason."""
        return self.is_releasing or self._session.is_pruned

    @property
    def must_leave_log(self) -> bool:
        """Whether the program's call to log must raise `SystemExit`, because it is pruned or is to pause there."""
        return self._session.is_pruned or self._has_paused_in_log

    def prune(self) -> None:
        """End the program for good, once it has had time to close its W&B run."""
        self._session.is_pruned = True
        self._process.stop(_CLOSE_RUN_SECONDS, _KILL_SECONDS)

    def on_run_closed(self) -> None:
        """End a pruned program soon, now that it has closed its run."""
        self._process.stop(_EXIT_SECONDS, _KILL_SECONDS)

    def release(self) -> None:
        """End the program so that a later attempt can resume it. Our trainer first gets time to save."""
        if not self.is_releasing:
            self.is_releasing = True
            self._session.announce_checkpoint()  # The agent then waits for as long as we do.
            self._process.stop(_UPDATE_SECONDS if self._fits.is_training else 0, _KILL_SECONDS)

    def end_early(self, set_outcome: Callable[..., None], **fields: Any) -> None:
        """End the program, which is on its way out already, so that the next attempt can go back."""
        set_outcome(**fields)
        self.is_releasing = True
        self._process.stop(_CLOSE_RUN_SECONDS, _KILL_SECONDS)

    def request_for_trainer(self) -> StopRequest | None:
        """Return why our trainer must stop before its next update, if it must."""
        if self._session.is_pruned:
            return StopRequest.PRUNE
        if self._session.stop_request() is StopRequest.PAUSE and not self.is_releasing:
            return StopRequest.PAUSE  # The trainer trains on if it cannot save the whole run.
        if self.is_releasing or self._session.is_asked_to_release():
            self.release()
            return StopRequest.PREEMPT
        return None

    def before_iteration(self) -> None:
        """Pause a script that is to pause, if it has saved the iteration before this one, or still nothing at all."""
        if self._is_script_to_pause():
            self._files.scan(self._session.state_dict(), now=True)
            if not self._files.changed_at or self.save_timing.belongs_to_previous(self._files.changed_at):
                self._pause_in_log()

    def after_iteration(self) -> None:
        """Pause a script that is to pause, if it had saved this iteration before it logged it."""
        if self._is_script_to_pause() and self.save_timing.belongs_to_current(self._files.changed_at):
            self._files.pair_with(self._session.state_dict())
            self._pause_in_log()
        self.save_timing.record_iteration()

    def has_saved_for_pause(self) -> bool:
        """Return whether a script that is to pause has saved the iteration that it logged last."""
        return (
            self._is_script_to_pause()
            and self.save_timing.has_settled_after_latest(self._files.changed_at)
            and not self._files.open_files.is_saving()
        )

    def _is_script_to_pause(self) -> bool:
        return self._session.stop_request() is StopRequest.PAUSE and not self.is_stopping and not self._fits.is_training

    def _pause_in_log(self) -> None:
        self.is_releasing = self._has_paused_in_log = True
        self._process.stop(_CLOSE_RUN_SECONDS, _KILL_SECONDS)


class SaveTiming:
    """Compares the time of a folder's last change with the times of the iterations, in seconds since 1970.

    Some scripts log the metric and then save, and others save and then log. So that a pause neither repeats an
    iteration nor skips one, a save is taken to belong to the nearer of the two logs around it.
    """

    def __init__(self) -> None:
        now = time.time()
        self._log_started_at = now
        self._iteration_logged_at = now
        """When the latest iteration's log began. A file written just after it returns may bear an earlier time."""
        self._resumed_at = now
        """When the latest iteration's log returned to the script."""
        self._iteration_seconds = 0.0

    def start_log(self) -> None:
        """Take note that the script has begun to log. Its wait for the controller is no part of an iteration."""
        self._log_started_at = time.time()

    def record_iteration(self) -> None:
        """Take note that the metric has just been logged."""
        self._iteration_seconds = self._log_started_at - self._resumed_at
        self._iteration_logged_at = self._log_started_at
        self._resumed_at = time.time()

    def belongs_to_previous(self, saved_at: float) -> bool:
        """Return whether a save belongs to the iteration before the one that is being logged now."""
        return self._iteration_logged_at <= saved_at and not self.belongs_to_current(saved_at)

    def belongs_to_current(self, saved_at: float) -> bool:
        """Return whether a save belongs to the iteration that is being logged now."""
        return saved_at > (self._resumed_at + self._log_started_at) / 2

    def has_settled_after_latest(self, saved_at: float) -> bool:
        """Return whether a save closely followed the latest iteration, and seems to be whole."""
        is_close = self._iteration_logged_at <= saved_at < self._resumed_at + self._iteration_seconds / 2
        return is_close and time.time() - saved_at > max(_MIN_QUIET_SECONDS, _QUIET_SHARE * self._iteration_seconds)
