"""Defines the errors that isobatch raises, and its warning."""


class UsageError(ValueError):
    """A setting, module, batch or data set cannot be used as it is. The message says what to change."""


class DoesNotFitError(RuntimeError):
    """One example does not fit in memory. The message holds a table of what takes the room, and the remedies."""

    memory_was_taken = False
    """Whether another process held much of the GPU, so that the same run may fit there later."""


class DivergedError(RuntimeError):
    """The loss or gradient was not finite for many updates in a row."""


class SplitWarning(UserWarning):
    """The result depends on how the batch is cut, and so on the machine."""


class InexactSplitError(DoesNotFitError):
    """The batch fits only if it is cut in a way that changes the result, and `require_exact` forbids that."""
