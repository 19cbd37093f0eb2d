"""Printing. Users' text is never read as markup, and control characters never reach the terminal."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from isosweep.protocol.records import OPEN_STATES, SweepStatus, TrialRecord

console = Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 1000)


def plain(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def say(line: str) -> None:
    console.print(plain(line), soft_wrap=True)


def note(line: str) -> None:
    """On standard error, which is free even under --json."""
    print(plain(line), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    result = Table(box=None, pad_edge=False)
    for heading in headings:
        result.add_column(Text(plain(heading)), overflow="fold")
    for row in rows:
        result.add_row(*(Text(plain(cell(value))) for value in row))
    return result


def cell(value: Any) -> str:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def tally(status: SweepStatus) -> str:
    counts = ", ".join(f"{count} {state}" for state, count in status.counts.items() if count) or "no trials yet"
    state = f"{'is ' * (status.state in OPEN_STATES)}{status.state}"
    limit = f" at its {status.limit}" if status.limit not in (None, "run_cap") else ""
    cap = f" (of at most {status.run_cap})" if status.run_cap else ""
    return f"Sweep {status.name} {state}{limit}: {counts}{cap}. {forecast(status)}".rstrip()


def forecast(status: SweepStatus) -> str:
    hours = status.device_hours_left
    return "" if hours is None else f"About {float(f'{hours:.2g}'):g} device-hours left."


def describe(trial: TrialRecord, metric: str | None, title: str) -> str:
    rest = {name: value for name, value in trial.metrics.items() if name != metric}
    plan = f", micro-batch {cell(trial.micro_batch)}, accumulation steps {cell(trial.accumulation_steps)}"
    where = f" on {trial.agent}" if trial.agent else ""
    lines = [
        f"{title}: {metric} {cell(trial.value)}" if metric else f"{title}:",
        *(
            f"  {name} = {value if isinstance(value, str) else json.dumps(value)}"
            for name, value in trial.params.items()
        ),
        f"  ended{trial.extent}{where}{plan * (trial.micro_batch is not None)}",
    ]
    if rest:
        lines.append("  also logged " + ", ".join(f"{name} {cell(value)}" for name, value in rest.items()))
    return "\n".join(lines)
