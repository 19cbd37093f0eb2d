"""The parent of a trial's process, which sees to it that nothing the trial started outlives it or the agent.

It runs none of the user's code, so it works when the trial is frozen, or hangs holding Python's lock.
"""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from typing import Any

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_TERMINATE_SECONDS = 1


def fork_trial(leash: Connection, channel: Connection) -> None:
    """Returns only in the trial's process.

    The agent sends signals for the trial down `leash`, and closes it to end the trial. It gets the exit status back.
    """
    os.setsid()  # a terminal's Ctrl-C then reaches only the agent
    _let_fork_server_go()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans come to us, even from a session of their own
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
    if (trial := os.fork()) == 0:
        leash.close()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        return
    try:
        channel.close()
        threading.Thread(target=_obey, args=(leash, psutil.Process(trial)), daemon=True).start()
        while (ended := os.wait())[0] != trial:
            pass
        _end_descendants()
        leash.send(os.waitstatus_to_exitcode(ended[1]))
    finally:
        os.killpg(0, signal.SIGKILL)


def _obey(leash: Connection, trial: psutil.Process) -> None:
    with suppress(psutil.Error):
        with suppress(EOFError, OSError):
            while True:
                trial.send_signal(leash.recv())
        trial.kill()


def _end_descendants() -> None:
    number = signal.SIGTERM  # first, so that W&B's process may write what it holds
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            descendants = psutil.Process().children(recursive=True)
            for process in descendants:
                with suppress(psutil.Error):
                    process.send_signal(number)
            psutil.wait_procs(descendants, _TERMINATE_SECONDS)
            number = signal.SIGKILL


def _let_fork_server_go() -> None:
    """It lives as long as anyone holds this pipe. Without us it ends with the agent, which wakes us if frozen."""
    server: Any = vars(forkserver)["_forkserver"]
    if server._forkserver_alive_fd is not None:
        os.close(server._forkserver_alive_fd)
        server._forkserver_alive_fd = None


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
