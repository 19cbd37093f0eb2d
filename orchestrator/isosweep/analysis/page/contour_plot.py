"""Draws the objective over the batch and the learning rate, or else over the parameters that matter most."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import griddata
from scipy.spatial import QhullError

from isosweep.analysis.page.plots import (
    BLACK,
    BLUE,
    GREY,
    RED,
    Axis,
    Figure,
    Trace,
    drawable,
    escape,
    hover_text,
    make_axis,
    make_figure,
    make_log_axis,
)
from isosweep.analysis.params import BatchAndLrParams, varied_params
from isosweep.analysis.recommend import LrPowerLaw
from isosweep.analysis.response_surface import CONFIDENCE
from isosweep.protocol.operator_api import SweepHistory
from isosweep.protocol.records import TrialRecord
from isosweep.sweepfile.fields import is_number

_HEIGHT = 420
_HEATMAP_CELLS = 120
"""How many cells the heatmap has along each axis."""
_MIN_TRIALS_FOR_HEATMAP = 6
_COLOUR_SCALE = [[0, "#081d58"], [0.25, "#225ea8"], [0.5, "#41b6c4"], [0.75, "#a8db9c"], [1, "#e8d94f"]]
_MARKERS_BY_STATE = {
    "pruned": {"symbol": "circle-open", "color": "#5d6775", "size": 8, "line": {"width": 1.5}},
    "failed": {"symbol": "x-thin-open", "color": RED, "size": 9, "line": {"width": 2}},
    "running": {"symbol": "diamond-open", "color": GREY, "size": 8},
    "paused": {"symbol": "square-open", "color": GREY, "size": 8},
}
_BEST_MARKER = {"symbol": "star", "size": 20, "color": RED, "line": {"color": "white", "width": 1.5}}


class _Point(NamedTuple):
    """Holds a trial, and where it is drawn."""

    trial: TrialRecord
    x: Any
    y: Any


def draw_contours(
    history: SweepHistory, params: BatchAndLrParams, law: LrPowerLaw | None, by_importance: Sequence[str]
) -> Figure | None:
    """Draw the objective over the batch and the rate if both vary, or else over two numeric parameters, or one.

    `by_importance` names the parameters to prefer. Return None if there is nothing to draw.
    """
    trials = history.trials
    points = []
    for trial in trials:
        if batch_and_lr := params.values_of(trial):
            points.append(_Point(trial, *batch_and_lr))
    batches = [point.x for point in points]
    lrs = [point.y for point in points]
    if len(set(batches)) > 1 and len(set(lrs)) > 1:
        lr_title = escape(params.lr_name) + (" as applied" if params.is_lr_scaled else "")
        x_axis = make_log_axis(escape(params.batch_name), batches)
        return _draw_two_params(history, points, x_axis, make_log_axis(lr_title, lrs), law)

    varied = varied_params(trials)
    candidates = dict.fromkeys([*by_importance, *varied])
    numeric = [name for name in candidates if all(is_number(trial.params.get(name)) for trial in trials)]
    if len(numeric) >= 2:
        x_name, y_name = numeric[:2]
        points = [_Point(trial, trial.params[x_name], trial.params[y_name]) for trial in trials]
        x_axis = _numeric_axis(x_name, [point.x for point in points])
        y_axis = _numeric_axis(y_name, [point.y for point in points])
        return _draw_two_params(history, points, x_axis, y_axis, law)
    if varied:
        preferred = by_importance or numeric or varied
        return _draw_one_param(history, preferred[0])
    return None


def _draw_two_params(
    history: SweepHistory, points: list[_Point], x_axis: Axis, y_axis: Axis, law: LrPowerLaw | None
) -> Figure:
    """Draw a marker for each trial over a heatmap of the objective, and the fitted best rate if there is one."""
    complete = _complete_points(points)
    values = [drawable(point.trial.value) for point in complete]
    traces = []
    if heatmap := _heatmap_trace(complete, x_axis, y_axis):
        traces.append(heatmap)
    if law:
        traces += _best_lr_traces(law)
    size = 11 if len(complete) < 200 else 7
    complete_marker = {"color": values, "coloraxis": "coloraxis", "size": size, "line": {"color": "white", "width": 1}}
    traces += _marker_traces(history, points, varied_params(history.trials), complete_marker)
    objective = history.sweep.objective
    return make_figure(traces, x_axis, y_axis, _HEIGHT, coloraxis=_colour_axis(values, objective.name, objective.sign))


def _draw_one_param(history: SweepHistory, name: str) -> Figure | None:
    """Draw the objective against one parameter. Return None if no trial with that parameter has a value."""
    trials = [trial for trial in history.trials if trial.value is not None and name in trial.params]
    if not trials:
        return None
    positions: list[Any] = [trial.params[name] for trial in trials]
    if all(is_number(position) for position in positions):
        x_axis = _numeric_axis(name, positions)
    else:
        x_axis = make_axis(escape(name), type="category")
        positions = [escape(position) for position in positions]
    points = [_Point(trial, position, drawable(trial.value)) for trial, position in zip(trials, positions, strict=True)]
    traces = _marker_traces(history, points, varied_params(trials), {"color": BLUE, "size": 10})
    return make_figure(traces, x_axis, make_axis(escape(history.sweep.objective.name)), _HEIGHT)


def _numeric_axis(name: str, values: Sequence[float]) -> Axis:
    """Return a parameter's axis, which is logarithmic if its values are positive and span a factor of 8."""
    if min(values) > 0 and max(values) >= 8 * min(values):
        return make_log_axis(escape(name), values)
    return make_axis(escape(name))


