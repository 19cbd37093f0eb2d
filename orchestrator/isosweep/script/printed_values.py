"""Finds the sweep's metric in what a program prints, by `metric.pattern`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import islice

_MAX_LINE = 2**16
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CURSOR_UP = "\x1b[A"
_NOT_THE_PROGRAMS = ("wandb: ", "[sweep] ")
_WITH_THOUSANDS = r"\d{1,3}(,\d{3})+(\.\d+|,\d{3})"
_UNUSUAL_NUMBER = re.compile(rf"(?i)(?<![\w.])(-?(nan|inf|\d+\.?\d*e[-+]?\d+|{_WITH_THOUSANDS})|-\d+\.?\d*)(?!\w)")
"""Matches a number that a pattern such as `([0-9.]+)` would miss."""
_MAX_UNUSUAL_NUMBERS = 20
_PLAIN_DECIMALS = [f"{0:.{digits}f}" for digits in range(1, 9)]


class PrintedValues:
    """Collects one stream's text into lines, and reads the metric from each line once that is finished.

    As on a terminal, only the last state of a line counts. So a progress bar gives one value, however often a machine
    redraws it. `warn` is given a line for the user.
    """

    def __init__(self, pattern: str, warn: Callable[[str], None]) -> None:
        self._pattern = re.compile(pattern)
        self._warn = warn
        self._has_warned = False
        self._unfinished = ""

    def add(self, text: str) -> Iterator[tuple[str, float]]:
        """Take in more text, and yield each line that it finishes and that has a value, with that value."""
        *finished, rest = (self._unfinished + text).split("\n")
        self._unfinished = (_last_state(rest) + "\r" * rest.endswith("\r"))[-_MAX_LINE:]
        for printed in map(_last_state, finished):
            line = _TERMINAL_CODES.sub("", printed.rpartition(_CURSOR_UP)[2])  # What comes before is a nested bar.
            if line.startswith(_NOT_THE_PROGRAMS):
                continue
            value = self._value_in(line[-_MAX_LINE:])
            if value is not None:
                yield line, value

    def _value_in(self, line: str) -> float | None:
        matches = [match for match in islice(self._pattern.finditer(line), 2) if match[1] is not None]
        if len(matches) > 1 and matches[0][1] != matches[1][1]:
            self._warn_once(f"matches more than once in {line[:200]!r}, and the first counts. Narrow it")
        unusual = self._unusual_value_in(line, last_start=matches[0].start(1) if matches else len(line))
        if unusual is not None or not matches:
            return unusual
        text = matches[0][1]
        try:
            return float(text.rstrip(".,;%)] "))
        except ValueError:
            self._warn_once(f"has found {text[:60]!r}, which is no number and does not count. Narrow its group")
            return None

    def _unusual_value_in(self, line: str, last_start: int) -> float | None:
        """Return the number in the group's place, if the group would match it when spelt as a plain decimal.

        Otherwise a run that diverges to `nan` would keep its earlier value, and 1.5e-05 would be read as 1.5.
        """
        for number in islice(_UNUSUAL_NUMBER.finditer(line), _MAX_UNUSUAL_NUMBERS):
            start = number.start()
            for plain in _PLAIN_DECIMALS if start <= last_start else ():
                match = self._pattern.search(line[:start] + plain + line[number.end() :])
                if match and match.span(1) == (start, start + len(plain)):
                    return float(number[0].replace(",", ""))
        return None

    def _warn_once(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"Warning: metric.pattern {problem}.")


def _last_state(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]
