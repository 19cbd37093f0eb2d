"""Shows a sweep's progress and its report in a notebook, and its events as lines anywhere else."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from importlib.resources import files
from typing import Any

import jinja2

from isosweep.analysis.formatting import format_value, sanitize
from isosweep.analysis.wording import describe_progress
from isosweep.errors import SweepError
from isosweep.operations.results import ResultSource
from isosweep.protocol.operator_api import Feed
from isosweep.protocol.records import OPEN_STATES, SweepStatus, TrialRecord
from isosweep.sweepfile.schema import Sweep

_LINES_SHOWN = 8
_MAX_ROWS = 30
_OnFeed = Callable[[Feed], None]


def print_line(line: str) -> None:
    """Print a line as plain text. rich would give each its own block in a notebook."""
    print(sanitize(line), flush=True)


def print_warning(warning: str) -> None:
    """Print a warning on standard error."""
    print(sanitize(f"warning: {warning}"), file=sys.stderr, flush=True)


def open_progress(sweep: Sweep) -> AbstractContextManager[_OnFeed]:
    """Give the function that shows a sweep's progress: as a cell's output in a notebook, and else as lines."""
    return nullcontext(_NotebookView(sweep).update if _is_notebook() else partial(_print_feed, sweep))


def show_sweep(shown: Any, sweep: Sweep, follow: Callable[[_OnFeed], object] | None) -> None:
    """Display a sweep as a cell's result. Unless it has ended, `follow` passes on its news, in a thread."""
    if not _is_notebook():
        print(repr(shown))
        return
    view = _NotebookView(sweep)
    view.show(shown._repr_html_(), repr(shown))

    def keep_up_to_date(follow: Callable[[_OnFeed], object]) -> None:
        with suppress(SweepError):  # The last progress stays, and any other call says what is wrong.
            follow(view.update)
            view.show(shown._repr_html_(), repr(shown))

    if follow is not None:
        threading.Thread(target=keep_up_to_date, args=(follow,), daemon=True).start()


def sweep_html(source: ResultSource, name: str) -> str:
    """Return the sweep's progress, above its report once a trial has ended."""
    from isosweep.analysis.page.document import render_report
    from isosweep.analysis.params import BatchAndLrParams

    history = source.sweep_history(name)
    active = [trial for trial in history.trials if not trial.has_ended]
    has_report = len(active) < len(history.trials)
    params = BatchAndLrParams.find(history.sweep)
    report = render_report(history, params, source.metric_curves) if has_report else None
    return _render(history.sweep, history.status, active, report=report)


def _print_feed(sweep: Sweep, feed: Feed) -> None:
    """Print each event, and at the end the result."""
    for event in feed.events:
        print_line(event.text)
    if feed.status.state not in OPEN_STATES:
        print_line(_headline(sweep, feed.status))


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
            (self._problems if is_problem else self._events).append(sanitize(event.text))
        events = self._events if feed.status.state in OPEN_STATES else ()
        html = _render(self._sweep, feed.status, feed.active, [*self._problems, *events])
        self.show(html, _headline(self._sweep, feed.status))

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


def _headline(sweep: Sweep, status: SweepStatus) -> str:
    params = status.best.varied_settings(sweep) if status.best else ""
    return sanitize(describe_progress(status) + (f" It has {params}." if params else ""))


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
        headline=_headline(sweep, status), metric=status.metric or "", rows=rows, lines=lines, report=report
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["format_value"] = format_value
    return environment.from_string((files(__package__) / "progress.html").read_text(encoding="utf-8"))