def _complete_points(points: list[_Point]) -> list[_Point]:
    return [point for point in points if point.trial.state == "complete" and point.trial.value is not None]


def _marker_traces(
    history: SweepHistory, points: list[_Point], param_names: list[str], complete_marker: dict[str, Any]
) -> list[Trace]:
    """Return a trace for the trials of each state, and a last one that puts a star on the best trial."""
    groups = []
    for state, marker in _MARKERS_BY_STATE.items():
        groups.append((state, marker, [point for point in points if point.trial.state == state]))
    complete = _complete_points(points)
    groups.append(("complete", complete_marker, complete))
    if best := history.status.best:
        best_points = [point for point in complete if point.trial.number == best.number]
        groups.append((f"best: trial {best.number}", _BEST_MARKER, best_points))

    metric = history.sweep.objective.name
    return [
        {
            "mode": "markers",
            "name": label,
            "showlegend": True,
            "marker": marker,
            "x": [point.x for point in members],
            "y": [point.y for point in members],
            "customdata": [point.trial.number for point in members],
            "hovertext": [hover_text(point.trial, param_names, metric) for point in members],
        }
        for label, marker, members in groups
        if members
    ]


def _colour_axis(values: list[float], metric: str, sign: int) -> dict[str, Any]:
    """Return the colour scale, on which dark is good.

    The worst values share one colour, so that trials which blew up do not flatten the rest.
    """
    is_minimised = sign > 0
    axis = {
        "colorscale": _COLOUR_SCALE,
        "reversescale": not is_minimised,
        "colorbar": {"title": {"text": escape(metric, 30), "side": "right"}, "thickness": 12, "outlinewidth": 0},
    }
    low, high = 0, 1
    if values:
        best, median, poor = np.quantile(sign * np.array(values), (0, 0.5, 0.9), method="nearest").tolist()
        limit = min(poor, best + 4 * (median - best)) if median > best else poor
        low, high = sorted([sign * best, sign * limit])
    if low < high:
        axis |= {"cmin": low, "cmax": high}
    return axis


def _heatmap_trace(complete: list[_Point], x_axis: Axis, y_axis: Axis) -> Trace | None:
    """Return the objective, interpolated over flat triangles between the complete trials and not beyond them."""
    if len(complete) < _MIN_TRIALS_FOR_HEATMAP:
        return None
    x = _to_screen([point.x for point in complete], x_axis)
    y = _to_screen([point.y for point in complete], y_axis)
    if np.ptp(x) == 0 or np.ptp(y) == 0:
        return None
    x_grid = np.linspace(x.min(), x.max(), _HEATMAP_CELLS)
    y_grid = np.linspace(y.min(), y.max(), _HEATMAP_CELLS)
    values = [drawable(point.trial.value) for point in complete]
    try:
        interpolated = griddata((x, y), values, tuple(np.meshgrid(x_grid, y_grid)), rescale=True)
    except QhullError:  # The trials lie on one line.
        return None

    cells = []
    for row in interpolated:
        cells.append([None if np.isnan(value) else float(f"{value:.5g}") for value in row])
    return {
        "type": "heatmap",
        "x": _from_screen(x_grid, x_axis),
        "y": _from_screen(y_grid, y_axis),
        "z": cells,
        "zsmooth": "best",
        "coloraxis": "coloraxis",
        "opacity": 0.4,
        "hoverinfo": "skip",
    }


def _to_screen(values: list[float], axis: Axis) -> Any:
    """Return values on the scale on which the axis spaces them evenly, which may be their logarithms."""
    array = np.array(values, float)
    return np.log(array) if axis.get("type") == "log" else array


def _from_screen(array: Any, axis: Axis) -> Any:
    """Return the values at those positions on an axis. This undoes `_to_screen`."""
    return np.exp(array).tolist() if axis.get("type") == "log" else array.tolist()


def _best_lr_traces(law: LrPowerLaw) -> list[Trace]:
    """Return the band of the best rate's confidence interval, and the line of the best rate."""
    batches = np.geomspace(*law.batch_range, 24).tolist()
    lrs, intervals = zip(*(law.best_lr(batch) for batch in batches), strict=True)
    lows, highs = zip(*intervals, strict=True)
    band = {
        "mode": "lines",
        "x": batches + batches[::-1],  # The outline goes out along the lower edge, and back along the upper.
        "y": lows + highs[::-1],
        "fill": "toself",
        "fillcolor": "rgba(28,36,48,0.13)",
        "line": {"width": 0},
        "showlegend": False,
        "hoverinfo": "skip",
    }
    line = {
        "mode": "lines",
        "x": batches,
        "y": lrs,
        "name": f"best rate ({CONFIDENCE:.0%} band)",
        "line": {"color": BLACK, "width": 2, "dash": "dash"},
        "hoverinfo": "skip",
    }
    return [band, line]
