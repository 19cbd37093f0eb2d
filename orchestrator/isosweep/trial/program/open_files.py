"""Watches how a program uses its folder: which open files are logs or half-written, and whether it has read any."""

import ctypes
import os
import struct
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from isosweep.trial.program.process import list_writers

_LOG_SUFFIXES = (".log", ".out", ".err", ".wandb")
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
_MIN_OPEN_SECONDS = 1
_TEXT_SAMPLE_BYTES = 4096
_IN_ACCESS = 0x01
_IN_CLOSE_NOWRITE = 0x10
_IN_Q_OVERFLOW = 0x4000
_READ_EVENTS = _IN_ACCESS | _IN_CLOSE_NOWRITE
_EVENT = struct.Struct("iIII")
"""The layout of an inotify event: its watch, its kind, a cookie, and the length of a name, which is 0 for a file."""


@dataclass
class _OpenFile:
    opened_at: float
    """When the file was first seen to be open, on the monotonic clock."""
    has_outlasted_iteration: bool = False


class OpenFiles:
    """Watches the files that are open for writing in a folder.

    A log is a file that has a log's name, or is open to append, or stays open while the program goes on training.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._logs: set[str] = set()
        self._undecided: dict[str, _OpenFile] = {}

    def is_log(self, name: str) -> bool:
        """Return whether the file at that path within the folder is known to be a log."""
        return name in self._logs or name.endswith(_LOG_SUFFIXES) or ".tfevents." in name

    def is_saving(self) -> bool:
        """Return whether any file is open that may be half of a checkpoint."""
        now = time.monotonic()
        undecided = {}
        for path, is_appending in list_writers().items():
            if not Path(path).is_relative_to(self._folder):
                continue
            name = str(Path(path).relative_to(self._folder))
            file = self._undecided.get(name) or _OpenFile(now)
            if is_appending or (now - file.opened_at > _MIN_OPEN_SECONDS and _seems_to_be_log(Path(path), file)):
                self._logs.add(name)
            elif not self.is_log(name):
                undecided[name] = file
        self._undecided = undecided
        return bool(undecided)

    def note_iteration(self) -> None:
        """Take note that the program has logged its metric, which it does not do in the middle of a save."""
        if self._undecided and self.is_saving():
            for file in self._undecided.values():
                file.has_outlasted_iteration = True


def _seems_to_be_log(path: Path, file: _OpenFile) -> bool:
    """Return whether a file that has been open for a while is a log. A save in the background is binary, and busy."""
    if path.suffix in _TEXT_SUFFIXES:
        return True
    if file.has_outlasted_iteration:
        with suppress(OSError), path.open("rb") as opened:
            is_text = b"\0" not in opened.read(_TEXT_SAMPLE_BYTES)
            return is_text or time.time() - path.stat().st_mtime > _MIN_OPEN_SECONDS
    return False


class ReadWatch:
    """Watches some files for reads, through Linux's inotify. Where that cannot be done, they count as read."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._has_read = sys.platform != "linux"
        self._descriptor = -1
        if not self._has_read:
            libc = ctypes.CDLL(None)
            self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            watches = [libc.inotify_add_watch(self._descriptor, os.fsencode(file), _READ_EVENTS) for file in files]
            self._has_read = self._descriptor < 0 or any(watch < 0 for watch in watches)

    def has_read(self) -> bool:
        """Return whether any of the files has been read."""
        with suppress(BlockingIOError):
            while self._descriptor >= 0:
                events = _EVENT.iter_unpack(os.read(self._descriptor, 4096 * _EVENT.size))
                self._has_read |= any(kind & (_READ_EVENTS | _IN_Q_OVERFLOW) for _, kind, _, _ in events)
        return self._has_read

    def close(self) -> None:
        """Stop watching."""
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
