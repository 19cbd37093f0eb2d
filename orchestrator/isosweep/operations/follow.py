"""Follows a sweep until it ends, and passes its events and progress to whatever displays them."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from isosweep.client.errors import Unreachable
from isosweep.client.operator_client import OperatorClient
from isosweep.operations.background import BackgroundCommand, raise_if_all_failed
from isosweep.operations.results import ResultSource, find_controller, open_results
from isosweep.protocol.operator_api import Feed
from isosweep.protocol.records import OPEN_STATES, SweepStatus
from isosweep.settings import Settings
from isosweep.storage.database import Unavailable

_LONG_POLL_SECONDS = 20
"""How long the controller may hold a request while it has no news."""
_CHECK_SECONDS = 1
"""How often to check on the local agents, on a timeout, or on a controller that has stopped answering."""
_PAUSE_SECONDS = 0.2
"""The time between two requests, so that following a busy sweep does not slow it."""


@dataclass
class SweepFollower:
    """Reads one sweep's events from its controller, and remembers how far it has got."""

    name: str
    database: str | None
    cursor: int = 0
    """The place in the sweep's events up to which they have been passed on."""
    agents: Sequence[BackgroundCommand] = ()
    """The agents that the launch has started on this machine."""
    client: OperatorClient | None = None
    settings: Settings = field(default_factory=Settings.load)

    @cached_property
    def source(self) -> ResultSource:
        """The reader of the sweep's results, which needs no running controller if the database is on this machine."""
        return open_results(self.database)

    def follow(
        self,
        on_feed: Callable[[Feed], None],
        on_note: Callable[[str], None] = lambda line: None,
        timeout: float = math.inf,
        max_silence: float = math.inf,
    ) -> SweepStatus:
        """Pass the sweep's news to `on_feed` until the sweep has ended or needs the user, and return its status.

        Raises `TimeoutError` after `timeout` seconds. Raises `SweepError` if all the local agents fail, or if no
        controller has answered for `max_silence` seconds.
        """
        deadline = time.monotonic() + timeout
        silent_since = None
        wait = 0
        while True:
            try:
                feed = self._read_feed(wait)
            except Unreachable as error:
                if silent_since is None:
                    silent_since = time.monotonic()
                    on_note(f"{error} Waiting for it.")
                if time.monotonic() - silent_since > max_silence:
                    raise
            else:
                silent_since = None
                on_feed(feed)
                self.cursor = feed.cursor
                if _is_over(feed.status):
                    return feed.status
            raise_if_all_failed(self.agents)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Sweep {self.name} has not ended after {timeout:g} s. It goes on.")
            time.sleep(_PAUSE_SECONDS if silent_since is None else _CHECK_SECONDS)
            wait = _CHECK_SECONDS if self.agents or timeout < math.inf else _LONG_POLL_SECONDS

    def _read_feed(self, wait: float) -> Feed:
        """Return the sweep's news. A controller may exit with its last sweep, so the database can give the ending."""
        try:
            self.client = self.client or find_controller(self.settings, self.database)
            if self.client is None:
                raise Unreachable(f"Sweep {self.name} has not ended, but no controller is running. Launch it again.")
            return self.client.feed(self.name, self.cursor, wait)
        except Unreachable:
            with suppress(Unreachable, Unavailable):
                status = self.source.status(self.name)
                if _is_over(status):
                    return Feed(events=[], cursor=self.cursor, status=status, active=[])
            raise


def _is_over(status: SweepStatus) -> bool:
    return status.state not in OPEN_STATES or status.needs_user
