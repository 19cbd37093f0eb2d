"""Reads the curves of a sweep's other metrics, for as many of its best trials as fit in a bounded memory."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from isosweep.analysis.response_surface import Array
from isosweep.protocol.curves import MetricCurves
from isosweep.protocol.records import TrialRecord

ReadCurves: TypeAlias = Callable[[str, Sequence[int]], MetricCurves]
"""Takes a sweep's name and the numbers of some trials, as `Results.metric_curves` does."""

MAX_POINTS_READ = 2_000_000
_POINTS_PER_REQUEST = 200_000
_POINTS_PER_CURVE = 20
"""What a curve costs beside its points, counted in points."""
_FIRST_REQUEST = 4
_MAX_REQUEST = 500


class Curve(NamedTuple):
    """Holds one metric of one trial. `axis` says what `x` counts."""

    axis: str
    x: Array
    y: Array


TrialCurves: TypeAlias = dict[str, Curve]


class CurveCache:
    """Keeps the curves that it has read, and reads a trial's again only if it is running or has run since."""

    def __init__(self, read: ReadCurves, sweep: str) -> None:
        self._read = read
        self._sweep = sweep
        self._curves: dict[Hashable, TrialCurves] = {}

    def curves_of(self, trials: Sequence[TrialRecord]) -> dict[int, TrialCurves]:
        """Return the curves of the first trials by their numbers, until there are about `MAX_POINTS_READ` points."""
        found: dict[int, TrialCurves] = {}
        points = largest = 0
        while len(found) < len(trials) and points < MAX_POINTS_READ:
            size = min(max(_FIRST_REQUEST, 4 * len(found)), _MAX_REQUEST, _POINTS_PER_REQUEST // max(1, largest) or 1)
            for number, curves in self._curves_of_batch(trials[len(found) : len(found) + size]).items():
                found[number] = curves
                count = sum(len(curve.x) + _POINTS_PER_CURVE for curve in curves.values())
                points += count
                largest = max(largest, count)
        kept = [trial for trial in trials if trial.number in found and trial.state != "running"]
        self._curves = {_key(trial): found[trial.number] for trial in kept}
        return found

    def _curves_of_batch(self, trials: Sequence[TrialRecord]) -> dict[int, TrialCurves]:
        found = {trial.number: self._curves.get(_key(trial), {}) for trial in trials}
        if missing := [trial.number for trial in trials if _key(trial) not in self._curves]:
            for name, by_trial in self._read(self._sweep, missing).curves.items():
                for number, curve in by_trial.items():
                    if curve.y:
                        found[number][name] = Curve(curve.axis, np.array(curve.x), np.array(curve.y))
        return found


def _key(trial: TrialRecord) -> Hashable:
    """Return what changes whenever a trial that is not running has run again. The value tells a new sweep's apart."""
    return trial.number, trial.state, trial.attempts, trial.updates, trial.value
