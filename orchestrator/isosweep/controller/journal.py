"""The recent lines of a sweep's story, for `sweep launch` to show."""

import threading
import time
from collections import deque

from isosweep.controller.signal import Signal

_KEPT = 2000


class Journal:
    def __init__(self) -> None:
        self.changed = Signal()
        self.cursor = time.time_ns() // 1000
        """Grows with every change, whether or not it added a line, and from one controller to the next."""
        self._lines: deque[tuple[int, str]] = deque(maxlen=_KEPT)
        self._lock = threading.Lock()

    def add(self, line: str | None = None, once: bool = False) -> None:
        with self._lock:
            if once and any(line == earlier for _, earlier in self._lines):
                return
            self.cursor += 1
            if line is not None:
                self._lines.append((self.cursor, line))
        self.changed.notify()

    def position_of(self, line: str) -> int:
        """Return the cursor at which that line was added, or 0 if it was not."""
        with self._lock:
            return next((position for position, earlier in self._lines if earlier == line), 0)

    def after(self, cursor: int) -> tuple[list[str], int]:
        with self._lock:
            return [line for position, line in self._lines if position > cursor], self.cursor
