"""What each agent did when."""

import textwrap
from collections import defaultdict
from typing import Any

from isosweep.insight.findings import duration, is_fault, unit_for
from isosweep.insight.page.drawing import AMBER, BLUE, INK, RED, Figure, axis, figure, text
from isosweep.protocol.chronicle import AttemptRecord, Chronicle

MOST = 2000
_BARS = {"complete": BLUE, "pruned": "#b9c0ca", "cut short or failed": "#e3a19c", "running or cancelled": "#d9e6f5"}
_PROBE = "start-up and probe"
_MARKS = {
    "fault": {"symbol": "x", "color": RED},
    "handed back": {"symbol": "square", "color": "white"},
    "resumed": {"symbol": "triangle-right", "color": "#1a9e6c"},
}


def draw(chronicle: Chronicle) -> Figure | None:
    """The latest `MOST` attempts."""
    if not (attempts := chronicle.attempts[-MOST:]):
        return None
    origin, (lanes, labels) = attempts[0].started_at, _lanes(attempts, chronicle.now)
    span = max(each.ended_at or chronicle.now for each in attempts) - origin
    unit, size = unit_for(span)
    spans: dict[Any, list[Any]] = defaultdict(list)
    seen = {each.trial for each in chronicle.attempts[:-MOST]}
    for each, lane in zip(attempts, lanes, strict=True):
        start, end = ((moment - origin) / size for moment in (each.started_at, each.ended_at or chronicle.now))
        ending = "cut short or failed" if is_fault(each) else each.ending
        hover = _about(each, each.trial in seen, chronicle.now)
        spans[ending if ending in _BARS else "running or cancelled"].append((lane, start, end, hover, each.trial))
        if each.planned_at is not None:
            spans[_PROBE].append((lane, start, (each.planned_at - origin) / size, hover, ""))
        if is_fault(each):
            spans["handed back" if each.ending == "released" else "fault"].append((lane, end, end, hover, ""))
        if each.trial in seen:
            spans["resumed"].append((lane, start, start, hover, ""))
        seen.add(each.trial)
    traces = [_bars(name, colour, spans[name]) for name, colour in (_BARS | {_PROBE: AMBER}).items() if spans[name]]
    traces += [_marks(name, marker, spans[name]) for name, marker in _MARKS.items() if spans[name]]
    y = axis("", tickvals=list(labels), ticktext=list(labels.values()), showgrid=False, range=[max(lanes) + 0.6, -0.6])
    height = 110 + (max(lanes) + 1) * (40 if max(lanes) < 12 else 18)
    look = {"barmode": "overlay", "showlegend": True, "uniformtext": {"mode": "hide", "minsize": 10}}
    return figure(traces, axis(f"time ({unit})", range=[-0.01 * span / size, 1.01 * span / size]), y, height, **look)


def _lanes(attempts: list[AttemptRecord], now: float) -> tuple[list[int], dict[int, str]]:
    """Each attempt's row, and each agent's first row with its name. Trials that overlap get rows of their own."""
    ends: dict[str, list[float]] = defaultdict(list)
    places = []
    for each in attempts:
        own = ends[each.agent]
        places.append(place := next((n for n, end in enumerate(own) if end <= each.started_at), len(own)))
        own[place : place + 1] = [each.ended_at or now]
    first, rows = {}, 0
    for agent in sorted(ends):
        first[agent], rows = rows, rows + len(ends[agent])
    lanes = [first[each.agent] + place for each, place in zip(attempts, places, strict=True)]
    return lanes, {row: text(agent, 30) for agent, row in first.items()}


def _about(attempt: AttemptRecord, is_again: bool, now: float) -> str:
    lines = [
        f"{attempt.ending or 'running'} after {duration((attempt.ended_at or now) - attempt.started_at)}",
        f"resumed from update {attempt.from_update or 0}" * is_again,
        attempt.plan or "",
        *textwrap.wrap(attempt.fault or "", 70, max_lines=4),
    ]
    return "<br>".join([f"<b>trial {attempt.trial}</b>", *(text(line, 100) for line in lines if line)])


def _bars(name: str, colour: str, spans: list[Any]) -> dict[str, Any]:
    lanes, starts, ends, hovers, numbers = zip(*spans, strict=True)
    lengths = [end - start for start, end in zip(starts, ends, strict=True)]
    marker = {"color": colour, "line": {"color": "white", "width": 0.7 * (len(spans) < 200)}}
    labels = {"text": [*map(str, numbers)], "textposition": "inside", "insidetextanchor": "end", "textangle": 0}
    places = {"y": lanes, "base": starts, "x": lengths, "width": 0.62, "orientation": "h"}
    return {"type": "bar", "name": name, "marker": marker, "hovertext": hovers, **places, **labels}


def _marks(name: str, marker: dict[str, Any], spans: list[Any]) -> dict[str, Any]:
    lanes, moments, _, hovers, _ = zip(*spans, strict=True)
    marker = marker | {"size": 12, "line": {"color": INK, "width": 1}}
    return {"mode": "markers", "name": name, "x": moments, "y": lanes, "hovertext": hovers, "marker": marker}
