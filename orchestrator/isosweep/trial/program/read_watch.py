"""Tells whether any process has read some files, through Linux's inotify."""

import ctypes
import os
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_IN_ACCESS = 0x01
_IN_CLOSE_NOWRITE = 0x10
_IN_Q_OVERFLOW = 0x4000
_READ_EVENTS = _IN_ACCESS | _IN_CLOSE_NOWRITE
_EVENT = struct.Struct("iIII")
"""The layout of an inotify event: its watch, its kind, a cookie, and the length of a name, which is 0 for a file."""


class ReadWatch:
    """Watches some files for reads from now on. Where that cannot be done, they are taken to have been read."""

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
        self._has_read |= self._take_events()
        return self._has_read

    def close(self) -> None:
        """Stop watching."""
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def _take_events(self) -> bool:
        has_read = False
        with suppress(BlockingIOError):
            while self._descriptor >= 0:
                events = _EVENT.iter_unpack(os.read(self._descriptor, 4096 * _EVENT.size))
                has_read |= any(kind & (_READ_EVENTS | _IN_Q_OVERFLOW) for _, kind, _, _ in events)
        return has_read
