"""Finds out whether a program that has ended has failed, and with which error, even if a wrapper script hides that."""

import signal
from dataclasses import replace
from typing import Any

from isosweep.trial.failures import Failure, death
from isosweep.trial.messages import TrialEnded
from isosweep.trial.program.process import SIGNAL_OF_SHELL_STATUS, ProgramProcess


class ProgramExit:
    """Remembers what the program's Python processes say as they end."""

    def __init__(self, process: ProgramProcess) -> None:
        self._process = process
        self.has_logged = False
        self._python_status: int | None = None
        """How a wrapper's last Python ended, or None if one has logged since and has not said how it ended."""
        self._metric_pid: int | None = None
        """The process that last logged the metric."""
        self._metric_process_has_raised = False
        self._fatal_error: Failure | None = None
        """The exception that ended the program's own process or the metric's, unless the program has gone on since."""
        self._memory_error: Failure | None = None
        """The lack of memory that ended any process, unless the program has gone on since. A launcher hides it."""
        self._errors_by_first_line: dict[str, Failure] = {}

    def on_log(self, pid: int | None, has_metric: bool) -> None:
        """Take note that a process has logged a row."""
        self.has_logged = True
        self._python_status = self._fatal_error = self._memory_error = None
        if has_metric:
            self._metric_pid = pid
            self._metric_process_has_raised = False

    def on_exiting(self, status: int, pid: int, has_raised: bool) -> None:
        """Remember how a Python process under a wrapper script ends. It `has_raised` if an exception ends it."""
        self._python_status = status
        self._metric_process_has_raised |= has_raised and pid == self._metric_pid
        if status:
            self._fatal_error = None  # If it has one of its own, that comes next.

    def on_raised(self, error: dict[str, Any], pid: int) -> None:
        """Remember the exception that ends a Python. The program may survive the end of any but its main ones."""
        failure = Failure(**error)
        self._errors_by_first_line[failure.first_line] = failure
        if failure.program_ending(failure.first_line, self.has_logged).outcome.cause == "too_big":
            self._memory_error = failure
        if pid in (self._process.pid, self._metric_pid):
            self._fatal_error = failure

    def failure(self) -> TrialEnded | None:
        """Return how the program has failed, if it has."""
        status = self._status()
        if status <= 0:
            return replace(death(status), is_asking=True) if status else None
        error = self._memory_error or self._error()
        message = f"The program exited with status {status}. {error.first_line}".strip()
        return error.program_ending(message, self.has_logged)

    def _status(self) -> int:
        status = self._process.status or 0
        if self._process.has_signalled_itself():  # The wrapper has left no status, so its last Python's counts.
            if self._python_status is None and self.has_logged:
                return -signal.SIGKILL
            status = self._python_status or 0
        # A wrapper may hide Python's status, as `python train.py | tee log` does.
        return SIGNAL_OF_SHELL_STATUS.get(status, status) or int(self._metric_process_has_raised)

    def _error(self) -> Failure:
        """Return the exception that ended the program. If there is none, or it quotes another's, search the output."""
        sent = self._fatal_error
        if sent is not None and not sent.quotes_traceback:
            return sent
        printed = Failure.last_in(self._process.output_tail())
        if not printed.text and sent is not None:
            return sent
        return self._errors_by_first_line.get(printed.first_line, printed)
