"""Draws the learning curves and the importances, and holds what all of the report's figures share.

A figure is the JSON that Plotly draws in the browser. Plotly reads tags in any text, so whatever a user wrote must go
through `escape`.
"""

import html
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from isosweep.analysis.formatting import format_number
from isosweep.analysis.params import varied_params
from isosweep.analysis.summary import rank_trials
from isosweep.protocol.operator_api import SweepHistory
from isosweep.protocol.records import TrialRecord, TrialWithCurve
from isosweep.sweepfile.fields import is_number
from isosweep.sweepfile.schema import Sweep

Figure = dict[str, Any]
Trace = dict[str, Any]
Axis = dict[str, Any]

BLACK = "#1c2430"
GREY = "#8b95a3"
BLUE = "#2667b5"
RED = "#c8372d"
AMBER = "#e69f00"

MAX_CURVES = 200
_MAX_IMPORTANCE_BARS = 12
_MAX_HOVER_PARAMS = 12
_SMALLEST_DRAWN = 1e-100
_LARGEST_DRAWN = 1e100
"""The largest value that is drawn. Plotly's own arithmetic fails near the ends of a float's range."""


class _CurveStyle(NamedTuple):
    """Says how one kind of trial is drawn."""

    colour: str
    width: float
    opacity: float


_CURVE_STYLES = {
    "best": _CurveStyle(RED, width=3, opacity=1),
    "complete": _CurveStyle(BLUE, width=1.3, opacity=0.45),
    "pruned": _CurveStyle(GREY, width=1, opacity=0.6),
    "other": _CurveStyle("#b58a3c", width=1, opacity=0.6),
}


def draw_curves(history: SweepHistory) -> Figure | None:
    """Draw the learning curves of the best `MAX_CURVES` trials. Return None if no trial has reported a value."""
    sweep = history.sweep
    unranked = [trial for trial in history.trials if trial.state not in ("complete", "pruned")]
    best_first = [*rank_trials(sweep, history.trials), *unranked]
    trials = [trial for trial in best_first if trial.curve][:MAX_CURVES]
    if not trials:
        return None

    by_data_seen = sweep.recipe is not None and all(is_number(trial.params.get("notional_batch")) for trial in trials)
    param_names = varied_params(history.trials)
    traces = []
    kinds_in_legend = set()
    for trial in reversed(trials):  # The best is drawn last, on top.
        kind, label = _curve_kind(trial, history.status.best)
        style = _CURVE_STYLES[kind]
        marker_sizes = [0] * (len(trial.curve) - 1) + [3 + 2 * style.width]  # Only the curve's end is marked.
        traces.append(
            {
                "x": _curve_positions(sweep, trial, by_data_seen),
                "y": [drawable(value) for value in trial.curve],
                "mode": "lines+markers",
                "line": {"color": style.colour, "width": style.width},
                "marker": {"size": marker_sizes, "line": {"width": 0}},
                "opacity": style.opacity,
                "hovertext": hover_text(trial, param_names, sweep.objective.name),
                "name": label,
                "legendgroup": kind,
                "showlegend": kind not in kinds_in_legend,
            }
        )
        kinds_in_legend.add(kind)

    if by_data_seen:
        x_title = "data seen, in the notional batch's unit"
    elif sweep.recipe:
        x_title = "updates"
    else:
        x_title = "iteration"
    y_axis = make_axis(escape(sweep.objective.name))
    if y_range := _range_without_outliers(trials, sweep.objective.sign):
        y_axis["range"] = y_range
    return make_figure(traces, make_axis(x_title, rangemode="tozero"), y_axis, height=380, showlegend=True)


def draw_importances(shares: dict[str, float]) -> Figure | None:
    """Draw a bar for each of the parameters that matter most. Return None if there are none."""
    if not shares:
        return None
    names = list(shares)[:_MAX_IMPORTANCE_BARS]
    names.reverse()  # Plotly puts the first bar at the bottom.
    rows = list(range(len(names)))
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [shares[name] for name in names],
        "y": rows,
        "text": [f"{shares[name]:.0%}" for name in names],
        "textposition": "outside",
        "marker": {"color": BLUE},
        "hoverinfo": "skip",
        "cliponaxis": False,
    }
    x_axis = make_axis("share", tickformat=".0%", range=[0, 1.08])
    y_axis = make_axis("", tickvals=rows, ticktext=[escape(name, 40) for name in names], showgrid=False)
    return make_figure([bars], x_axis, y_axis, height=70 + 32 * len(names), margin={"l": 10, "r": 10, "t": 6, "b": 10})


