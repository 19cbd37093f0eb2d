"""Decides what an error says about its trial and its machine, for recipes and programs alike.

An error is known by its classes and codes. Words are matched only here, and only those of other people's libraries.
"""

import errno
import os
import re
import signal
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from isobatch import DivergedError, DoesNotFitError, UsageError
from isosweep.errors import InputError, SweepError
from isosweep.protocol.agent_api import Cause, Outcome
from isosweep.script.connection import as_message, describe_error
from isosweep.trial.messages import TrialEnded

_EXTERNAL_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_TOO_BIG_KINDS = {"DoesNotFitError", "InexactSplitError", "OutOfMemoryError"}
_TOO_BIG_WORDS = re.compile(r"CUDA out of memory|CUDA error: out of|RESOURCE_EXHAUSTED")
_MACHINE_KINDS = {"OSError", "FileNotFoundError", "PermissionError", "ImportError", "ModuleNotFoundError"}
"""The classes that suggest a fault of the machine. Subclasses are listed too, since printed output shows no bases."""
_MACHINE_WORDS = re.compile(r"CUDA error|CUBLAS_STATUS|CUDNN_STATUS|NCCL|gloo|EADDRINUSE|DataLoader worker \(pid")
_ERROR_LINE = re.compile(
    r"(?m)^(?:\[rank\d+\]: )?((?:\w+\.)*(\w*(?:Error|Exception))\b.*|\S+: error: .*|/usr/bin/env: .*)$"
)


class AgentUnusableError(SweepError):
    """The trial is sound, but must not run on this machine."""


@dataclass(frozen=True)
class Failure:
    """Describes an error as plain data. `script.connection.describe_error` gives these fields for an exception."""

    line: str
    """The error's class and message, as Python prints them."""
    kinds: Sequence[str] = ()
    """The names of the error's class and, where they are known, of its bases."""
    errno: int | None = None
    """The system's code for the error, or for the one that led to it."""
    memory_was_taken: bool = False

    @classmethod
    def last_in(cls, output: str) -> "Failure":
        """Return the last error that a text shows. Its `line` is empty if there is none."""
        line, kind = [("", ""), *_ERROR_LINE.findall(output)][-1]
        return cls(line, [kind])

    @property
    def quotes_traceback(self) -> bool:
        """Whether the error only passes on another process's, as those of a loader's worker and `mp.spawn` do."""
        return "Traceback (most recent call last)" in self.line

    @property
    def cause(self) -> Cause:
        """The cause under which the controller handles the failure."""
        if "DivergedError" in self.kinds:
            return "diverged"
        if AgentUnusableError.__name__ in self.kinds:
            return "agent"
        return "too_big" if _TOO_BIG_KINDS.intersection(self.kinds) or _TOO_BIG_WORDS.search(self.line) else "error"

    def ending(self, message: str) -> TrialEnded:
        """Return the end of an attempt that this error has failed. The user is shown `message`."""
        outcome = Outcome(state="failed", error=message, cause=self.cause, memory_was_taken=self.memory_was_taken)
        outcome.fits_inexactly = "InexactSplitError" in self.kinds
        blames_machine = bool(_MACHINE_KINDS.intersection(self.kinds) or _MACHINE_WORDS.search(self.line))
        # Compiled code and other programs give only the C library's words for the code.
        is_disk_full = self.errno == errno.ENOSPC if self.errno else os.strerror(errno.ENOSPC) in self.line
        return TrialEnded(outcome, blames_machine=blames_machine, is_disk_full=is_disk_full)


def ending_of_error(error: BaseException) -> TrialEnded:
    """Return the end for an error in this process. Our own explain themselves, and any other logs its traceback."""
    message = as_message(error)
    if not isinstance(error, SweepError | UsageError | DoesNotFitError | DivergedError):
        with suppress(OSError):
            traceback.print_exception(error)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = as_message(f"{frame.filename}:{frame.lineno}")
        message = f"{type(error).__name__}: {message} (at {place})"
    ending = Failure(**describe_error(error)).ending(message)
    return replace(ending, bad_input=isinstance(error, InputError | UsageError))


def death(status: int) -> TrialEnded:
    """Return the failure of a process that ended with no message. `status` is its exit status, or minus the signal."""
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    error = f"The trial's process {how}."
    if status == -signal.SIGKILL:
        error += " If the system ran out of memory, try --memory-limit."
    outcome = Outcome(state="failed", error=error, cause="killed" if -status in _EXTERNAL_SIGNALS else "crashed")
    return TrialEnded(outcome, is_asking=False)
