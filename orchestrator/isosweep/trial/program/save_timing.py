"""Tells which iteration a script's latest save belongs to, so that a pause neither repeats one nor skips one.

Some scripts log the metric and then save, and others save and then log. A save is taken to belong to the nearer of the
two logs around it.
"""

import time

_MIN_QUIET_SECONDS = 1
_QUIET_SHARE = 0.1
"""The share of an iteration's time that must pass with no change before a save of several files counts as whole."""


class SaveTiming:
    """Compares the time of a folder's last change with the times of the iterations, in seconds since 1970."""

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
