"""Keeps a sweep's recent events for `sweep launch` to show, and wakes the long polls that wait for a change."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from isosweep.protocol.operator_api import Event, EventCode

T = TypeVar("T")
_MAX_EVENTS = 2000


class EventLog:
    """Holds the latest events of one sweep. Any thread may call it."""

    def __init__(self) -> None:
        self.changed = Notifier()
        self.cursor = time.time_ns() // 1000
        """A number that grows with every change, even one that adds no event, and from one controller to the next."""
        self._events: deque[tuple[int, Event]] = deque(maxlen=_MAX_EVENTS)
        self._lock = threading.Lock()

    def add(self, code: EventCode, text: str, once: bool = False) -> None:
        """Add an event. With `once`, nothing happens if the log already has one with that text."""
        with self._lock:
            if once and any(text == earlier.text for _, earlier in self._events):
                return
            self.cursor += 1
            self._events.append((self.cursor, Event(code=code, text=text)))
        self.changed.notify()

    def mark_changed(self) -> None:
        """Tell those who follow the sweep that its state has changed, without adding an event."""
        with self._lock:
            self.cursor += 1
        self.changed.notify()

    def position_of(self, text: str) -> int:
        """Return the cursor at which the event with that text was added, or 0 if there is none."""
        with self._lock:
            return next((position for position, event in self._events if event.text == text), 0)

    def after(self, cursor: int) -> tuple[list[Event], int]:
        """Return the events that were added after `cursor`, and the present cursor."""
        with self._lock:
            return [event for position, event in self._events if position > cursor], self.cursor


class Notifier:
    """Wakes coroutines that wait for a change, from the thread that makes the change."""

    def __init__(self) -> None:
        self._listeners: set[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = set()

    def notify(self) -> None:
        """Set the event of every listener."""
        for loop, event in list(self._listeners):
            with suppress(RuntimeError):  # The server has stopped, and its loop is closed.
                loop.call_soon_threadsafe(event.set)

    @contextmanager
    def listening(self) -> Iterator[asyncio.Event]:
        """Yield an event that `notify` sets. Listen before reading the state, so that no change is missed."""
        event = asyncio.Event()
        listener = (asyncio.get_running_loop(), event)
        self._listeners.add(listener)
        try:
            yield event
        finally:
            self._listeners.discard(listener)


async def long_poll(
    notifier: Notifier, fetch: Callable[[], Awaitable[T]], is_answer: Callable[[T], bool], wait_seconds: float
) -> T:
    """Call `fetch` now and after each change, and return its first result that is an answer, or its last in time."""
    deadline = time.monotonic() + wait_seconds
    while True:
        with notifier.listening() as changed:
            result = await fetch()
            if is_answer(result) or time.monotonic() >= deadline:
                return result
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), deadline - time.monotonic())
