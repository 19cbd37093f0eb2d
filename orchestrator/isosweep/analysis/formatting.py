"""Writes text, numbers, counts and durations for a terminal, a notebook or a report."""

import re
from typing import Any

_TERMINAL_CODES = (
    r"(?m)^[^\n]*\r(?=[^\n])"  # Text that the rest of its line overwrites.
    r"|\r"
    r"|\x1b\[[0-9;?]*[A-Za-z]"  # A colour, or a move of the cursor.
)


def clean_log(text: str) -> str:
    """Remove colours, and keep only the last state of a progress bar. One that is still running ends its line."""
    if text.endswith("\r"):
        text += "\n"
    return sanitize(re.sub(_TERMINAL_CODES, "", text))


def sanitize(text: str) -> str:
    """Replace each control character, other than a tab or a line feed, with a question mark."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def format_value(value: Any) -> str:
    """Return a value as text, with a dash for None and six significant digits for a float."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value)


def format_number(value: Any) -> str:
    """Return a value as text, with four significant digits for a float."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 trial" or "1,200 trials"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_duration(seconds: float) -> str:
    """Return a duration in a unit that suits it, as in "45 s" or "2.5 h"."""
    unit, unit_seconds = time_unit(seconds)
    decimals = 1 if seconds < 10 * unit_seconds else 0
    return f"{seconds / unit_seconds:,.{decimals}f} {unit}"


def time_unit(seconds: float) -> tuple[str, int]:
    """Return the unit that suits a duration, as its symbol and its length in seconds."""
    if seconds >= 7200:
        return "h", 3600
    if seconds >= 120:
        return "min", 60
    return "s", 1
