"""Notices a trial that hangs, is frozen, has run out of time, or is too slow to stop."""

import math
import time
from pathlib import Path
from typing import Any

from isosweep.agent.processes import TrialProcesses
from isosweep.checkpoints.saved import Saved
from isosweep.protocol.agent_api import Assignment, Outcome
from isosweep.trial.messages import Saving, StillRunning

HAND_BACK_SECONDS = 300
"""How long a stopping agent gives a trial to write its checkpoint and have it sent."""
_MIN_UPDATE_SECONDS = 8
_MAX_UPDATE_SECONDS = 60
"""The longest wait for a pre-empted trial's next update. It gets twice its last batch's time, or all if validating."""
_MAX_GAP_SECONDS = 1
"""The most time between two observations that counts against the trial. In any more, the agent itself was held up."""
_FROZEN_SECONDS = 30


class Watchdog:
    """Times the silences between a trial's messages, and says when the trial should be given up."""

    def __init__(self, assignment: Assignment, ranks: TrialProcesses, log_file: Path) -> None:
        self._limits = assignment.sweep.limits
        self._ranks = ranks
        self._log_file = log_file
        self._log_size = 0
        self._frozen_check_seconds = min(_FROZEN_SECONDS, assignment.lease_seconds) / 2
        self._observed_at = time.monotonic()
        self._silent_seconds = 0.0
        self._silent_seconds_at_check = 0.0
        self._was_frozen = False
        self._batch_seconds = 0.0
        self._is_saving = False
        self._saved_at = -math.inf
        self.has_trained = False
        """Whether the trial has finished a batch in this attempt."""

    def observe(self, message: Any) -> None:
        """Take note of the trial's latest message, or of None if it sent none. Call this at least once a second."""
        now = time.monotonic()
        self._silent_seconds += min(now - self._observed_at, _MAX_GAP_SECONDS)
        self._observed_at = now
        if isinstance(message, StillRunning):
            if message.is_validating:
                self._batch_seconds = math.inf
            elif self.has_trained:  # The silence before the first batch was spent on starting up.
                self._batch_seconds = self._silent_seconds
            self.has_trained = True
            self._is_saving = False
        elif isinstance(message, Saving):
            self._is_saving = True
        elif isinstance(message, Saved):
            self._is_saving = False
            self._saved_at = now
        # While the data is being prepared, a progress bar is the only sign of life.
        if message is not None or (not self.has_trained and self._has_log_changed()):
            self._silent_seconds = 0
            self._silent_seconds_at_check = 0
            self._was_frozen = False

    def find_failure(self, trial_seconds: float) -> Outcome | None:
        """Return the failure with which the trial must be ended, if any. `trial_seconds` covers all its attempts."""
        limits = self._limits
        if limits.trial_time is not None and trial_seconds > limits.trial_time:
            return Outcome(state="failed", error=f"It ran past limits.trial_time, which is {limits.trial_time:g} s.")
        is_stalled = self._silent_seconds > limits.stall_time
        if self._is_frozen(is_stalled):
            return Outcome(state="failed", cause="killed", error="The trial's process was frozen by a signal.")
        if is_stalled:
            self._ranks.show_stacks()
            error = f"It hung: nothing happened for {limits.stall_time:g} s. If it is slow, raise limits.stall_time."
            return Outcome(state="failed", cause="crashed", error=error)
        return None

    def is_worth_waiting_for(self, seconds: float) -> bool:
        """Return whether a trial that was pre-empted `seconds` ago may yet stop cleanly.

        Saving a checkpoint starts the wait afresh, because the trial then has a W&B run to close.
        """
        if not self.has_trained or seconds > HAND_BACK_SECONDS:
            return False
        if self._is_saving:
            return True
        waited = min(seconds, time.monotonic() - self._saved_at)
        allowed = min(max(_MIN_UPDATE_SECONDS, 2 * self._batch_seconds), _MAX_UPDATE_SECONDS)
        return waited <= allowed

    def _is_frozen(self, is_stalled: bool) -> bool:
        """Return whether a signal holds the trial's process stopped, at two checks in a row or when it has stalled."""
        is_check_due = self._silent_seconds - self._silent_seconds_at_check > self._frozen_check_seconds
        if not (is_stalled or is_check_due):
            return False
        was_frozen = self._was_frozen
        is_frozen = self._ranks.is_frozen()
        self._was_frozen = is_frozen
        self._silent_seconds_at_check = self._silent_seconds
        return is_frozen and (was_frozen or is_stalled)

    def _has_log_changed(self) -> bool:
        """Return whether the log's size has changed since the last call."""
        previous_size = self._log_size
        self._log_size = self._log_file.stat().st_size if self._log_file.exists() else 0
        return self._log_size != previous_size
