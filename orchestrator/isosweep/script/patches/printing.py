"""Reports the metric as a Python program prints it, so that a printed value acts as one from `isosweep.report` does.

The trial also reads the program's output, for a program in another language. See `trial.program.output`.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from contextlib import suppress
from typing import Any

from isosweep.script import connection
from isosweep.script.printed_values import PrintedValues
from isosweep.script.remote_session import session

_reporting = threading.local()


def patch_streams(pattern: str) -> None:
    """Have standard output and standard error look for the pattern in what is written to them."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            _patch_stream(stream, PrintedValues(pattern, connection.warn))


def _patch_stream(stream: Any, printed: PrintedValues) -> None:
    original_write = stream.write

    def write(text: str) -> Any:
        if not isinstance(text, str) or getattr(_reporting, "is_active", False):
            return original_write(text)
        values = _claim(printed, text)
        count = original_write(text)
        _report(values)
        return count

    def finish_last_line() -> None:
        with suppress(SystemExit):
            _report(_claim(printed, "\n"))

    stream.write = write
    atexit.register(finish_last_line)


def _claim(printed: PrintedValues, text: str) -> list[float]:
    """Return the values to report, after telling the trial not to take them from the output too."""
    values = []
    for line, value in printed.add(text):
        fields = {"line": connection.as_message(line), "pid": os.getpid(), "is_rank_zero": connection.is_rank_zero()}
        if connection.call_trial_from_any_rank("printing", **fields).get("counts"):
            values.append(value)
    return values


def _report(values: list[float]) -> None:
    _reporting.is_active = True
    try:
        for value in values:
            session.report_printed(value)
    finally:
        _reporting.is_active = False
