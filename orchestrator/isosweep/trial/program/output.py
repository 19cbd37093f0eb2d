"""Reads the metric from a program's output, for a program in which no Python of ours sees it being printed."""

import codecs
import os
import selectors
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

import psutil

from isosweep.script.printed_values import PrintedValues

_READ_BYTES = 2**20
_POLL_SECONDS = 0.05
_REMEMBERED_LINES = 1000


class ProgramOutput:
    """Holds the pipe to which a program prints under `metric.pattern`, and copies all of it to the trial's output.

    A thread empties the pipe, so that the program never waits for the trial.
    """

    def __init__(self, pattern: str, warn: Callable[[str], None]) -> None:
        self._read_end, self.write_end = os.pipe()
        self._warn = warn
        self._warnings: deque[str] = deque()
        self._printed = PrintedValues(pattern, self._warnings.append)
        self._values: deque[float] = deque()
        self._has_program_ended = False
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._is_seen_in_python = False
        self._relays_by_line: dict[str, set[int]] = {}
        """For each recent line, the processes that started the one which printed it, and so may pass it on."""

    def start(self) -> None:
        """Begin to read, once the program has been started with `write_end`."""
        os.close(self.write_end)
        self._thread.start()

    def finish(self) -> None:
        """Read the rest of what the program has printed, now that it has ended."""
        self._has_program_ended = True
        self._thread.join()

    def take_values(self) -> Iterator[float]:
        """Yield the values that have been printed since the last call, unless `script.patches.printing` sends them."""
        while self._warnings:
            self._warn(self._warnings.popleft())
        while self._values:
            value = self._values.popleft()
            if not self._is_seen_in_python:
                yield value

    def on_printing(self, line: str, pid: int, is_rank_zero: bool) -> dict[str, bool]:
        """Tell a Python that is printing a value whether that `counts`. It does not if it passes on a child's line."""
        self._is_seen_in_python = True
        if not is_rank_zero:
            return {"counts": False}
        if pid in self._relays_by_line.get(line, ()):
            return {"counts": False}
        with suppress(psutil.Error):
            self._relays_by_line[line] = {parent.pid for parent in psutil.Process(pid).parents()}
        if len(self._relays_by_line) > _REMEMBERED_LINES:
            del self._relays_by_line[next(iter(self._relays_by_line))]
        return {"counts": True}

    def _copy(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with selectors.PollSelector() as selector, os.fdopen(self._read_end, "rb", buffering=0) as pipe:
            selector.register(pipe, selectors.EVENT_READ)
            is_last = False
            while not is_last:
                is_last = self._has_program_ended  # What it has left running may keep the pipe open, and print on.
                if not selector.select(0 if is_last else _POLL_SECONDS):
                    continue
                data = pipe.read(_READ_BYTES)
                is_last |= not data
                with suppress(OSError), os.fdopen(2, "wb", closefd=False) as output:
                    output.write(data)
                self._add(decoder.decode(data))
        self._add("\n")

    def _add(self, text: str) -> None:
        if not self._is_seen_in_python:
            self._values.extend(value for _, value in self._printed.add(text))
