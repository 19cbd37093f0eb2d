"""The recent lines of a sweep's story, for `sweep launch` to show.

Waking long polls, which are coroutines, from the threads that change state.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")
_KEPT = 2000


class Notifier:
    def __init__(self) -> None:
        self._listeners: set[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = set()

    def notify(self) -> None:
        for loop, event in list(self._listeners):
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(event.set)

    @contextmanager
    def listening(self) -> Iterator[asyncio.Event]:
        """Listen before looking at the state, so that no change falls between the look and the wait."""
        listener = (asyncio.get_running_loop(), asyncio.Event())
        self._listeners.add(listener)
        try:
            yield listener[1]
        finally:
            self._listeners.discard(listener)


async def long_poll(
    signal: Notifier, look: Callable[[], Awaitable[T]], is_answer: Callable[[T], bool], wait: float
) -> T:
    deadline = time.monotonic() + wait
    while True:
        with signal.listening() as changed:
            found = await look()
            if is_answer(found) or time.monotonic() >= deadline:
                return found
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), deadline - time.monotonic())


class EventLog:
    def __init__(self) -> None:
        self.changed = Notifier()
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
