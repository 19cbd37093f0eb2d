"""Noticing that a trial hangs, is frozen, has had its time, or is too slow to hand back."""

import math
import time
from pathlib import Path
from typing import Any

from isosweep.agent.processes import TrialProcesses
from isosweep.protocol.agent_api import Assignment, Outcome
from isosweep.trial.messages import Saved, Saving, StillRunning

_LONGEST_LOOK = 1
"""Any more time between two looks was the agent's own, frozen or waiting, and is not held against the trial."""
_FROZEN_SECONDS = 30
_UPDATE_SECONDS = (8, 60)
"""The least and the most that a pre-empted trial gets to reach its next update: twice its last, or the most if
it is validating."""
HAND_BACK_SECONDS = 300
"""For writing and sending a checkpoint."""


class Watchdog:
    def __init__(self, assignment: Assignment, ranks: TrialProcesses, log: Path) -> None:
        self._limits, self._ranks, self._log = assignment.sweep.limits, ranks, log
        self._frozen_after = min(_FROZEN_SECONDS, assignment.lease_seconds)
        self._looked_at, self._log_size = time.monotonic(), 0
        self._silent = self._stride = self._checked = 0.0
        self._was_frozen = self._is_saving = False
        self._saved_at = -math.inf
        self.has_trained = False
        """In this attempt."""

    def hear(self, message: Any) -> None:
        now = time.monotonic()
        self._silent, self._looked_at = self._silent + min(now - self._looked_at, _LONGEST_LOOK), now
        if isinstance(message, StillRunning):
            self._stride = math.inf if message.is_validating else self._silent if self.has_trained else 0
            self.has_trained = True
        if isinstance(message, Saving | Saved | StillRunning):
            self._is_saving = isinstance(message, Saving)
        if isinstance(message, Saved):
            self._saved_at = now
        if message is not None or (not self.has_trained and self._has_printed()):
            self._silent, self._checked, self._was_frozen = 0, 0, False

    def verdict(self, seconds: float) -> Outcome | None:
        """Why the trial must be ended, after `seconds` over all its attempts."""
        limits = self._limits
        if limits.trial_time is not None and seconds > limits.trial_time:
            return Outcome(state="failed", error=f"It ran past limits.trial_time, which is {limits.trial_time:g} s.")
        is_stalled = self._silent > limits.stall_time
        if is_stalled or self._silent - self._checked > self._frozen_after / 2:
            self._checked, was_frozen, self._was_frozen = self._silent, self._was_frozen, self._ranks.is_frozen()
            if self._was_frozen and (was_frozen or is_stalled):
                return Outcome(state="failed", cause="killed", error="The trial's process was frozen by a signal.")
        if is_stalled:
            self._ranks.show_stacks()
            error = f"It hung: nothing happened for {limits.stall_time:g} s. If it is slow, raise limits.stall_time."
            return Outcome(state="failed", cause="crashed", error=error)
        return None

    def is_worth_waiting_for(self, seconds: float) -> bool:
        """`seconds` after it was pre-empted. A checkpoint restarts the wait, for there is a W&B run to close."""
        if not self.has_trained or seconds > HAND_BACK_SECONDS:
            return False
        least, most = _UPDATE_SECONDS
        waited = min(seconds, time.monotonic() - self._saved_at)
        return self._is_saving or waited <= min(max(least, 2 * self._stride), most)

    def _has_printed(self) -> bool:
        """While data is being prepared, a progress bar is the only sign of life."""
        before, self._log_size = self._log_size, self._log.stat().st_size if self._log.exists() else 0
        return self._log_size != before
