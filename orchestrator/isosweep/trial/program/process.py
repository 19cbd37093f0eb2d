"""Starts and stops a program's process, and sees whether it is working."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from isosweep.script.import_hooks import UNDER_WRAPPER
from isosweep.trial.program import warm_start

_MIN_BUSY_CPU_SHARE = 0.02
"""The share of a core above which a program counts as working."""
SIGNAL_OF_SHELL_STATUS = {128 + number: -number for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV)}
"""Python's status -N for each status 128 + N, with which a shell exits when its child dies of signal N."""
_OUTPUT_TAIL_BYTES = 2**16
_GROUP_LEADER_SECONDS = 10
"""How long the leader of a wrapper's process group gets to end, in case it is frozen."""


class ProgramProcess:
    """Holds a running program, which is a child of the trial's process and writes to the same output."""

    def __init__(
        self, command: list[str], environment: Mapping[str, str], inherited: Iterable[Any], output: int | None = None
    ) -> None:
        """Start the program. Raises `OSError` if there is none. A forked child first closes what it has `inherited`.

        `output` is a file descriptor to which it prints, in place of the trial's own.
        """
        argv = warm_start.warm_start_argv(command, environment)
        print(f"[sweep] {'warm' if argv else 'cold'} start: {subprocess.list2cmdline(command)}", flush=True)
        self._output_start = _output_size()
        self._group_leader = _start_group_leader() if UNDER_WRAPPER in environment else None
        # The program is in a process group of its own, so that its `kill 0` does not reach the trial.
        group = 0 if self._group_leader is None else self._group_leader.pid
        if argv is None:
            self._popen = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=group
            )
            self.pid = self._popen.pid
        else:
            self.pid = os.fork()
            if self.pid == 0:
                os.setpgid(0, group)
                for connection in inherited:
                    connection.close()
                if output is not None:
                    os.dup2(output, 1)
                    os.dup2(output, 2)
                warm_start.run(argv, environment)
        self.status: int | None = None
        """The program's exit status once it has ended, or minus the number of the signal that ended it."""
        self._scheduled_signals: list[tuple[float, signal.Signals]] = []
        self._checked_at = time.monotonic()
        self._cpu_seconds = 0.0
        self._output_size = self._output_start

    def has_ended(self) -> bool:
        """Return whether the program has ended. If it has not, send it the signals that `stop` has made due."""
        if self.status is None:
            pid, wait_status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                status = os.waitstatus_to_exitcode(wait_status)
                self.status = SIGNAL_OF_SHELL_STATUS.get(status, status)
            else:
                self._send_due_signals()
        return self.status is not None

    def has_signalled_itself(self) -> bool:
        """Return whether a wrapper has died of a signal to its whole process group, as `trap "kill 0" EXIT` sends."""
        status = self.status or 0
        if self._group_leader is None or status >= 0:
            return False
        with suppress(subprocess.TimeoutExpired):
            # The line lets it exit with 0, unless that signal is waiting for it too.
            self._group_leader.communicate(b"\n", _GROUP_LEADER_SECONDS)
        return self._group_leader.returncode == status

    def end_leftovers(self) -> None:
        """End what the program has left running in its process group, so that nothing writes to its folder any more."""
        group = self.pid if self._group_leader is None else self._group_leader.pid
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

    def output_tail(self) -> str:
        """Return the end of what the program has printed, or nothing if the output does not go to a file."""
        if _output_size():
            with suppress(OSError), Path("/proc/self/fd/2").open("rb") as file:
                file.seek(max(self._output_start, _output_size() - _OUTPUT_TAIL_BYTES))
                return file.read().decode(errors="replace").replace("\r", "\n")
        return ""

    def _send_due_signals(self) -> None:
        while self._scheduled_signals:
            due_at, signal_number = self._scheduled_signals[0]
            if due_at > time.monotonic():
                return
            del self._scheduled_signals[0]
            for process in _program_processes():
                with suppress(psutil.Error):
                    process.send_signal(signal_number)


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
