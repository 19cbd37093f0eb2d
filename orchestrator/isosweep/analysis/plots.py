"""What the report's figures share. Plotly reads tags in any text, so users' words go through `text`.

Learning curves against data seen, and the parameters' importance.

What each agent did when.
"""

import html
import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from isosweep.analysis.recommend import is_number, varied
from isosweep.analysis.summary import duration, is_fault, number, ranked, unit_for
from isosweep.protocol.operator_api import AttemptRecord, SweepHistory
from isosweep.protocol.records import TrialRecord, TrialWithCurve
from isosweep.sweepfile.schema import Sweep

Figure = dict[str, Any]

INK, GREY, BLUE, RED, AMBER = "#1c2430", "#8b95a3", "#2667b5", "#c8372d", "#e69f00"
_LONGEST = 60
MOST_CURVES = 200
_LOOKS = {"best": (RED, 3, 1), "complete": (BLUE, 1.3, 0.45), "pruned": (GREY, 1, 0.6), "other": ("#b58a3c", 1, 0.6)}
_MOST_BARS = 12
MOST_ATTEMPTS = 2000
_BARS = {"complete": BLUE, "pruned": "#b9c0ca", "cut short or failed": "#e3a19c", "running or cancelled": "#d9e6f5"}
_PROBE = "start-up and probe"
_MARKS = {
    "fault": {"symbol": "x", "color": RED},
    "handed back": {"symbol": "square", "color": "white"},
    "resumed": {"symbol": "triangle-right", "color": "#1a9e6c"},
}


def text(words: Any, longest: int = _LONGEST) -> str:
    words = str(words)
    return html.escape(words if len(words) <= longest else f"{words[: longest - 1]}…", quote=False)


def about(trial: TrialRecord, names: Sequence[str], metric: str) -> str:
    """For hovering."""
    result = [] if trial.value is None else [f"{text(metric)} {number(trial.value)}"]
    settings = [f"{text(name)} = {text(number(trial.params[name]))}" for name in names[:12] if name in trial.params]
    return "<br>".join([f"<b>trial {trial.number}</b>, {trial.state}", *result, *settings])


def axis(title: str, log: bool = False, values: Sequence[float] = (), **rest: Any) -> dict[str, Any]:
    """`title` is already escaped. A logarithmic axis is ticked for `values`."""
    plain = {"title": {"text": title}, "gridcolor": "#eceef2", "zeroline": False, "automargin": True}
    return plain | {"linecolor": GREY, "ticks": "outside", "tickcolor": GREY} | (_log(values) if log else {}) | rest


def _log(values: Sequence[float]) -> dict[str, Any]:
    low, high = math.log10(min(values)), math.log10(max(values))
    steps = (1,) if high - low > 4 else (1, 2, 5) if high - low > 1.2 else (1, 1.5, 2, 3, 4, 5, 7)
    ticks = [step * 10.0**power for power in range(math.floor(low) - 1, math.ceil(high) + 1) for step in steps]
    margin = 0.06 * (high - low) or 0.3
    marked = {"tickvals": ticks, "ticktext": [f"{tick:g}" for tick in ticks]} if 0.4 < high - low < 12 else {}
    return {"type": "log", "range": [low - margin, high + margin], **marked}


def figure(traces: list[dict[str, Any]], x: dict[str, Any], y: dict[str, Any], height: int, **rest: Any) -> Figure:
    layout = {
        "height": height,
        "xaxis": x,
        "yaxis": y,
        "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 13, "color": INK},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "align": "left", "font": {"color": INK}},
    }
    return {"data": [{"hoverinfo": "text"} | trace for trace in traces], "layout": layout | rest}


def draw_curves(chronicle: SweepHistory) -> Figure | None:
    """The best `MOST_CURVES` trials. The best of all is drawn last, on top."""
    sweep, best = chronicle.sweep, chronicle.status.best
    unranked = [trial for trial in chronicle.trials if trial.state not in ("complete", "pruned")]
    trials = [trial for trial in (*ranked(sweep, chronicle.trials), *unranked) if trial.curve][:MOST_CURVES]
    if not trials:
        return None
    by_data = sweep.recipe is not None and all(is_number(trial.params.get("notional_batch")) for trial in trials)
    names, traces, listed = varied(chronicle.trials), [], set()
    for trial in reversed(trials):
        kind = "best" if best and trial.number == best.number else trial.state if trial.state in _LOOKS else "other"
        colour, width, opacity = _LOOKS[kind]
        name = {"best": f"best: trial {trial.number}", "other": "failed or unfinished"}.get(kind, kind)
        line = {"line": {"color": colour, "width": width}, "opacity": opacity, "mode": "lines+markers"}
        line["marker"] = {"size": [0] * (len(trial.curve) - 1) + [3 + 2 * width], "line": {"width": 0}}
        legend = {"name": name, "legendgroup": kind, "showlegend": kind not in listed}
        hover = about(trial, names, sweep.objective.name)
        traces.append({"x": _places(sweep, trial, by_data), "y": trial.curve, "hovertext": hover, **line, **legend})
        listed.add(kind)
    x = "data seen, in the notional batch's unit" if by_data else "updates" if sweep.recipe else "iteration"
    y = axis(text(sweep.objective.name), **_range(trials, sweep.objective.sign))
    return figure(traces, axis(x, rangemode="tozero"), y, 380, showlegend=True)


def _places(sweep: Sweep, trial: TrialWithCurve, by_data: bool) -> list[float]:
    if sweep.recipe is None:
        return [step + 1 for step in sweep.steps[: len(trial.curve)]]
    batch: Any = trial.params.get("notional_batch")
    updates = sweep.training.validation_updates(sweep.training.max_updates(batch))[: len(trial.curve)]
    return [update * (batch if by_data else 1) for update in updates]


def _range(trials: list[TrialWithCurve], sign: int) -> dict[str, Any]:
    """A curve that blew up leaves the picture, and does not flatten it."""
    values = sign * np.concatenate([trial.curve for trial in trials])
    least, usual = values.min(), np.quantile(values, 0.8, method="lower")
    most = least + 3 * (usual - least)
    return {"range": sorted([sign * (least - (most - least) / 20), sign * most])} if least < most < values.max() else {}


def draw_importances(shares: dict[str, float]) -> Figure | None:
    if not shares:
        return None
    names = list(shares)[:_MOST_BARS][::-1]
    bars = {"type": "bar", "orientation": "h", "marker": {"color": BLUE}, "hoverinfo": "skip", "cliponaxis": False}
    bars |= {"x": [shares[name] for name in names], "y": list(range(len(names))), "textposition": "outside"}
    bars["text"] = [f"{shares[name]:.0%}" for name in names]
    y = axis("", tickvals=bars["y"], ticktext=[text(name, 40) for name in names], showgrid=False)
    x = axis("share", tickformat=".0%", range=[0, 1.08])
    return figure([bars], x, y, 70 + 32 * len(names), margin={"l": 10, "r": 10, "t": 6, "b": 10})


def draw_timeline(chronicle: SweepHistory) -> Figure | None:
    """The latest `MOST_ATTEMPTS` attempts."""
    if not (attempts := chronicle.attempts[-MOST_ATTEMPTS:]):
        return None
    origin, (lanes, labels) = attempts[0].started_at, _lanes(attempts, chronicle.now)
    span = max(each.ended_at or chronicle.now for each in attempts) - origin
    unit, size = unit_for(span)
    spans: dict[Any, list[Any]] = defaultdict(list)
    seen = {each.trial for each in chronicle.attempts[:-MOST_ATTEMPTS]}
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
