"""Waking long polls, which are coroutines, from the threads that change state."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")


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


async def long_poll(signal: Signal, look: Callable[[], Awaitable[T]], is_answer: Callable[[T], bool], wait: float) -> T:
    deadline = time.monotonic() + wait
    while True:
        with signal.listening() as changed:
            found = await look()
            if is_answer(found) or time.monotonic() >= deadline:
                return found
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), deadline - time.monotonic())
