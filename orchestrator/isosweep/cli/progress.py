"""Shows a sweep's progress for `sweep launch`: a live table on a terminal, and plain lines in a pipe."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from isosweep.cli import output
from isosweep.client.connection import Unreachable
from isosweep.client.operator_client import OperatorClient
from isosweep.protocol.operator_api import Accepted, Feed
from isosweep.protocol.records import OPEN_STATES, SweepStatus, TrialRecord
from isosweep.sweepfile.schema import Sweep

_BAR_WIDTH = 20
_LONG_POLL_SECONDS = 20
"""How long the controller may hold a request while it has no news."""
_PAUSE_SECONDS = 0.2
"""The time between two requests, so that following a busy sweep does not slow it."""
_ESTIMATE_SECONDS = 300
"""The least time between two estimates of the time left, in a pipe."""


def follow_sweep(client: OperatorClient, accepted: Accepted, sweep: Sweep) -> SweepStatus:
    """Print a sweep's events and progress until it ends or needs the user, and return its final status."""
    with _open_display(sweep) as show_progress:
        feed = _read_feed(client, accepted.name, accepted.cursor, wait=0)
        while True:
            for event in feed.events:
                output.print_line(event.text)
            if feed.status.state not in OPEN_STATES or feed.status.needs_user:
                return feed.status
            show_progress(feed)
            time.sleep(_PAUSE_SECONDS)
            feed = _read_feed(client, accepted.name, feed.cursor, wait=_LONG_POLL_SECONDS)


def _read_feed(client: OperatorClient, name: str, cursor: int, wait: float) -> Feed:
    """Return the sweep's events after `cursor`. If the controller cannot be reached, say so once and keep trying."""
    has_warned = False
    while True:
        try:
            return client.feed(name, cursor, wait)
        except Unreachable as error:
            if not has_warned:
                output.print_line(f"{error} Waiting for it.")
                has_warned = True
            time.sleep(1)


@contextmanager
def _open_display(sweep: Sweep) -> Iterator[Callable[[Feed], None]]:
    """Give the function that shows progress in the form that suits standard output."""
    if output.console().is_terminal:
        with Live(console=output.console(), transient=True) as live:
            yield lambda feed: live.update(_progress_table(feed, sweep))
    else:
        yield _EstimatePrinter().update


class _EstimatePrinter:
    """Prints the estimate of the time left when it has changed, at most once in `_ESTIMATE_SECONDS`."""

    def __init__(self) -> None:
        self._last_line = ""
        self._next_at = 0.0

    def update(self, feed: Feed) -> None:
        """Print the estimate in `feed`, if one is due."""
        line = output.describe_time_left(feed.status)
        if line and line != self._last_line and time.monotonic() > self._next_at:
            output.print_line(line)
            self._last_line = line
            self._next_at = time.monotonic() + _ESTIMATE_SECONDS


def _progress_table(feed: Feed, sweep: Sweep) -> Group:
    """Return a row for each trial that has not ended, above a line about the whole sweep."""
    status = feed.status
    rows = []
    for trial in feed.active:
        agent = trial.agent if trial.state == "running" else trial.state
        rows.append([trial.number, agent, _progress_bar(trial, sweep), trial.value])
    body: RenderableType = Text("Waiting for an agent.")
    if rows:
        body = output.make_table(["trial", "agent", "progress", status.metric or ""], rows)

    footer = output.describe_sweep(status)
    if status.best:
        footer += f" Best {status.metric}: {output.format_value(status.best.value)} (trial {status.best.number})."
    return Group(Text(""), body, Text(output.sanitize(footer), style="bold"))


def _progress_bar(trial: TrialRecord, sweep: Sweep) -> str:
    total = sweep.updates_of(trial.params, trial.budget)
    if total is None:
        return str(trial.updates)
    filled = _BAR_WIDTH * min(trial.updates, total) // total
    bar = ("#" * filled).ljust(_BAR_WIDTH, ".")
    return f"{bar} {trial.updates}/{total}"
