"""Errors that end a command with a message and no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class SweepError(Exception):
    """The work failed."""

    exit_status = 1


class InputError(SweepError):
    """A file, flag or name is wrong. The message says which, and how to mend it."""

    exit_status = 2


def suggest(word: object, known: Iterable[str]) -> str:
    """The fix for a name that is not among `known`."""
    names = list(known)
    near = get_close_matches(str(word), names, n=1) or get_close_matches(str(word).lower(), names, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Use one of: {', '.join(names)}."
