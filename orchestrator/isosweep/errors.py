"""Defines the errors that end a command with a message and no traceback, and helps to word their messages."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

_MIN_PREFIX_LENGTH = 3


def advise_extra(extra: str) -> str:
    """Return a sentence that says how to install one of the package's extras."""
    return f"Install isosweep again with that extra, by `uv tool install` or `pip install 'PATH[{extra}]'`."


class SweepError(Exception):
    """A command's work has failed. The message says why."""

    exit_status = 1


class InputError(SweepError):
    """A file, flag or name is wrong. The message says which, and how to mend it."""

    exit_status = 2


class NoSuchSweepError(InputError):
    """There are sweeps, but none has the name that was given."""


def valid_unicode(text: str) -> str:
    """Return the text with "?" for what UTF-8 cannot hold, such as the bytes of a file name in another encoding."""
    return text.encode(errors="replace").decode()


def suggest(word: object, known: Iterable[str]) -> str:
    """Return a sentence for an error about an unknown name: the known name that was probably meant, or all of them."""
    names = list(known)
    closest = _closest_name(str(word), names)
    if closest is None:
        return f"Use one of: {', '.join(names)}."
    return f"Did you mean {closest!r}?"


def _closest_name(word: str, names: list[str]) -> str | None:
    """Return the shortest name that starts with `word`, or else one that is spelt much like it."""
    if len(word) >= _MIN_PREFIX_LENGTH:
        completions = [name for name in names if name.lower().startswith(word.lower())]
        if completions:
            return min(completions, key=len)
    similar = get_close_matches(word, names, n=1) or get_close_matches(word.lower(), names, n=1)
    return similar[0] if similar else None


def describe_changes(before: Mapping[str, object], after: Mapping[str, object]) -> str:
    """Return the keys whose values differ, with both values, or an empty text if none does."""
    changed = sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))
    return "; ".join(f"{key} was {before.get(key)!r} and is now {after.get(key)!r}" for key in changed)
