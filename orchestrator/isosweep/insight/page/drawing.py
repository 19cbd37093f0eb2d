"""What the report's figures share. Plotly reads tags in any text, so users' words go through `text`."""

import html
import math
from collections.abc import Sequence
from typing import Any

from isosweep.insight.findings import number
from isosweep.protocol.records import TrialRecord

Figure = dict[str, Any]

INK, GREY, BLUE, RED, AMBER = "#1c2430", "#8b95a3", "#2667b5", "#c8372d", "#e69f00"
_LONGEST = 60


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
