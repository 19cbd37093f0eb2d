"""Shows a sweep's progress and its report in a notebook, and its events as lines anywhere else."""

import sys
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from isosweep.cli import output
from isosweep.errors import SweepError
from isosweep.protocol.operator_api import Feed, SweepHistory
from isosweep.protocol.records import OPEN_STATES, SweepStatus, TrialRecord
from isosweep.sweepfile.schema import Sweep

_LINES_SHOWN = 8
_MAX_ROWS = 30


def print_line(line: str) -> None:
    """Print a line as plain text. rich would give each its own block in a notebook."""
    print(output.sanitize(line), flush=True)


def open_view(sweep: Sweep) -> "_NotebookView | _TextView":
    """Return what shows the sweep's progress here."""
    return _NotebookView(sweep) if _is_notebook() else _TextView()


def show_sweep(shown: Any, sweep: Sweep, feeds: Iterable[Feed] | None) -> None:
    """Display a sweep as a cell's result. `feeds` gives its news, unless it has ended."""
    if not _is_notebook():
        print(repr(shown))
        return
    view = _NotebookView(sweep)
    view.show(shown._repr_html_(), repr(shown))

    def follow(news: Iterable[Feed]) -> None:
        with suppress(SweepError):  # The last progress stays, and any other call says what is wrong.
            for feed in news:
                view.update(feed)
            view.show(shown._repr_html_(), repr(shown))

    if feeds is not None:
        threading.Thread(target=follow, args=(feeds,), daemon=True).start()


def sweep_html(history: SweepHistory) -> str:
    """Return the sweep's progress, above its report once a trial has ended."""
    from isosweep.analysis.params import BatchAndLrParams
    from isosweep.analysis.report import render_report

    active = [trial for trial in history.trials if not trial.has_ended]
    has_report = len(active) < len(history.trials)
    report = render_report(history, BatchAndLrParams.find(history.sweep, None, None, None)) if has_report else None
    return _render(history.sweep, history.status, active, report=report)


class _TextView:
    """Prints each event, and at the end the result."""

    def update(self, feed: Feed) -> None:
        for event in feed.events:
            print_line(event.text)
        if feed.status.state not in OPEN_STATES:
            print_line(_headline(feed.status))


class _NotebookView:
    """Holds one output of a cell, which it replaces with each update. Warnings and failures stay in view."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._problems: deque[str] = deque(maxlen=_LINES_SHOWN)
        self._events: deque[str] = deque(maxlen=_LINES_SHOWN)
        self._handle: Any = None
        self._html = ""

    def update(self, feed: Feed) -> None:
        for event in feed.events:
            is_problem = event.code in ("note", "trial_failed", "agent_refused")
            (self._problems if is_problem else self._events).append(output.sanitize(event.text))
        events = self._events if feed.status.state in OPEN_STATES else ()
        self.show(_render(self._sweep, feed.status, feed.active, [*self._problems, *events]), _headline(feed.status))

    def show(self, html: str, text: str) -> None:
        content = {"text/html": html, "text/plain": text}
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(content, raw=True, display_id=True)
        elif html != self._html:
            self._handle.update(content, raw=True)
        self._html = html


def _is_notebook() -> bool:
    """Return whether this is a Jupyter kernel, and not Python or IPython in a terminal."""
    return "IPython.display" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _headline(status: SweepStatus) -> str:
    headline = output.describe_sweep(status)
    if status.best:
        value = output.format_value(status.best.value)
        headline += f" Best {status.metric}: {value} (trial {status.best.number}: {status.best.settings})."
    return output.sanitize(headline)


def _render(
    sweep: Sweep,
    status: SweepStatus,
    active: Sequence[TrialRecord],
    lines: Sequence[str] = (),
    report: str | None = None,
) -> str:
    running_first = sorted(active, key=lambda trial: trial.state != "running")[:_MAX_ROWS]
    rows = [(trial, sweep.updates_of(trial.params, trial.budget)) for trial in running_first]
    return _template().render(
        headline=_headline(status), metric=status.metric or "", rows=rows, lines=lines, report=report
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["format_value"] = output.format_value
    return environment.from_string((files(__package__) / "progress.html").read_text(encoding="utf-8"))
