"""Finds out whether a program that has ended has failed, and with which error, even if a wrapper script hides that."""

import signal
from dataclasses import replace
from typing import Any

from isosweep.trial.failures import Failure, death
from isosweep.trial.messages import TrialEnded
from isosweep.trial.program.process import SIGNAL_OF_SHELL_STATUS, ProgramProcess

_MAX_ERROR_LENGTH = 2000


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
        """The exception that ended a Python, unless the program has gone on since."""
        self._errors_by_kind: dict[str, Failure] = {}

    def on_log(self, pid: int | None, has_metric: bool) -> None:
        """Take note that a process has logged a row."""
        self.has_logged = True
        self._python_status = self._fatal_error = None
        if has_metric:
            self._metric_pid = pid
            self._metric_process_has_raised = False

    def on_exiting(self, status: int, pid: int, has_raised: bool) -> None:
        """Remember how a Python process under a wrapper script ends. It `has_raised` if an exception ends it."""
        self._python_status = status
        self._metric_process_has_raised |= has_raised and pid == self._metric_pid
        if status:
            self._fatal_error = None  # If it has one of its own, that comes next.

    def on_raised(self, error: dict[str, Any], is_fatal: bool) -> None:
        """Remember an exception. One that is not known to be fatal only adds its codes to a printed one of its kind."""
        failure = self._errors_by_kind[error["kinds"][0]] = Failure(**error)
        if is_fatal:
            self._fatal_error = failure

    def failure(self) -> TrialEnded | None:
        """Return how the program has failed, if it has. The cause is `unproven` if this machine may be at fault."""
        status = self._status()
        if status <= 0:
            return replace(death(status), is_asking=True) if status else None
        error = self._error()
        first_line = error.line.partition("\n")[0][:_MAX_ERROR_LENGTH]
        ending = error.ending(f"The program exited with status {status}. {first_line}".strip())
        if error.cause == "error" and (ending.blames_machine or not self.has_logged):
            ending.outcome.cause = "unproven"
        return ending

    def _status(self) -> int:
        status = self._process.status or 0
        if self._process.has_signalled_itself():  # The wrapper has left no status, so its last Python's counts.
            if self._python_status is None and self.has_logged:
                return -signal.SIGKILL
            status = self._python_status or 0
        # A wrapper may hide Python's status, as `python train.py | tee log` does.
        return SIGNAL_OF_SHELL_STATUS.get(status, status) or int(self._metric_process_has_raised)

    def _error(self) -> Failure:
        """Return the exception that Python has sent. If there is none, or it quotes another's, search the output."""
        sent = self._fatal_error
        if sent is not None and not sent.quotes_traceback:
            return sent
        printed = Failure.last_in(self._process.output_tail())
        if not printed.line and sent is not None:
            return sent
        same_kind = self._errors_by_kind.get(printed.kinds[0])
        return printed if same_kind is None else replace(same_kind, line=printed.line)
