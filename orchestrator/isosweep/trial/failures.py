"""Decides what an error says about its trial and its machine, for recipes and for programs.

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
from isobatch.errors import MEMORY_TAKEN_CODE
from isosweep.errors import InputError, SweepError
from isosweep.protocol.agent_api import Cause, Outcome
from isosweep.script.connection import as_message, describe_error
from isosweep.trial.messages import TrialEnded

_EXTERNAL_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_MAX_LINE_LENGTH = 2000
_RECIPE_FAULT_WORDS = re.compile(r"CUDA error|CUBLAS_STATUS|CUDNN_STATUS|NCCL|gloo|EADDRINUSE|DataLoader worker \(pid")
_PROGRAM_FAULT_WORDS = re.compile(r"(OS|FileNotFound|Permission|Import|ModuleNotFound)Error|CUDA error|NCCL")
"""No self-test checks a program's agent before it is benched, so errors that soon pass, like timeouts, are left out."""
_PROGRAM_TOO_BIG_WORDS = re.compile(r"CUDA out of memory|CUDA error: out of|RESOURCE_EXHAUSTED")
"""A broken GPU or a quota can give these too, so a recipe leaves them to its agent's self-test."""
_ERROR_LINE = re.compile(
    r"(?m)^(?:\[rank\d+\]: )?((?:\w+\.)*\w*(?:Error|Exception)\b.*|\S+: error: .*|/usr/bin/env: .*)$"
)


class AgentUnusableError(SweepError):
    """The trial is sound, but must not run on this machine."""


@dataclass(frozen=True)
class Failure:
    """Describes an error as plain data. `script.connection.describe_error` gives these fields for an exception."""

    text: str
    """The error's class and message, as Python prints them, then a line for each error that it was raised `from`."""
    kinds: Sequence[str] = ()
    """The names of all those errors' classes and their bases. Printed output gives none."""
    errnos: Sequence[int] = ()
    """The system's codes for those errors, and for one that was being handled."""

    @classmethod
    def last_in(cls, output: str) -> "Failure":
        """Return the last error that a text shows. Its `text` is empty if there is none."""
        return cls(["", *_ERROR_LINE.findall(output)][-1])

    @property
    def first_line(self) -> str:
        """The part of `text` that `last_in` would find, cut to a length that can be shown."""
        return self.text.partition("\n")[0][:_MAX_LINE_LENGTH]

    @property
    def quotes_traceback(self) -> bool:
        """Whether the error only passes on another process's, as those of a loader's worker and `mp.spawn` do."""
        return "Traceback (most recent call last)" in self.text

    def recipe_ending(self, message: str) -> TrialEnded:
        """Return the end of a recipe's attempt that this error has failed. The user is shown `message`."""
        ending = self._ending(message, "agent" if AgentUnusableError.__name__ in self.kinds else "error")
        return replace(ending, blames_machine="OSError" in self.kinds or bool(_RECIPE_FAULT_WORDS.search(self.text)))

    def program_ending(self, message: str, has_logged: bool) -> TrialEnded:
        """Return the same for a program. The cause is `unproven` if this machine may be at fault."""
        if _PROGRAM_TOO_BIG_WORDS.search(self.text):
            return self._ending(message, "too_big")
        may_be_machines_fault = not has_logged or _PROGRAM_FAULT_WORDS.search(self.text)
        return self._ending(message, "unproven" if may_be_machines_fault else "error")

    def _ending(self, message: str, cause: Cause) -> TrialEnded:
        """Return an end with that cause, unless the error is of a class that has its own, or quotes one."""
        names = {*self.kinds, *re.findall(r"\w+", self.text)}
        if "DivergedError" in names:
            cause = "diverged"
        elif names & {"DoesNotFitError", "InexactSplitError", "OutOfMemoryError"}:
            cause = "too_big"
        shown = message.replace(f"{MEMORY_TAKEN_CODE} ", "")
        outcome = Outcome(state="failed", error=shown, cause=cause, fits_inexactly="InexactSplitError" in names)
        outcome.memory_was_taken = MEMORY_TAKEN_CODE in self.text
        # Compiled code and other programs give only the C library's words for the code.
        return TrialEnded(outcome, is_disk_full=errno.ENOSPC in self.errnos or os.strerror(errno.ENOSPC) in self.text)


def ending_of_error(error: BaseException) -> TrialEnded:
    """Return the end for an error in this process. Our own explain themselves, and any other logs its traceback."""
    message = as_message(error)
    if not isinstance(error, SweepError | UsageError | DoesNotFitError | DivergedError):
        with suppress(OSError):
            traceback.print_exception(error)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = as_message(f"{frame.filename}:{frame.lineno}")
        message = f"{type(error).__name__}: {message} (at {place})"
    ending = Failure(**describe_error(error)).recipe_ending(message)
    return replace(ending, bad_input=isinstance(error, InputError | UsageError))


def death(status: int) -> TrialEnded:
    """Return the failure of a process that ended with no message. `status` is its exit status, or minus the signal."""
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    error = f"The trial's process {how}."
    if status == -signal.SIGKILL:
        error += " If the system ran out of memory, try --memory-limit."
    outcome = Outcome(state="failed", error=error, cause="killed" if -status in _EXTERNAL_SIGNALS else "crashed")
    return TrialEnded(outcome, is_asking=False)
