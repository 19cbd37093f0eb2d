"""Shows a sweep's progress for `sweep launch`: a live table on a terminal, and plain lines in a pipe."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from isosweep.analysis.formatting import sanitize
from isosweep.analysis.wording import describe_progress, describe_time_left
from isosweep.cli.output import console, make_table, print_line, print_status, print_warning
from isosweep.protocol.operator_api import Feed
from isosweep.protocol.records import OPEN_STATES, TrialRecord
from isosweep.sweepfile.schema import Sweep

__all__ = ["open_progress", "print_line", "print_warning"]

_BAR_WIDTH = 20
_ESTIMATE_SECONDS = 300
"""The least time between two estimates of the time left, in a pipe."""


@contextmanager
def open_progress(sweep: Sweep) -> Iterator[Callable[[Feed], None]]:
    """Give the function that prints a sweep's events, its progress while it runs, and its status once it has ended."""
    live = Live(console=console(), transient=True)
    estimates = _EstimatePrinter()

    def show(feed: Feed) -> None:
        for event in feed.events:
            print_line(event.text)
        if feed.status.state not in OPEN_STATES:
            live.stop()
            print_status(feed.status)
        elif console().is_terminal:
            live.update(_progress_table(feed, sweep))
        else:
            estimates.update(feed)

    with live if console().is_terminal else nullcontext():
        yield show


class _EstimatePrinter:
    """Prints the estimate of the time left when it has changed, at most once in `_ESTIMATE_SECONDS`."""

    def __init__(self) -> None:
        self._last_line = ""
        self._next_at = 0.0

    def update(self, feed: Feed) -> None:
        """Print the estimate in `feed`, if one is due."""
        line = describe_time_left(feed.status)
        if line and line != self._last_line and time.monotonic() > self._next_at:
            print_line(line)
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
        body = make_table(["trial", "agent", "progress", status.metric or ""], rows)
    return Group(Text(""), body, Text(sanitize(describe_progress(status)), style="bold"))


def _progress_bar(trial: TrialRecord, sweep: Sweep) -> str:
    total = sweep.updates_of(trial.params, trial.budget)
    if total is None:
        return str(trial.updates)
    filled = _BAR_WIDTH * min(trial.updates, total) // total
    bar = ("#" * filled).ljust(_BAR_WIDTH, ".")
    return f"{bar} {trial.updates}/{total}"
