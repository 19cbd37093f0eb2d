"""The objective over the batch and the learning rate, or else over the parameters that matter most."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.interpolate import griddata
from scipy.spatial import QhullError

from isosweep.analysis.plots import BLUE, GREY, INK, RED, Figure, about, axis, figure, text
from isosweep.analysis.recommend import BatchAndLrParams, LrPowerLaw, is_number, varied
from isosweep.analysis.response_surface import CONFIDENCE
from isosweep.protocol.operator_api import SweepHistory
from isosweep.protocol.records import TrialRecord

_Placed = list[tuple[TrialRecord, tuple[Any, Any]]]
_HEIGHT, _CELLS, _FOR_SURFACE = 460, 160, 6
_MARKS = {
    "pruned": {"symbol": "circle-open", "color": "#5d6775", "size": 8, "line": {"width": 1.5}},
    "failed": {"symbol": "x-thin-open", "color": RED, "size": 9, "line": {"width": 2}},
    "running": {"symbol": "diamond-open", "color": GREY, "size": 8},
}
_STAR = {"symbol": "star", "size": 20, "color": RED, "line": {"color": "white", "width": 1.5}}


def draw_contours(
    chronicle: SweepHistory, axes: BatchAndLrParams, law: LrPowerLaw | None, by_importance: Sequence[str]
) -> Figure | None:
    trials, metric = chronicle.trials, chronicle.sweep.objective.name
    names = varied(trials)
    placed: _Placed = [(trial, point) for trial in trials if (point := axes.point(trial))]
    if all(len({point[side] for _, point in placed}) > 1 for side in (0, 1)):
        titles, logs = [text(axes.batch), f"{text(axes.rate)}{' as applied' * axes.is_scaled}"], [True, True]
    else:
        chosen = [n for n in dict.fromkeys([*by_importance, *names]) if all(is_number(t.params.get(n)) for t in trials)]
        if len(chosen) < 2:
            return _along(chronicle, [*by_importance, *chosen, *names][0]) if names else None
        placed = [(trial, (trial.params[chosen[0]], trial.params[chosen[1]])) for trial in trials]
        titles, logs = [*map(text, chosen[:2])], [_spans([p[side] for _, p in placed]) for side in (0, 1)]
    complete = [(trial, point) for trial, point in placed if trial.state == "complete" and trial.value is not None]
    values = [trial.value or 0 for trial, _ in complete]
    shaded = {"color": values, "coloraxis": "coloraxis", "size": 11, "line": {"color": INK, "width": 1}}
    marks = _marks(chronicle, placed, names, shaded)
    traces = [*_surface(complete, logs), *(_floor(law) if law else ()), *marks]
    x, y = (axis(titles[side], logs[side], [point[side] for _, point in placed]) for side in (0, 1))
    return figure(traces, x, y, _HEIGHT, coloraxis=_colours(values, metric, chronicle.sweep.objective.sign))


def _along(chronicle: SweepHistory, name: str) -> Figure | None:
    """The objective against one parameter."""
    scored = [trial for trial in chronicle.trials if trial.value is not None and name in trial.params]
    if not scored:
        return None
    places: list[Any] = [trial.params[name] for trial in scored]
    is_numeric = all(map(is_number, places))
    shown = places if is_numeric else [text(place) for place in places]
    placed: _Placed = [(trial, (place, trial.value)) for trial, place in zip(scored, shown, strict=True)]
    x = axis(text(name), _spans(places), places) if is_numeric else axis(text(name), type="category")
    marks = _marks(chronicle, placed, varied(scored), {"color": BLUE, "size": 10})
    return figure(marks, x, axis(text(chronicle.sweep.objective.name)), _HEIGHT)


def _spans(values: Sequence[float]) -> bool:
    return min(values) > 0 and max(values) >= 8 * min(values)


def _marks(
    chronicle: SweepHistory, placed: _Placed, names: list[str], complete: dict[str, Any]
) -> list[dict[str, Any]]:
    scored = [(trial, point) for trial, point in placed if trial.state == "complete" and trial.value is not None]
    groups = [(state, [each for each in placed if each[0].state == state], _MARKS[state]) for state in _MARKS]
    groups.append(("complete", scored, complete))
    if best := chronicle.status.best:
        groups.append((f"best: trial {best.number}", [each for each in scored if each[0].number == best.number], _STAR))
    return [
        {
            "mode": "markers",
            "name": name,
            "showlegend": True,
            "marker": marker,
            "x": [point[0] for _, point in members],
            "y": [point[1] for _, point in members],
            "hovertext": [about(trial, names, chronicle.sweep.objective.name) for trial, _ in members],
        }
        for name, members, marker in groups
        if members
    ]


def _colours(values: list[float], metric: str, sign: int) -> dict[str, Any]:
    """The worst tenth share one colour, so that a trial which blew up does not flatten the rest. Bright is good."""
    ends = np.quantile(values, (0, 0.9) if sign > 0 else (0.1, 1), method="nearest").tolist() if values else [0, 1]
    bar = {"title": {"text": text(metric, 30), "side": "right"}, "thickness": 12, "outlinewidth": 0}
    limits = {"cmin": ends[0], "cmax": ends[1]} if ends[0] < ends[1] else {}
    return {"colorscale": "Viridis", "reversescale": sign > 0, "colorbar": bar, **limits}


def _surface(complete: _Placed, logs: list[bool]) -> list[dict[str, Any]]:
    """Flat triangles between the complete trials. Nothing is drawn beyond them."""
    if len(complete) < _FOR_SURFACE:
        return []
    sides = [np.array([point[side] for _, point in complete], float) for side in (0, 1)]
    even = [np.log(side) if log else side for side, log in zip(sides, logs, strict=True)]
    if not all(np.ptp(side) for side in even):
        return []
    lines = [np.linspace(side.min(), side.max(), _CELLS) for side in even]
    try:
        z = griddata(tuple(even), [trial.value for trial, _ in complete], tuple(np.meshgrid(*lines)), rescale=True)
    except QhullError:  # they lie on one line
        return []
    x, y = ((np.exp(line) if log else line).tolist() for line, log in zip(lines, logs, strict=True))
    cells = [[None if np.isnan(value) else float(f"{value:.5g}") for value in row] for row in z]
    look = {"coloraxis": "coloraxis", "opacity": 0.4, "hoverinfo": "skip", "zsmooth": "best"}
    return [{"type": "heatmap", "x": x, "y": y, "z": cells, **look}]


def _floor(law: LrPowerLaw) -> list[dict[str, Any]]:
    batches = np.geomspace(*law.batches, 24).tolist()
    rates, bands = zip(*map(law.rate, batches), strict=True)
    outline = {"x": batches + batches[::-1], "y": [low for low, _ in bands] + [high for _, high in bands[::-1]]}
    band = {"fill": "toself", "fillcolor": "rgba(28,36,48,0.13)", "line": {"width": 0}, "showlegend": False}
    line = {"name": f"best rate, with its {CONFIDENCE:.0%} band", "line": {"color": INK, "width": 2, "dash": "dash"}}
    return [
        {"mode": "lines", "hoverinfo": "skip", **trace} for trace in (outline | band, {"x": batches, "y": rates} | line)
    ]
