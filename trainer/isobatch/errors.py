"""Defines the errors that isobatch raises, its warning, and how its notes are logged."""

import logging
import sys
from functools import cache

MEMORY_TAKEN_CODE = "[memory_was_taken]"
"""Marks an error's message, which is all that another rank, or a launcher that prints the error, passes on."""


class UsageError(ValueError):
    """A setting, module, batch or data set cannot be used as it is. The message says what to change."""


class DoesNotFitError(RuntimeError):
    """The batch does not fit in memory in any mode. The message says why, and names the remedies."""

    @property
    def memory_was_taken(self) -> bool:
        """Whether another process held much of the GPU, so that the same run may fit there later."""
        return MEMORY_TAKEN_CODE in str(self)

    @memory_was_taken.setter
    def memory_was_taken(self, was_taken: bool) -> None:
        message = str(self).replace(f"{MEMORY_TAKEN_CODE} ", "")
        self.args = (f"{MEMORY_TAKEN_CODE} {message}" if was_taken else message,)


class DivergedError(RuntimeError):
    """The loss or gradient was not finite for many updates in a row."""


class ResumeError(RuntimeError):
    """A checkpoint is of another run than the one that was to go on from it. The message says how they differ."""


class SplitWarning(UserWarning):
    """The result depends on how the batch is cut, and so on the machine."""


class InexactSplitError(DoesNotFitError):
    """The batch fits only if it is cut in a way that changes the result, and `require_exact` forbids that."""


class LateAuditError(InexactSplitError):
    """An audit has failed after batches that were cut in the same way and not audited, so those may have been wrong.

    Attributes:
        audited_updates: How many updates are known to be exact. The run must go back to this one, or an earlier one.
        failed_modes: The modes that it must not use from there on.
        cause: What was found, in words that can follow "because".
    """

    def __init__(self, message: str, audited_updates: int, failed_modes: tuple[str, ...], cause: str) -> None:
        super().__init__(message)
        self.audited_updates = audited_updates
        self.failed_modes = failed_modes
        self.cause = cause

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (str(self), self.audited_updates, self.failed_modes, self.cause)


@cache
def note_once(line: str) -> None:
    """Log a line, unless this process has logged it before."""
    logging.getLogger("isobatch").info("%s", line)


def set_up_logging() -> None:
    """Print the plan and other notes to standard error, unless the program has set up logging itself."""
    log = logging.getLogger("isobatch")
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler(sys.stderr))
