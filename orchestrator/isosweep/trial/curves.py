"""Keeps a short curve of each metric that an attempt logs, for the report to draw."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from isosweep.protocol.curves import MAX_CURVE_POINTS, AttemptCurve, CurveAxis
from isosweep.protocol.records import has_room_for

_CURVES_PER_MESSAGE = 20
_MIN_SECONDS = 5
_MAX_SECONDS = 60
"""Curves are sent after a tenth of the attempt's time so far, but within these limits."""


@dataclass
class _Point:
    """Stands for some consecutive values of a metric. All but `mean` and `size` describe the last of them."""

    mean: float
    size: int
    position: float
    count: int
    iteration: int

    def joined(self, later: "_Point") -> "_Point":
        size = self.size + later.size
        mean = self.mean * (self.size / size) + later.mean * (later.size / size)  # A sum could overflow.
        return _Point(mean, size, later.position, later.count, later.iteration)


class _Series:
    """Holds one metric's points. When there are too many, neighbours are averaged, which halves their number."""

    def __init__(self, axis: CurveAxis, position: float, iteration: int) -> None:
        self._axis = axis
        self._first_position = position
        self._first_iteration = iteration
        self._points: list[_Point] = []
        self._values_per_point = 1

    def add(self, value: float, axis: CurveAxis, position: float, iteration: int) -> None:
        last = self._points[-1] if self._points else None
        if axis != self._axis or (last is not None and position < last.position):
            self._axis = "values"  # The positions have no one order, as when each of k folds counts from 0.
        point = _Point(value, 1, position, count=last.count + 1 if last else 1, iteration=iteration)
        if last is not None and last.size < self._values_per_point:
            self._points[-1] = last.joined(point)
            return
        if len(self._points) == MAX_CURVE_POINTS:
            pairs = zip(self._points[::2], self._points[1::2], strict=True)
            self._points = [first.joined(second) for first, second in pairs]
            self._values_per_point *= 2
        self._points.append(point)

    def start_again(self) -> None:
        self._first_iteration = 0
        for point in self._points:
            point.iteration = 0

    def as_curve(self) -> AttemptCurve:
        means = [point.mean for point in self._points]
        if self._axis != "values":
            positions = [point.position for point in self._points]
            return AttemptCurve(axis=self._axis, x=positions, y=means, starts_at=self._first_position)
        counts: list[float] = [point.count for point in self._points]
        iterations = [point.iteration for point in self._points]
        return AttemptCurve(axis="values", x=counts, y=means, starts_at=self._first_iteration, iterations=iterations)


class CurveRecorder:
    """Takes in the rows that an attempt logs, and gives out the curves that have changed."""

    def __init__(self) -> None:
        self._series: dict[str, _Series] = {}
        self._changed: dict[str, _Series] = {}
        self._started_at = self._taken_at = time.monotonic()

    def add(self, numbers: Mapping[str, float], axis: CurveAxis, position: float, iteration: int) -> None:
        """Add a row's finite numbers, at that position on that axis, after that many values of the sweep's metric."""
        for name, value in numbers.items():
            has_room = has_room_for(name, len(self._series))
            if not math.isfinite(value) or not (has_room or name in self._series):
                continue
            if name not in self._series:
                self._series[name] = _Series(axis, position, iteration)
            self._series[name].add(value, axis, position, iteration)
            self._changed[name] = self._series[name]

    def start_again(self) -> None:
        """Take note that the attempt has not gone on from an earlier one after all, and so replaces its curves."""
        for series in self._series.values():
            series.start_again()
        self._changed = dict(self._series)

    def is_due(self) -> bool:
        """Return whether it is time to send the changed curves."""
        pause = min(max((self._taken_at - self._started_at) / 10, _MIN_SECONDS), _MAX_SECONDS)
        return time.monotonic() - self._taken_at > pause

    def take_changed(self) -> Iterator[dict[str, AttemptCurve]]:
        """Yield the curves that have changed since the last call, by name, in groups that each fit a message."""
        changed = iter(self._changed.items())
        self._changed = {}
        self._taken_at = time.monotonic()
        while group := {name: series.as_curve() for name, series in islice(changed, _CURVES_PER_MESSAGE)}:
            yield group
