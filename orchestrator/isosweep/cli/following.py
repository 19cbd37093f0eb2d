"""Showing a sweep as it runs: a live table on a terminal, plain lines in a pipe."""

import time
from contextlib import ExitStack

from rich.console import Group
from rich.live import Live
from rich.text import Text

from isosweep.cli import output
from isosweep.client.connection import Unreachable
from isosweep.client.operator_client import OperatorClient
from isosweep.protocol.operator_api import Accepted, Feed
from isosweep.protocol.records import OPEN_STATES, SweepStatus, TrialRecord
from isosweep.sweepfile.schema import Sweep

_BAR = 20
_FORECAST_SECONDS = 300
"""Between two estimates in a pipe."""
_PAUSE_SECONDS = 0.2
"""Between two looks, so that following a busy sweep does not slow it."""


def follow(client: OperatorClient, accepted: Accepted, sweep: Sweep) -> SweepStatus:
    """Until the sweep ends."""
    cursor, wait, told, tell_at = accepted.cursor, 0, "", 0.0
    with ExitStack() as stack:
        live = stack.enter_context(Live(console=output.console, transient=True)) if output.console.is_terminal else None
        while True:
            feed = _next_feed(client, accepted.name, cursor, wait)
            cursor, wait = feed.cursor, 20
            for line in feed.lines:
                output.say(line)
            if feed.status.state not in OPEN_STATES:
                return feed.status
            if live is not None:
                live.update(_board(feed, sweep))
            elif (line := output.forecast(feed.status)) not in ("", told) and time.monotonic() > tell_at:
                output.say(told := line)
                tell_at = time.monotonic() + _FORECAST_SECONDS
            time.sleep(_PAUSE_SECONDS)


def _next_feed(client: OperatorClient, name: str, cursor: int, wait: float) -> Feed:
    said = False
    while True:
        try:
            return client.feed(name, cursor, wait)
        except Unreachable as error:
            if not said:
                output.say(f"{error} Waiting for it.")
            said = True
            time.sleep(1)


def _progress(trial: TrialRecord, sweep: Sweep) -> str:
    if sweep.recipe is None:  # only the program knows how long it is
        return str(trial.updates)
    total = sweep.training.max_updates(trial.params.get("notional_batch"))
    return f"{('#' * (_BAR * min(trial.updates, total) // total)).ljust(_BAR, '.')} {trial.updates}/{total}"


def _board(feed: Feed, sweep: Sweep) -> Group:
    status, rows = feed.status, []
    for trial in feed.active:
        place = trial.agent if trial.state == "running" else "queued"
        rows.append([trial.number, place, _progress(trial, sweep), trial.value])
    best = (
        f" Best {status.metric}: {output.cell(status.best.value)} (trial {status.best.number})." if status.best else ""
    )
    body = (
        output.table(["trial", "agent", "progress", status.metric or ""], rows)
        if rows
        else Text("Waiting for an agent.")
    )
    return Group(Text(""), body, Text(output.plain(output.tally(status) + best), style="bold"))
