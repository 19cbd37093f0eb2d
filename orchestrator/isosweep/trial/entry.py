"""The first code that a forked process runs: cut loose from the fork server, then do the job."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import warnings
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from isobatch import DivergedError, DoesNotFitError, SplitWarning, UsageError
from isosweep.errors import InputError, SweepError
from isosweep.protocol import Outcome, Progress


@dataclass(frozen=True)
class Launch:
    target: str
    """`module:function`, called with `argument` and the channel. Named, so that the parent need not import it."""
    argument: Any
    environment: dict[str, str]
    log: Path | None
    """Where output goes. None is the parent's standard error."""


class Channel:
    """The pipe to the agent."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock, self._pid = connection, threading.Lock(), os.getpid()

    def send(self, message: Any) -> None:
        if os.getpid() == self._pid:  # not from a loader's worker
            with self._lock:
                self._connection.send(message)

    def ask(self, message: Any) -> Any:
        self.send(message)
        return self._connection.recv()


def main(launch: Launch, connection: Connection) -> None:
    os.setsid()  # one signal then ends loader workers too, and a terminal's Ctrl-C reaches only the agent
    threading.Thread(target=_end_with_parent, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    os.environ.clear()
    os.environ.update(launch.environment)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers
    _redirect_output(launch.log)
    channel = Channel(connection)
    _forward_notes(channel)
    try:
        module, function = launch.target.split(":")
        getattr(import_module(module), function)(launch.argument, channel)
    except (Exception, SystemExit) as error:
        channel.ask(failure(error))


def failure(error: BaseException, updates: int = 0) -> Outcome:
    """Errors of ours explain themselves. Any other leaves its traceback in the log."""
    if isinstance(error, SweepError | UsageError | DoesNotFitError | DivergedError):
        bad_input = isinstance(error, InputError | UsageError)
        return Outcome(state="failed", error=str(error), updates=updates, bad_input=bad_input)
    traceback.print_exception(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = f"{type(error).__name__}: {str(error)[:4000]} (at {place.filename}:{place.lineno})"
    return Outcome(state="failed", error=message, updates=updates)


def _end_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os.killpg(0, signal.SIGKILL)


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
                channel.send(Progress(note=record.getMessage()))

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
