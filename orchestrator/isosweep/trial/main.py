"""Sets up a process that the fork server has made, runs its job, and turns an error into an outcome."""

import faulthandler
import logging
import multiprocessing
import os
import pkgutil
import signal
import sys
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from isobatch import DivergedError, DoesNotFitError, InexactSplitError, SplitWarning, UsageError
from isosweep.errors import InputError, SweepError
from isosweep.protocol.agent_api import Cause, Outcome, Progress
from isosweep.trial import supervisor
from isosweep.trial.messages import Channel, TrialEnded

SHOW_STACK = signal.SIGQUIT
"""The signal that makes a trial print its stack. SIGUSR1 and SIGUSR2 are left to the cluster."""
JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
"""A terminal or cluster sends these to every process. They are blocked in the fork server and the supervisors."""
_MAX_MESSAGE_LENGTH = 4000
_MACHINE_ERRORS = (
    "CUDA error",
    "CUBLAS_STATUS",
    "CUDNN_STATUS",
    "NCCL",
    "gloo",
    "EADDRINUSE",
    "DataLoader worker (pid",
)
"""Words in an error which suggest that the machine is at fault, and not the trial."""


class AgentUnusableError(SweepError):
    """The trial is sound, but must not run on this machine."""


@dataclass(frozen=True)
class Launch:
    """Says what a forked process is to run, and in which environment."""

    target: str
    """The `module:function` to call with `argument` and the channel. It is text, so the agent need not import it."""
    argument: Any
    environment: dict[str, str]
    log: Path | None
    """Where output goes. None is the parent's standard error."""


def main(launch: Launch, connection: Connection, control_pipe: Connection) -> None:
    """Run the target under a supervisor. `connection` leads to the agent, and `control_pipe` is the supervisor's."""
    supervisor.fork_trial(control_pipe, connection)
    channel = Channel(connection)
    channel.obey_sigterm()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
    os.environ.clear()
    os.environ.update(launch.environment)
    multiprocessing.set_start_method("fork", force=True)  # Loader workers then start warm too.
    _redirect_output(launch.log)
    faulthandler.enable(2, all_threads=False)
    faulthandler.register(SHOW_STACK, 2, all_threads=False)
    _forward_notes(channel)
    try:
        target = pkgutil.resolve_name(launch.target)
        target(launch.argument, channel)
    except (Exception, SystemExit) as error:
        channel.ask(outcome_of_error(error))


def outcome_of_error(error: BaseException) -> TrialEnded:
    """Return the outcome for an error. Our own errors explain themselves, and any other logs its traceback."""
    message = str(error)[:_MAX_MESSAGE_LENGTH]
    if not isinstance(error, SweepError | UsageError | DoesNotFitError | DivergedError):
        with suppress(OSError):
            traceback.print_exception(error)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{type(error).__name__}: {message} (at {frame.filename}:{frame.lineno})"
    causes: dict[type, Cause] = {DivergedError: "diverged", DoesNotFitError: "too_big", AgentUnusableError: "agent"}
    fits_inexactly = isinstance(error, InexactSplitError)
    cause = "too_big" if fits_inexactly else causes.get(type(error), "error")
    outcome = Outcome(state="failed", error=_valid_unicode(message), cause=cause, fits_inexactly=fits_inexactly)
    outcome.memory_was_taken = isinstance(error, DoesNotFitError) and error.memory_was_taken
    blames_machine = isinstance(error, OSError) or any(words in message for words in _MACHINE_ERRORS)
    return TrialEnded(outcome, bad_input=isinstance(error, InputError | UsageError), blames_machine=blames_machine)


def _valid_unicode(text: str) -> str:
    """Replace what JSON cannot hold, such as the bytes of a file name that is not UTF-8."""
    return text.encode(errors="replace").decode()


def _redirect_output(log: Path | None) -> None:
    if log is not None:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
    os.dup2(2, 1)  # The parent's standard output may be reserved for JSON.
    sys.stdout = sys.stderr


def _forward_notes(channel: Channel) -> None:
    """Send our own log messages and split warnings to the agent, which shows them and passes them on."""

    class NoteHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            is_rank_zero = os.environ.get("LOCAL_RANK", "0") == "0"
            if is_rank_zero and not getattr(record, "is_plan", False):  # The plan is sent as a message of its own.
                note = record.getMessage()[:_MAX_MESSAGE_LENGTH]
                channel.send(Progress(note=_valid_unicode(note)))

    for logger in map(logging.getLogger, ("isobatch", "isosweep")):
        logger.handlers = [NoteHandler()]
        logger.propagate = False
        logger.setLevel(logging.INFO)
    original_show_warning = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *where: Any, **rest: Any) -> None:
        if issubclass(category, SplitWarning):
            channel.send(Progress(note=f"Warning: {message}"))
        else:
            original_show_warning(message, category, *where, **rest)

    warnings.showwarning = show_warning
