"""The floor of the valley that the objective makes over log batch and log rate, fitted as a straight line.

The objective is regressed on d, the log rate's distance from a trial line, with a curve for the batch's own effect and
terms for the other parameters. At the true line the slopes on d and on d times log batch are 0, so the line is moved
until they are. Each correction is a slope over the curvature, and Fieller's theorem gives such a ratio's interval.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

Array = NDArray[np.float64]
Interval = tuple[float, float]

CONFIDENCE = 0.9
FEWEST = 8
"""Six coefficients, and two degrees of freedom for the scatter."""
_FOR_SKEW, _FOR_TWIST, _PER_TERM = 10, 30, 3
"""Trials needed to fit walls of unequal steepness; a width that changes with the batch; and each further term."""
_WINDOWS = np.log([30, 10, 6, 4, 3, 2.2])
"""Far from the floor a real objective levels off or blows up. A narrower window is taken if it fits clearly better."""
_FOR_WINDOW, _CLEARLY = 16, 0.002
_STEPS = 40


@dataclass(frozen=True)
class Points:
    batch: Array
    """Log batch, less its mean."""
    rate: Array
    """Log rate."""
    value: Array
    """Lower is better."""
    others: Array
    """A column for each term of the other parameters."""

    def only(self, rows: NDArray[np.bool_]) -> "Points":
        return Points(self.batch[rows], self.rate[rows], self.value[rows], self.others[rows])


@dataclass(frozen=True)
class ResponseSurface:
    line: Array
    """The best log rate at the mean log batch, and the exponent."""
    points: Points
    slopes: Array
    """Of the objective on d, on d times log batch, and on d squared."""
    covariance: Array
    scatter: float
    freedom: int

    @property
    def has_floor(self) -> bool:
        """Whether the objective is shown to rise on both sides."""
        return bool(self.slopes[2] > self._quantile * np.sqrt(self.covariance[2, 2]))

    def exponent(self) -> tuple[float, Interval]:
        return self._located(np.array([0.0, 1.0]))

    def log_rate(self, batch: float) -> tuple[float, Interval]:
        return self._located(np.array([1.0, batch]))

    @property
    def _quantile(self) -> float:
        return float(special.stdtrit(self.freedom, (1 + CONFIDENCE) / 2))

    def _located(self, weights: Array) -> tuple[float, Interval]:
        """The values r for which slope + 2 r curvature is not significant. Bounded only if it `has_floor`."""
        pick = np.array([[*weights, 0], [0, 0, 2]])
        pair = pick @ self.slopes
        form = np.outer(pair, pair) - self._quantile**2 * pick @ self.covariance @ pick.T
        middle = -form[0, 1] / form[1, 1]
        half = np.sqrt(max(middle**2 - form[0, 0] / form[1, 1], 0))
        base = float(weights @ self.line)
        return base - float(pair[0] / pair[1]), (base + float(middle - half), base + float(middle + half))


def fit_surface(points: Points) -> ResponseSurface | None:
    """None if the points do not determine one."""
    ranked = replace(points, value=stats.rankdata(points.value).astype(float))  # which one wild value cannot mislead
    flat = np.array([points.rate[points.value.argmin()], 0.0])
    rough = _regressed(ranked, flat, plain=True)
    start = _moved(rough, np.inf) if rough is not None and rough.has_floor else flat
    chosen = _settled(points, start) or _regressed(points, start, plain=True)
    for width in _WINDOWS:
        line = chosen.line if chosen is not None and chosen.has_floor else start
        near = points.only(np.abs(points.rate - line[0] - line[1] * points.batch) <= width)
        if len(near.rate) < _FOR_WINDOW or (inner := _settled(near, line)) is None:
            continue
        if chosen is None or (inner.has_floor and _fits_better(inner, chosen)):
            chosen = inner
    return chosen


def _fits_better(inner: ResponseSurface, outer: ResponseSurface) -> bool:
    """Chow's test that the points left out follow the same surface."""
    if (more := outer.freedom - inner.freedom) <= 0:
        return False
    excess = (outer.scatter**2 * outer.freedom - inner.scatter**2 * inner.freedom) / more
    return bool(special.fdtrc(more, inner.freedom, max(excess, 0) / inner.scatter**2) < _CLEARLY)


def _settled(points: Points, line: Array) -> ResponseSurface | None:
    for _ in range(_STEPS):
        if (valley := _regressed(points, line)) is None or valley.slopes[2] <= 0:
            return None
        line, before = _moved(valley, 0.5), line
        if np.abs(line - before).max() < 1e-4:
            return valley
    return None


def _moved(valley: ResponseSurface, most: float) -> Array:
    step = -valley.slopes[:2] / (2 * valley.slopes[2])
    moved: Array = valley.line + step * min(1, most / (np.abs(step).max() or 1))
    return moved


def _regressed(points: Points, line: Array, plain: bool = False) -> ResponseSurface | None:
    batch, count = points.batch, len(points.batch)
    d = points.rate - line[0] - line[1] * batch
    shape = [] if plain else [d**3] * (count >= _FOR_SKEW) + [d**2 * batch, batch**3] * (count >= _FOR_TWIST)
    own = np.column_stack([d, d * batch, d**2, np.ones(count), batch, batch**2, *shape])
    design = np.column_stack([own, points.others[:, : max(0, count // _PER_TERM - own.shape[1] + 2)]])
    rank = int(np.linalg.matrix_rank(design))
    if count < max(FEWEST, rank + 2) or rank < np.linalg.matrix_rank(design[:, 3:]) + 3:
        return None
    inverse = np.linalg.pinv(design, rcond=1e-10)
    coefficients = inverse @ points.value
    residuals, freedom = points.value - design @ coefficients, count - rank
    least = 1e-9 * (float(np.abs(points.value).max()) or 1)
    # Each point's error when it is left out of the fit (HC3), since a real objective is rougher on its walls. That
    # overstates the variance of a small sample, and the last factor takes about half of the excess away.
    errors = np.maximum(np.abs(residuals), least) / np.maximum(1 - np.einsum("ij,ji->i", design, inverse), 1e-3)
    covariance = (inverse[:3] * errors**2) @ inverse[:3].T * np.sqrt(freedom / count)
    scatter = max(float(np.linalg.norm(residuals)) / np.sqrt(freedom), least)
    return ResponseSurface(line, points, coefficients[:3], covariance, scatter, freedom)
