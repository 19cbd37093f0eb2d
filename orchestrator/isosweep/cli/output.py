"""Prints lines, tables and JSON, and describes sweeps and trials in words.

Users' text is never read as markup, and control characters never reach the terminal. Every command imports this
module, even for `--help`, so it imports rich only when it first prints.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from isosweep.protocol.records import SweepStatus, TrialRecord

_WIDTH_IN_A_PIPE = 1000
"""In columns. It is wide, so that a table's rows are not folded."""


@cache
def console() -> "Console":
    """Return the rich console that writes to standard output."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else _WIDTH_IN_A_PIPE
    return Console(highlight=False, markup=False, emoji=False, width=width)


def sanitize(text: str) -> str:
    """Replace each control character, other than a tab or a line feed, with a question mark."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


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
    print(_to_json(value, indent=2))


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


def format_value(value: Any) -> str:
    """Return a value as text, with a dash for None and six significant digits for a float."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value)


def describe_sweep(status: "SweepStatus") -> str:
    """Return one line with a sweep's state, its trials by state, and the work that is left."""
    from isosweep.protocol.records import OPEN_STATES

    state = f"is {status.state}" if status.state in OPEN_STATES else status.state
    if status.limit not in (None, "run_cap"):
        state += f" at its {status.limit}"
    counts = ", ".join(f"{count} {name}" for name, count in status.counts.items() if count) or "no trials yet"
    if status.run_cap and sum(status.counts.values()) <= status.run_cap:  # Repeats and retries come on top of it.
        counts += f" (of at most {status.run_cap})"
    return f"Sweep {status.name} {state}: {counts}. {describe_time_left(status)}".rstrip()


def describe_time_left(status: "SweepStatus") -> str:
    """Return a sentence with the device time that a sweep still needs, or an empty text if there is no estimate."""
    if status.device_hours_left is None:
        return ""
    hours = float(f"{status.device_hours_left:.2g}")
    return f"About {hours:g} device-hours left."


def describe_trial(trial: "TrialRecord", metric: str | None, title: str) -> str:
    """Return several lines with a trial's value, its parameters, how it ran and what else it logged."""
    lines = [f"{title}: {metric} {format_value(trial.value)}" if metric else f"{title}:"]
    for name, value in trial.params.items():
        lines.append(f"  {name} = {value if isinstance(value, str) else _to_json(value)}")

    ending = f"  ended{trial.extent}"
    if trial.budget is not None:
        ending += f" (a budget of {trial.budget:,.10g})"
    if trial.agent:
        ending += f" on {trial.agent}"
    if trial.micro_batch is not None:
        ending += f", micro-batch {format_value(trial.micro_batch)}"
        ending += f", accumulation steps {format_value(trial.accumulation_steps)}"
    if trial.mode:
        ending += f", mode {trial.mode}"
    lines.append(ending)
    if trial.split_invariant is False:
        lines.append(f"  Its value depends on the machine. `sweep logs {trial.number}` says why.")
    if trial.exact_resume is False:
        lines.append(f"  It was resumed after a fault, and not exactly. `sweep logs {trial.number}` says why.")

    other_metrics = [f"{name} {format_value(value)}" for name, value in trial.metrics.items() if name != metric]
    if other_metrics:
        lines.append(f"  last logged {', '.join(other_metrics)}")
    return "\n".join(lines)


def _to_json(value: Any, indent: int | None = None) -> str:
    import json

    return json.dumps(value, indent=indent)
