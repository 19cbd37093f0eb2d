"""Keeping a lease alive and delivering a trial's news, so that training never waits for an absent controller."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from isosweep.agent.checkpoints import Parcel
from isosweep.agent.context import CHECK_SECONDS, Context, Stopped
from isosweep.agent.logbook import Logbook
from isosweep.client.connection import NotStored, Unreachable
from isosweep.errors import InputError
from isosweep.protocol.agents import Assignment, Heartbeat, Progress, Report
from isosweep.redaction import redacted
from isosweep.shelf import ShelfError

_RETRY_SECONDS = 0.5
_LOG_SECONDS = 1


@dataclass(frozen=True)
class LastOutput:
    """Send what remains of the log."""


Item = Progress | Report | Parcel | LastOutput


class Courier:
    """Items arrive in the order they were posted, so a checkpoint is never ahead of the validations before it."""

    def __init__(self, context: Context, assignment: Assignment, logbook: Logbook) -> None:
        self._context, self._assignment, self._logbook = context, assignment, logbook
        self._outbox: deque[Item] = deque()
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._error: BaseException | None = None
        self.seconds = assignment.seconds
        """For which the trial has run, over all its attempts. Waiting for a device or the controller is not in it."""
        self.away_since: float | None = None
        self.pruned_at: Report | None = None
        self.updates: int | None = None

    def __enter__(self) -> "Courier":
        for work in (self._beat, self._deliver_all):
            threading.Thread(target=self._guarded, args=(work,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        self._notify()

    def check(self) -> None:
        """Raises `LeaseLost` once the controller has said so."""
        if self._error is not None:
            raise self._error
        if self._closed.is_set():
            raise Stopped

    def post(self, item: Item) -> None:
        with self._changed:
            if isinstance(item, Parcel):
                for older in [waiting for waiting in list(self._outbox)[1:] if _replaces(item, waiting)]:
                    self._outbox.remove(older)
                    _discard(older)
            self._outbox.append(item)
            self._changed.notify_all()

    def warn(self, line: str) -> None:
        self._context.say_once(line := redacted(line))
        self._logbook.add(line)
        self.post(Progress(note=line))

    def wait(self, give_up: Callable[[], bool]) -> bool:
        """Until everything has been delivered. Returns whether it has."""
        with self._changed:
            while self._outbox and self._error is None and not give_up():
                self._changed.wait(CHECK_SECONDS)
            delivered = not self._outbox
        self.check()
        return delivered

    def _beat(self) -> None:
        context, lease_seconds = self._context, self._assignment.lease_seconds
        pause = min(1, lease_seconds / 4)
        while not self._closed.wait(pause):
            beat = Heartbeat(agent=context.info, updates=self.updates, seconds=self.seconds)
            try:
                pause = context.client.heartbeat(self._assignment.token, beat, lease_seconds / 3).next_seconds
            except Unreachable as error:
                self._is_away(error)
                pause = min(1, lease_seconds / 10)
            else:
                self.away_since = self.away_since if self._outbox else None

    def _deliver_all(self) -> None:
        log_due = time.monotonic() + _LOG_SECONDS
        while not self._closed.is_set():
            with self._changed:
                self._changed.wait_for(lambda: self._outbox or self._closed.is_set(), log_due - time.monotonic())
                item = self._outbox[0] if self._outbox else None
            if item is None:
                log_due = time.monotonic() + _LOG_SECONDS
            try:
                self._deliver(item)
            except Unreachable as error:
                self._is_away(error)
                self._closed.wait(_RETRY_SECONDS)
                continue
            if item is not None:
                _discard(item)
                with self._changed:
                    self.away_since = None
                    self._outbox.popleft()
                    self._changed.notify_all()

    def _deliver(self, item: Item | None) -> None:
        client, token = self._context.client, self._assignment.token
        if isinstance(item, Progress):
            client.progress(token, item)
        elif isinstance(item, Report) and self.pruned_at is None:
            self.pruned_at = item if client.report(token, item).prune else None
        elif isinstance(item, Parcel) and self.pruned_at is None:
            self._logbook.ship_history()  # a resumed trial does not log these rows again
            try:
                item.send(self.check)
            except (NotStored, ShelfError, InputError, OSError) as error:
                self.warn(f"Warning: a checkpoint was not kept, and training goes on. {error}")
        elif item is None or isinstance(item, LastOutput):
            self._logbook.ship(is_last=item is not None)
            self._logbook.ship_history()

    def _is_away(self, error: Unreachable) -> None:
        self._context.say_once(f"{error} Training goes on.", again_after=600)
        self.away_since = self.away_since or time.monotonic()
        self._notify()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = self._error or error
            self._notify()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()


def _replaces(new: Parcel, old: Item) -> bool:
    """While the controller is away, checkpoints must not fill this disk."""
    if not isinstance(old, Parcel):
        return False
    return new.saved.resumable >= old.saved.resumable and new.saved.is_result >= old.saved.is_result


def _discard(item: Item) -> None:
    if isinstance(item, Parcel):
        with suppress(OSError):
            item.saved.file.unlink()
