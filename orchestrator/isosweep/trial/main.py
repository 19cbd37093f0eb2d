"""The first code that a forked process runs: cut loose from the fork server, then do the job."""

import faulthandler
import logging
import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from isobatch import DivergedError, DoesNotFitError, SplitWarning, UsageError
from isosweep.errors import InputError, SweepError
from isosweep.protocol.agent_api import Cause, Outcome, Progress
from isosweep.trial import supervisor
from isosweep.trial.messages import Channel, TrialEnded

SHOW_STACK = signal.SIGQUIT  # the user signals are a cluster's
JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
"""A terminal or cluster sends these to every process. They are blocked in the fork server and the wardens."""
_LONGEST = 4000
_MACHINE_SIGNS = ("CUDA error", "CUBLAS_STATUS", "CUDNN_STATUS", "NCCL", "gloo", "EADDRINUSE", "DataLoader worker (pid")


class AgentUnusableError(SweepError):
    """The trial is sound, but must not run on this machine."""


@dataclass(frozen=True)
class Launch:
    target: str
    """`module:function`, called with `argument` and the channel. Named, so that the parent need not import it."""
    argument: Any
    environment: dict[str, str]
    log: Path | None
    """Where output goes. None is the parent's standard error."""


def main(launch: Launch, connection: Connection, leash: Connection) -> None:
    supervisor.fork_trial(leash, connection)
    channel = Channel(connection)
    channel.obey_sigterm()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
    os.environ.clear()
    os.environ.update(launch.environment)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers
    _redirect_output(launch.log)
    faulthandler.enable(2, all_threads=False)
    faulthandler.register(SHOW_STACK, 2, all_threads=False)
    _forward_notes(channel)
    try:
        module, function = launch.target.split(":")
        getattr(import_module(module), function)(launch.argument, channel)
    except (Exception, SystemExit) as error:
        channel.ask(failure(error))


def failure(error: BaseException, updates: int = 0) -> TrialEnded:
    """Errors of ours explain themselves. Any other leaves its traceback in the log."""
    message = str(error)[:_LONGEST]
    if not isinstance(error, SweepError | UsageError | DoesNotFitError | DivergedError):
        with suppress(OSError):
            traceback.print_exception(error)
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{type(error).__name__}: {message} (at {place.filename}:{place.lineno})"
    causes: dict[type, Cause] = {DivergedError: "diverged", DoesNotFitError: "too_big", AgentUnusableError: "agent"}
    outcome = Outcome(state="failed", error=_sendable(message), updates=updates, cause=causes.get(type(error), "error"))
    blames_machine = isinstance(error, OSError) or any(sign in message for sign in _MACHINE_SIGNS)
    return TrialEnded(outcome, bad_input=isinstance(error, InputError | UsageError), blames_machine=blames_machine)


def _sendable(text: str) -> str:
    """A file name that is not UTF-8 cannot go into JSON as it is."""
    return text.encode(errors="replace").decode()


def _redirect_output(log: Path | None) -> None:
    if log is not None:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
    os.dup2(2, 1)  # the parent's standard output may be JSON
    sys.stdout = sys.stderr


def _forward_notes(channel: Channel) -> None:
    """Our own messages go to the agent, which shows them and passes them on."""

    class Notes(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if os.environ.get("LOCAL_RANK", "0") == "0" and not getattr(record, "is_plan", False):
                channel.send(Progress(note=_sendable(record.getMessage()[:_LONGEST])))

    for logger in map(logging.getLogger, ("isobatch", "isosweep")):
        logger.handlers, logger.propagate = [Notes()], False
        logger.setLevel(logging.INFO)
    show = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *where: Any, **rest: Any) -> None:
        if issubclass(category, SplitWarning):
            channel.send(Progress(note=f"Warning: {message}"))
        else:
            show(message, category, *where, **rest)

    warnings.showwarning = show_warning
