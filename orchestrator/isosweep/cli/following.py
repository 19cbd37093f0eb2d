"""Showing a sweep as it runs: a live table on a terminal, plain lines in a pipe."""

from contextlib import ExitStack

from rich.console import Group
from rich.live import Live
from rich.text import Text

from isosweep.cli import output
from isosweep.client import Client
from isosweep.protocol import Accepted, Feed, SweepStatus
from isosweep.sweepfile.schema import Sweep

_BAR = 20


def follow(client: Client, accepted: Accepted, sweep: Sweep) -> SweepStatus:
    """Until the sweep ends."""
    cursor, wait = accepted.cursor, 0
    with ExitStack() as stack:
        live = stack.enter_context(Live(console=output.console, transient=True)) if output.console.is_terminal else None
        while True:
            feed = client.feed(accepted.name, cursor, wait)
            cursor, wait = feed.cursor, 20
            for line in feed.lines:
                output.say(line)
            if feed.status.state != "running":
                return feed.status
            if live is not None:
                live.update(_board(feed, sweep))


def _board(feed: Feed, sweep: Sweep) -> Group:
    status, rows = feed.status, []
    for trial in feed.active:
        total = sweep.training.max_updates(trial.params.get("notional_batch"))
        bar = ("#" * (_BAR * trial.updates // total)).ljust(_BAR, ".")
        rows.append(
            [
                trial.number,
                trial.agent if trial.state == "running" else "queued",
                f"{bar} {trial.updates}/{total}",
                trial.value,
            ]
        )
    best = (
        f" Best {status.metric}: {output.cell(status.best.value)} (trial {status.best.number})." if status.best else ""
    )
    body = output.table(["trial", "agent", "updates", status.metric], rows) if rows else Text("Waiting for an agent.")
    return Group(Text(""), body, Text(output.plain(output.tally(status) + best), style="bold"))