def make_figure(traces: list[Trace], x_axis: Axis, y_axis: Axis, height: int, **layout: Any) -> Figure:
    """Return a figure in the report's style. `height` is in pixels, and `layout` adds to Plotly's layout."""
    default_layout = {
        "height": height,
        "xaxis": x_axis,
        "yaxis": y_axis,
        "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 13, "color": BLACK},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "align": "left", "font": {"color": BLACK}},
    }
    return {"data": [{"hoverinfo": "text"} | trace for trace in traces], "layout": default_layout | layout}


def make_axis(title: str, **options: Any) -> Axis:
    """Return an axis in the report's style. `title` must be escaped already, and `options` are Plotly's."""
    return {
        "title": {"text": title},
        "gridcolor": "#eceef2",
        "zeroline": False,
        "automargin": True,
        "linecolor": GREY,
        "ticks": "outside",
        "tickcolor": GREY,
        **options,
    }


def make_log_axis(title: str, values: Sequence[float]) -> Axis:
    """Return a logarithmic axis whose range and ticks suit `values`."""
    low = math.log10(min(values))
    high = math.log10(max(values))
    decades = high - low
    margin = 0.06 * decades or 0.3
    axis = make_axis(title, type="log", range=[low - margin, high + margin])
    if not 0.4 < decades < 12:  # Plotly's own ticks do for a very short or a very long range.
        return axis

    multiples: tuple[float, ...]
    if decades > 4:
        multiples = (1,)
    elif decades > 1.2:
        multiples = (1, 2, 5)
    else:
        multiples = (1, 1.5, 2, 3, 4, 5, 7)
    ticks = []
    for power in range(math.floor(low) - 1, math.ceil(high) + 1):
        ticks += [multiple * 10.0**power for multiple in multiples]
    return axis | {"tickvals": ticks, "ticktext": [f"{tick:g}" for tick in ticks]}


def hover_text(trial: TrialRecord, param_names: Sequence[str], metric: str) -> str:
    """Return what is shown when the pointer is on a trial: its state, its value and the named parameters."""
    lines = [f"<b>trial {trial.number}</b>, {trial.state}"]
    if trial.value is not None:
        lines.append(f"{escape(metric)} {format_number(trial.value)}")
    for name in param_names[:_MAX_HOVER_PARAMS]:
        if name in trial.params:
            lines.append(f"{escape(name)} = {escape(format_number(trial.params[name]))}")
    return "<br>".join(lines)


def drawable(value: float | None) -> float:
    """Return where a value of the metric is drawn. A huge or a tiny one is moved, but its hover text is still right."""
    if value is None or abs(value) < _SMALLEST_DRAWN:
        return 0.0
    return min(max(value, -_LARGEST_DRAWN), _LARGEST_DRAWN)


def escape(value: Any, max_length: int = 60) -> str:
    """Return a value as text that is cut to `max_length` characters, and in which Plotly finds no tags."""
    text = str(value)
    if len(text) > max_length:
        text = f"{text[: max_length - 1]}…"
    return html.escape(text, quote=False)


def _curve_kind(trial: TrialRecord, best: TrialRecord | None) -> tuple[str, str]:
    """Return the key of a trial's style, and its label in the legend."""
    if best and trial.number == best.number:
        return "best", f"best: trial {trial.number}"
    if trial.state in ("complete", "pruned"):
        return trial.state, trial.state
    return "other", "failed or unfinished"


def _curve_positions(sweep: Sweep, trial: TrialWithCurve, by_data_seen: bool) -> list[float]:
    """Return where each value of a curve lies: in iterations for a program, and in updates or data for a recipe."""
    count = len(trial.curve)
    if sweep.recipe is None:
        return [step + 1 for step in sweep.steps[:count]]
    batch: Any = trial.params.get("notional_batch")
    length = sweep.updates_of(trial.params, trial.budget)
    if length is None:  # The budget is in epochs, and the last value came at the trial's last update.
        length = max(1, trial.updates) * sweep.training.validations // max(1, count)
    updates = sweep.training.validation_updates(length)[:count]
    units_per_update = batch if by_data_seen else 1
    return [update * units_per_update for update in updates]


def _range_without_outliers(trials: list[TrialWithCurve], sign: int) -> list[float] | None:
    """Return a range that a curve which blew up runs out of, so that it does not flatten the rest. None shows all."""
    losses = sign * np.array([drawable(value) for trial in trials for value in trial.curve])
    lowest = losses.min()
    typical = np.quantile(losses, 0.8, method="lower")
    limit = lowest + 3 * (typical - lowest)
    if not lowest < limit < losses.max():
        return None
    margin = (limit - lowest) / 20
    return sorted([sign * (lowest - margin), sign * limit])
