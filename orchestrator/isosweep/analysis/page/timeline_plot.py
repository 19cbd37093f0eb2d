"""Draws what each agent did when, with a bar for each attempt."""

import textwrap
from collections import defaultdict
from typing import Any, NamedTuple

from isosweep.analysis.formatting import format_duration, time_unit
from isosweep.analysis.page.plots import AMBER, BLACK, BLUE, RED, Figure, Trace, escape, make_axis, make_figure
from isosweep.protocol.operator_api import AttemptRecord, SweepHistory

MAX_ATTEMPTS = 2000

# The keys are the labels in the legend, in the order in which they are drawn.
_BAR_COLOURS = {
    "complete": BLUE,
    "pruned": "#b9c0ca",
    "paused": "#c9b8e8",
    "cut short or failed": "#e3a19c",
    "running or cancelled": "#d9e6f5",
    "start-up and probe": AMBER,
}
_MARKERS = {
    "fault": {"symbol": "x", "color": RED},
    "handed back": {"symbol": "square", "color": "white"},
    "resumed": {"symbol": "triangle-right", "color": "#1a9e6c"},
}
_CUT_SHORT = ("failed", "expired", "released")
"""The endings of an attempt that leave its trial with no result."""


class _Span(NamedTuple):
    """Holds one bar, or one marker if it ends where it starts. Its times are in the unit of the axis."""

    trial: int
    row: int
    start: float
    end: float
    hover: str
    text: str = ""


def draw_timeline(history: SweepHistory) -> Figure | None:
    """Draw the latest `MAX_ATTEMPTS` attempts. Return None if there has been none."""
    attempts = history.attempts[-MAX_ATTEMPTS:]
    if not attempts:
        return None
    total_seconds = max(attempt.ended_at or history.now for attempt in attempts) - attempts[0].started_at
    unit, unit_seconds = time_unit(total_seconds)
    rows, row_labels = _assign_rows(attempts, history.now)
    spans = _make_spans(history, attempts, rows, unit_seconds)
    traces = [_bar_trace(label, colour, spans[label]) for label, colour in _BAR_COLOURS.items() if spans[label]]
    traces += [_marker_trace(label, marker, spans[label]) for label, marker in _MARKERS.items() if spans[label]]

    x_range = [-0.01 * total_seconds / unit_seconds, 1.01 * total_seconds / unit_seconds]
    last_row = max(rows)
    y_axis = make_axis(
        "", tickvals=list(row_labels), ticktext=list(row_labels.values()), showgrid=False, range=[last_row + 0.6, -0.6]
    )
    row_height = 40 if last_row < 12 else 18
    return make_figure(
        traces,
        make_axis(f"time ({unit})", range=x_range),
        y_axis,
        height=110 + (last_row + 1) * row_height,
        barmode="overlay",
        showlegend=True,
        uniformtext={"mode": "hide", "minsize": 10},
    )


def _assign_rows(attempts: list[AttemptRecord], now: float) -> tuple[list[int], dict[int, str]]:
    """Return each attempt's row, and each agent's name by its first row. Attempts that overlap get different rows."""
    busy_until: dict[str, list[float]] = defaultdict(list)  # For each of an agent's rows, when its last attempt ends.
    offsets = []
    for attempt in attempts:
        agent_rows = busy_until[attempt.agent]
        end = attempt.ended_at or now
        free = [offset for offset, until in enumerate(agent_rows) if until <= attempt.started_at]
        if free:
            offsets.append(free[0])
            agent_rows[free[0]] = end
        else:
            offsets.append(len(agent_rows))
            agent_rows.append(end)

    first_rows = {}
    row_count = 0
    for agent in sorted(busy_until):
        first_rows[agent] = row_count
        row_count += len(busy_until[agent])
    rows = [first_rows[attempt.agent] + offset for attempt, offset in zip(attempts, offsets, strict=True)]
    return rows, {row: escape(agent, 30) for agent, row in first_rows.items()}


def _make_spans(
    history: SweepHistory, attempts: list[AttemptRecord], rows: list[int], unit_seconds: int
) -> dict[str, list[_Span]]:
    """Return the bars and markers of the attempts, by their label in the legend."""

    def position(timestamp: float) -> float:
        return (timestamp - attempts[0].started_at) / unit_seconds

    spans: dict[str, list[_Span]] = defaultdict(list)
    started_trials = {attempt.trial for attempt in history.attempts[:-MAX_ATTEMPTS]}
    for attempt, row in zip(attempts, rows, strict=True):
        start = position(attempt.started_at)
        end = position(attempt.ended_at or history.now)
        is_resumed = attempt.trial in started_trials
        started_trials.add(attempt.trial)
        hover = _hover_text(attempt, is_resumed, history.now)

        spans[_bar_label(attempt)].append(_Span(attempt.trial, row, start, end, hover, text=str(attempt.trial)))
        if attempt.planned_at is not None:
            spans["start-up and probe"].append(_Span(attempt.trial, row, start, position(attempt.planned_at), hover))
        if attempt.ending in _CUT_SHORT:
            label = "handed back" if attempt.ending == "released" else "fault"
            spans[label].append(_Span(attempt.trial, row, end, end, hover))
        if is_resumed:
            spans["resumed"].append(_Span(attempt.trial, row, start, start, hover))
    return spans


def _bar_label(attempt: AttemptRecord) -> str:
    if attempt.ending in _CUT_SHORT:
        return "cut short or failed"
    if attempt.ending in ("complete", "pruned", "paused"):
        return attempt.ending
    return "running or cancelled"


def _hover_text(attempt: AttemptRecord, is_resumed: bool, now: float) -> str:
    """Return what is shown when the pointer is on an attempt: how it ended, its batch plan and any fault."""
    seconds = (attempt.ended_at or now) - attempt.started_at
    lines = [f"{attempt.ending or 'running'} after {format_duration(seconds)}"]
    if is_resumed:
        lines.append(f"resumed from update {attempt.from_update or 0}")
    if attempt.plan:
        lines.append(attempt.plan)
    lines += textwrap.wrap(attempt.fault or "", 70, max_lines=4)
    escaped = [escape(line, 100) for line in lines]
    return "<br>".join([f"<b>trial {attempt.trial}</b>", *escaped])


def _bar_trace(label: str, colour: str, spans: list[_Span]) -> Trace:
    has_room = len(spans) < 200  # Outlines would hide bars that are very thin, and no number would fit.
    return {
        "type": "bar",
        "orientation": "h",
        "name": label,
        "y": [span.row for span in spans],
        "base": [span.start for span in spans],
        "x": [span.end - span.start for span in spans],
        "width": 0.62,
        "marker": {"color": colour, "line": {"color": "white", "width": 0.7 if has_room else 0}},
        "customdata": [span.trial for span in spans],
        "hovertext": [span.hover for span in spans],
        "text": [span.text for span in spans] if has_room else None,
        "textposition": "inside",
        "insidetextanchor": "end",
        "textangle": 0,
    }


def _marker_trace(label: str, marker: dict[str, Any], spans: list[_Span]) -> Trace:
    return {
        "mode": "markers",
        "name": label,
        "x": [span.start for span in spans],
        "y": [span.row for span in spans],
        "customdata": [span.trial for span in spans],
        "hovertext": [span.hover for span in spans],
        "marker": marker | {"size": 12, "line": {"color": BLACK, "width": 1}},
    }
