"""Prints lines, tables, JSON and a sweep's status.

Users' text is never read as markup, and control characters never reach the terminal. Every command imports this
module, even for `--help`, so it imports rich only when it first prints.
"""

import json
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from isosweep.analysis.formatting import format_value, sanitize
from isosweep.analysis.wording import describe_sweep, describe_trial

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from isosweep.protocol.records import SweepStatus

_WIDTH_IN_A_PIPE = 1000
"""How many columns to print when standard output is no terminal: so many that a table's rows are not folded."""


@cache
def console() -> "Console":
    """Return the rich console that writes to standard output."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else _WIDTH_IN_A_PIPE
    return Console(highlight=False, markup=False, emoji=False, width=width)


def print_line(line: str) -> None:
    """Print a line on standard output."""
    console().print(sanitize(line), soft_wrap=True)


def print_stderr(line: str) -> None:
    """Print a line on standard error, which is free even under `--json`."""
    print(sanitize(line), file=sys.stderr, flush=True)


def print_warning(warning: str) -> None:
    """Print a warning on standard error."""
    print_stderr(f"warning: {warning}")


def print_json(value: Any) -> None:
    """Print a value as indented JSON on standard output."""
    print(json.dumps(value, indent=2))


def print_result(fields: Any, text: str, as_json: bool) -> None:
    """Print a command's result: its fields as JSON, or else its text."""
    if as_json:
        print_json(fields)
    else:
        print_line(text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a table on standard output."""
    console().print(make_table(headings, rows))


def print_status(status: "SweepStatus") -> None:
    """Print a sweep's state, its link to W&B and its best trial."""
    print_line(describe_sweep(status))
    if status.wandb_url:
        print_line(f"W&B: {status.wandb_url}")
    if status.best:
        print_line(describe_trial(status.best, status.metric, f"Best trial {status.best.number}"))
        print_leaders(status)
    elif status.metric and status.counts["complete"]:
        print_line(f"No complete trial has a value, so there is no best one. Log {status.metric!r} as a number.")


def print_leaders(status: "SweepStatus") -> None:
    """Print what repeating the best trials has shown, if that has been done."""
    if not status.leaders:
        return
    from isosweep.analysis.repeats import describe_repeats

    headings = ["leader", f"mean {status.metric}", "standard deviation", "seeds", "diverged", "failed"]
    rows = [
        [leader.trial, leader.mean, leader.std, len(leader.values), leader.diverged, leader.failed]
        for leader in status.leaders
    ]
    print_table(headings, rows)
    print_line(" ".join(describe_repeats(status.leaders, status.metric or "value")))


def make_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> "Table":
    """Return a table with no borders, whose cells are written by `format_value`."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(Text(sanitize(heading)), overflow="fold")
    for row in rows:
        cells = [Text(sanitize(format_value(value))) for value in row]
        table.add_row(*cells)
    return table
