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
    names, text = list(known), str(word)
    begun = sorted((name for name in names if len(text) > 2 and name.lower().startswith(text.lower())), key=len)
    near = begun or get_close_matches(text, names, n=1) or get_close_matches(text.lower(), names, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Use one of: {', '.join(names)}."
