"""Starts and stops a program's process, sees whether it is working, and says why it failed."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from isosweep.protocol.agent_api import Outcome
from isosweep.script.import_hooks import UNDER_WRAPPER
from isosweep.trial import warm_start
from isosweep.trial.messages import death

_MIN_BUSY_CPU_SHARE = 0.02
"""The share of a core above which a program counts as working."""
_SIGNAL_OF_SHELL_STATUS = {128 + number: -number for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV)}
"""A shell exits with 128 + N when its child dies of signal N, for which Python's status is -N."""
_OUTPUT_TAIL_BYTES = 2**16
_MAX_ERROR_LENGTH = 2000
_GROUP_LEADER_SECONDS = 10
"""How long the leader of a wrapper's process group gets to end, in case it is frozen."""
_OUT_OF_MEMORY = re.compile(
    r"CUDA out of memory|OutOfMemoryError|DoesNotFitError|RESOURCE_EXHAUSTED|CUDA error: out of"
)
_MACHINE_ERROR = re.compile(
    r"FileNotFoundError|PermissionError|OSError|ImportError|ModuleNotFoundError|CUDA error|NCCL"
)
_ERROR_LINE = re.compile(
    r"(?m)^(?:\[rank\d+\]: )?((?:\w+\.)*\w*(?:Error|Exception)\b.*|\S+: error: .*|/usr/bin/env: .*)$"
)


