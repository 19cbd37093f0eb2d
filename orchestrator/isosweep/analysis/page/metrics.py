"""Gives the page each logged metric: its last value in every trial, and its curves, thinned to a bounded size."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from isosweep.analysis.counterpart import find_counterpart
from isosweep.analysis.page.curve_cache import Curve, CurveCache
from isosweep.analysis.page.findings import Findings
from isosweep.analysis.page.plots import drawable
from isosweep.protocol.records import TrialWithCurve
from isosweep.sweepfile.fields import is_number
from isosweep.sweepfile.schema import Sweep

MAX_POINTS = 50_000
"""How many points the curves of one metric have in all."""
_MIN_CURVE_POINTS = 20
_MAX_CURVE_POINTS = 200
_DETAILED_CURVES = 10
"""How many of the first curves get more points than the rest, if there is room."""
_MAX_COLUMNS = 3
_DATA_SEEN = "data seen, in the notional batch's unit"
_AXIS_TITLES = {"updates": "updates", "step": "step", "values": "values logged"}
_COUNTERS = {"epoch", "step", "global_step", "iteration"}


class MetricData(TypedDict):
    """Holds what the page has of one metric."""

    name: str
    last: list[float | None]
    """The last value in each trial, in the order of `Findings.ranked`."""
    axis: str
    curves: list[tuple[int, list[float], list[float]]]
    """Each curve's trial, its x and its y."""
    isThinned: bool
    lacksTrials: bool
    """Whether some trials' curves were left out."""


class Metrics:
    """Knows which metrics a sweep's trials have logged.

    Attributes:
        names: All of their names, with the sweep's own metric first.
        panels: The metrics whose curves are drawn at first: the sweep's own, and its training counterpart.
        columns: The metrics that the table has at first.
    """

    def __init__(self, findings: Findings, cache: CurveCache) -> None:
        self._sweep = findings.history.sweep
        self._trials = findings.ranked
        running = [trial for trial in self._trials[1:] if trial.state == "running"]
        others = [trial for trial in self._trials[1:] if trial.state != "running"]
        self._by_priority = [*self._trials[:1], *running, *others]
        self._curves = cache.curves_of(self._by_priority)
        batches = [trial.params.get("notional_batch") for trial in self._trials]
        self._is_by_data_seen = self._sweep.recipe is not None and all(map(is_number, batches))

        objective = self._sweep.objective.name
        logged = {name for trial in self._trials for name in trial.metrics}.union(*self._curves.values())
        rest = sorted(logged - {objective})
        self.names = [objective, *rest] if objective else rest
        rest = self._likeliest_first(rest)
        self.panels = [objective, *rest[:1]] if objective else rest[:2]
        self.columns = rest[:_MAX_COLUMNS] if len(rest) <= 2 * _MAX_COLUMNS else rest[:1]

    def data(self, name: str, max_points: int = MAX_POINTS) -> MetricData:
        """Return a metric's data, with about `max_points` points in all. The running and the best trials come first."""
        curves = {trial.number: curve for trial in self._by_priority if (curve := self._curve(trial, name))}
        counts = _share_points([len(curve.x) for curve in curves.values()], max_points)
        kept = list(zip(curves.items(), counts, strict=False))
        has_unread = name != self._sweep.objective.name and len(self._curves) < len(self._trials)
        axes = Counter(curve.axis for curve in curves.values())
        return MetricData(
            name=name,
            last=[_last_value(trial, name, curves.get(trial.number)) for trial in self._trials],
            axis=" or ".join(axis for axis, _ in axes.most_common()),
            curves=[(number, *_thin(curve, count)) for (number, curve), count in kept],
            isThinned=any(count < len(curve.x) for (_, curve), count in kept),
            lacksTrials=has_unread or len(kept) < len(curves),
        )

    def _likeliest_first(self, names: Sequence[str]) -> list[str]:
        """Put the training counterpart first, and leave counters out. One that was logged only once is no curve."""
        with_curves = {name for curves in self._curves.values() for name, curve in curves.items() if len(curve.x) > 1}
        objective = self._sweep.objective.name
        counterpart = find_counterpart(objective, sorted(with_curves)) or find_counterpart(objective, names)
        measured = [name for name in names if name.rpartition("/")[2] not in _COUNTERS]
        return sorted(measured, key=lambda name: (name != counterpart, name not in with_curves))

    def _curve(self, trial: TrialWithCurve, name: str) -> Curve | None:
        """Return a trial's curve, with the title of its axis."""
        if name == self._sweep.objective.name:
            curve = _objective_curve(self._sweep, trial)
        else:
            curve = self._curves.get(trial.number, {}).get(name)
        if curve is None:
            return None
        batch: Any = trial.params.get("notional_batch")
        if self._is_by_data_seen and curve.axis == "updates":
            return Curve(_DATA_SEEN, curve.x * batch, curve.y)
        return curve._replace(axis=_AXIS_TITLES.get(curve.axis, curve.axis))


def _objective_curve(sweep: Sweep, trial: TrialWithCurve) -> Curve | None:
    """Return the curve of the sweep's own metric: against iterations for a program, and updates for a recipe."""
    count = len(trial.curve)
    if not count:
        return None
    if sweep.recipe is None:
        axis, x = "iteration", [step + 1 for step in sweep.steps[:count]]
    else:
        length = sweep.updates_of(trial.params, trial.budget)
        if length is None:  # The budget is in epochs, and the last value came at the trial's last update.
            length = max(1, trial.updates) * sweep.training.validations // count
        axis, x = "updates", list(sweep.training.validation_updates(length)[:count])
    return Curve(axis, np.array(x, float), np.array(trial.curve[: len(x)]))


def _last_value(trial: TrialWithCurve, name: str, curve: Curve | None) -> float | None:
    if name in trial.metrics:
        return _rounded(trial.metrics[name])
    # The record leaves out our trainer's statistics, but also a last value that is not finite, which a curve lacks too.
    is_not_recorded = not trial.metrics or name.startswith("trainer/")
    return _rounded(curve.y[-1]) if curve and is_not_recorded else None


def _share_points(lengths: Sequence[int], total: int) -> list[int]:
    """Return how many points each curve keeps. If even the fewest do not fit for all, the last curves get none."""
    counts: list[int] = []
    detailed = min(_MAX_CURVE_POINTS, total // (10 * _DETAILED_CURVES))
    for index, length in enumerate(lengths):
        share = min(total // (len(lengths) - index), _MAX_CURVE_POINTS)
        count = min(length, max(share, _MIN_CURVE_POINTS, detailed if index < _DETAILED_CURVES else 0))
        if count > total and counts:
            break
        counts.append(count)
        total -= max(count, 3)  # A trial's number and the brackets take room too.
    return counts


def _thin(curve: Curve, count: int) -> tuple[list[float], list[float]]:
    """Return about `count` evenly spaced points of a curve, with its ends, its lowest point and its highest."""
    x, y = curve.x, curve.y
    if count < len(x):
        even = np.linspace(0, len(x) - 1, count - 2).round().astype(int).tolist()
        kept = sorted({*even, int(y.argmin()), int(y.argmax())})
        x, y = x[kept], y[kept]
    return [_rounded(drawable(value)) for value in x.tolist()], [_rounded(drawable(value)) for value in y.tolist()]


def _rounded(value: float) -> float:
    """Return a number with six significant digits, in the form that is shortest in JSON."""
    rounded = float(f"{value:.6g}")
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e15 else rounded
