"""Waking long polls, which are coroutines, from the threads that change state."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Signal:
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