class ProgramProcess:
    """Holds a running program, which is a child of the trial's process and writes to the same output."""

    def __init__(
        self, command: list[str], environment: Mapping[str, str], before_warm_start: Callable[[], None]
    ) -> None:
        """Start the program. Raises `OSError` if there is none. A forked child first calls `before_warm_start`."""
        argv = warm_start.warm_start_argv(command, environment)
        print(f"[sweep] {'warm' if argv else 'cold'} start: {subprocess.list2cmdline(command)}", flush=True)
        self._output_start = _output_size()
        self._group_leader = _start_group_leader() if UNDER_WRAPPER in environment else None
        # The program is in a process group of its own, so that its `kill 0` does not reach the trial.
        group = 0 if self._group_leader is None else self._group_leader.pid
        if argv is None:
            self._popen = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, process_group=group)
            self._pid = self._popen.pid
        else:
            self._pid = os.fork()
            if self._pid == 0:
                os.setpgid(0, group)
                before_warm_start()
                warm_start.run(argv, environment)
        self.status: int | None = None
        """The exit status once it has ended, or minus the number of the signal that ended it."""
        self._scheduled_signals: list[tuple[float, signal.Signals]] = []
        self._checked_at = time.monotonic()
        self._cpu_seconds = 0.0
        self._output_size = self._output_start

    def has_ended(self) -> bool:
        """Return whether the program has ended. If it has not, send it the signals that `stop` has made due."""
        if self.status is None:
            pid, wait_status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                self.status = os.waitstatus_to_exitcode(wait_status)
            else:
                self._send_due_signals()
        return self.status is not None

    def has_signalled_itself(self) -> bool:
        """Return whether a wrapper has died of a signal to its whole process group, as `trap "kill 0" EXIT` sends."""
        status = self._status_or_signal()
        if self._group_leader is None or status >= 0:
            return False
        with suppress(subprocess.TimeoutExpired):
            # The line lets it exit with 0, unless that signal is waiting for it too.
            self._group_leader.communicate(b"\n", _GROUP_LEADER_SECONDS)
        return self._group_leader.returncode == status

    def end_leftovers(self) -> None:
        """End what the program has left running in its process group, so that nothing writes to its folder any more."""
        group = self._pid if self._group_leader is None else self._group_leader.pid
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGTERM)

    def stop(self, after: float, patience: float) -> None:
        """Schedule SIGTERM for `after` seconds from now, and SIGKILL for `patience` seconds later.

        An earlier schedule stands if it is sooner, or if its SIGTERM has been sent.
        """
        terminate_at = time.monotonic() + after
        schedule = [(terminate_at, signal.SIGTERM), (terminate_at + patience, signal.SIGKILL)]
        is_unsent = len(self._scheduled_signals) == len(schedule)
        if not self._scheduled_signals or (is_unsent and schedule < self._scheduled_signals):
            self._scheduled_signals = schedule

    def shows_life(self) -> bool:
        """Return whether the program has printed or computed since the last call."""
        cpu_seconds = 0.0
        for process in _program_processes():
            with suppress(psutil.Error):
                cpu_seconds += sum(process.cpu_times()[:4])  # User and system time, with that of ended children.
        now = time.monotonic()
        output_size = _output_size()
        is_busy = abs(cpu_seconds - self._cpu_seconds) > _MIN_BUSY_CPU_SHARE * (now - self._checked_at)
        has_printed = output_size != self._output_size
        self._checked_at = now
        self._cpu_seconds = cpu_seconds
        self._output_size = output_size
        return is_busy or has_printed

    def failure(self, has_logged: bool) -> Outcome:
        """Return the outcome of a program that has failed. Its cause is `unproven` if this machine may be at fault."""
        status = self._status_or_signal()
        if status < 0:
            return death(status).outcome
        error_lines = _ERROR_LINE.findall(self._output_tail())
        last_error = error_lines[-1][:_MAX_ERROR_LENGTH] if error_lines else ""
        error = f"The program exited with status {status}. {last_error}".strip()
        if "DivergedError" in last_error:
            return Outcome(state="failed", error=error, cause="diverged")
        if "InexactSplitError" in last_error:
            return Outcome(state="failed", error=error, cause="too_big", fits_inexactly=True)
        if _OUT_OF_MEMORY.search(last_error):
            memory_was_taken = "Another process has taken" in last_error  # So says isobatch's error.
            return Outcome(state="failed", error=error, cause="too_big", memory_was_taken=memory_was_taken)
        if has_logged and not _MACHINE_ERROR.search(last_error):
            return Outcome(state="failed", error=error, cause="error")
        return Outcome(state="failed", error=error, cause="unproven")

    def _status_or_signal(self) -> int:
        status = self.status or 0
        return _SIGNAL_OF_SHELL_STATUS.get(status, status)

    def _send_due_signals(self) -> None:
        while self._scheduled_signals:
            due_at, signal_number = self._scheduled_signals[0]
            if due_at > time.monotonic():
                return
            del self._scheduled_signals[0]
            for process in _program_processes():
                with suppress(psutil.Error):
                    process.send_signal(signal_number)

    def _output_tail(self) -> str:
        """Return the end of what the program has printed, or nothing if the output does not go to a file."""
        if _output_size():
            with suppress(OSError), Path("/proc/self/fd/2").open("rb") as file:
                file.seek(max(self._output_start, _output_size() - _OUTPUT_TAIL_BYTES))
                return file.read().decode(errors="replace").replace("\r", "\n")
        return ""


def list_writers() -> dict[str, bool]:
    """Return the files that the program has open for writing, and for each whether that is only to append."""
    writers: dict[str, bool] = {}
    for process in _program_processes():
        with suppress(psutil.Error):
            for file in process.open_files():
                if file.mode != "r":
                    writers[file.path] = writers.get(file.path, True) and file.mode.startswith("a")
    return writers


def _program_processes() -> list[psutil.Process]:
    """Return every process below the trial's, except W&B's, which must outlast the program to write what it holds."""
    processes = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if not process.name().startswith("wandb-"):
                processes.append(process)
    return processes


def _start_group_leader() -> "subprocess.Popen[bytes]":
    """Start a process that only waits, in a new process group. It dies of whatever signal that whole group gets."""
    return subprocess.Popen(["/bin/sh", "-c", "read line"], stdin=subprocess.PIPE, process_group=0)


def _output_size() -> int:
    """Return how many bytes the trial has printed, or 0 if its output does not go to a file."""
    return os.fstat(sys.stderr.fileno()).st_size
