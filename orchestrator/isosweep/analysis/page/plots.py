"""Draws the importances, and holds what all of the report's figures share.

A figure is the JSON that Plotly draws in the browser. Plotly reads tags in any text, so whatever a user wrote must go
through `escape`.
"""

import html
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from isosweep.analysis.formatting import format_number
from isosweep.protocol.records import TrialRecord

Figure = dict[str, Any]
Trace = dict[str, Any]
Axis = dict[str, Any]

BLACK = "#1c2430"
GREY = "#8b95a3"
BLUE = "#2667b5"
RED = "#c8372d"
AMBER = "#e69f00"

_MAX_IMPORTANCE_BARS = 12
_MAX_HOVER_PARAMS = 12
_SMALLEST_DRAWN = 1e-100
_LARGEST_DRAWN = 1e100
"""The largest value that is drawn. Plotly's own arithmetic fails near the ends of a float's range."""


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
    x_axis = make_axis("share", tickformat=".0%", range=[0, 1.15])
    y_axis = make_axis("", tickvals=rows, ticktext=[escape(name, 24) for name in names], showgrid=False)
    return make_figure([bars], x_axis, y_axis, height=94 + 30 * len(names), margin={"l": 10, "r": 10, "t": 30, "b": 10})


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
    distinct = sorted(set(values))
    gaps = [math.log10(upper) - math.log10(lower) for lower, upper in pairwise(distinct)]
    if len(distinct) > 2 and min(gaps) > decades / 10:  # The values are few and far apart, so each gets a tick.
        return axis | {"tickvals": distinct, "ticktext": [f"{tick:.4g}" for tick in distinct]}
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
