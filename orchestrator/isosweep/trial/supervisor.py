"""Runs as the parent of a trial's process, and ends all that the trial started when the trial or the agent ends.

It runs none of the user's code, so it works when the trial is frozen, or hangs while holding the GIL.
"""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from isosweep import _compat, temporary_files

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_TERMINATE_SECONDS = 1


def fork_trial(control_pipe: Connection, trial_pipe: Connection, work_dir: Path | None) -> None:
    """Fork the trial's process and become its supervisor. This returns only in the trial's process.

    The agent sends signals for the trial down `control_pipe`, and closes it to end the trial. It gets the trial's exit
    status back. `trial_pipe` is the trial's own connection to the agent. The temporary files that are recorded in
    `work_dir` are deleted when the trial has ended, even if the agent is gone.
    """
    os.setsid()  # A terminal's Ctrl-C then reaches only the agent.
    _compat.detach_from_fork_server()  # The fork server then ends with the agent,
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)  # which wakes this process if it is frozen.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans become our children, even from a session of their own.
    trial_pid = os.fork()
    if trial_pid == 0:
        control_pipe.close()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        return
    try:
        trial_pipe.close()
        trial = psutil.Process(trial_pid)
        threading.Thread(target=_forward_signals, args=(control_pipe, trial), daemon=True).start()
        exit_status = _wait_for(trial_pid)
        _end_descendants()
        if work_dir is not None:
            temporary_files.delete_recorded(work_dir)
        control_pipe.send(exit_status)
    finally:
        os.killpg(0, signal.SIGKILL)


def _forward_signals(control_pipe: Connection, trial: psutil.Process) -> None:
    """Pass the agent's signals on to the trial, and kill the trial when the agent closes the pipe."""
    with suppress(psutil.Error):
        with suppress(EOFError, OSError):
            while True:
                trial.send_signal(control_pipe.recv())
        trial.kill()


def _wait_for(trial_pid: int) -> int:
    """Return the trial's exit status, and collect the orphans that end before it does."""
    while True:
        pid, wait_status = os.wait()
        if pid == trial_pid:
            return os.waitstatus_to_exitcode(wait_status)


def _end_descendants() -> None:
    """End every process below this one: with SIGTERM first, so that W&B's may write what it holds."""
    signal_number = signal.SIGTERM
    with suppress(ChildProcessError):  # This is raised when no child is left.
        while True:
            ended_pid, _ = os.waitpid(-1, os.WNOHANG)
            if ended_pid:
                continue
            descendants = psutil.Process().children(recursive=True)
            for process in descendants:
                with suppress(psutil.Error):
                    process.send_signal(signal_number)
            psutil.wait_procs(descendants, _TERMINATE_SECONDS)
            signal_number = signal.SIGKILL


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
