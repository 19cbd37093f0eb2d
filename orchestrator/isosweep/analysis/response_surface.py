"""Fits the objective over log batch and log learning rate, and finds the straight line along which it is best.

The objective is regressed on d, the log rate's distance from a candidate line, with a curve for the batch's own effect
and terms for the other parameters. At the true line the slopes on d and on d times log batch are 0, so the line is
moved until they are. Each correction is a slope over the curvature, and Fieller's theorem gives its interval.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

Array = NDArray[np.float64]
Interval = tuple[float, float]

CONFIDENCE = 0.9
MIN_POINTS = 8
"""The fewest points for a fit: there are six coefficients, and the scatter needs two degrees of freedom."""
_MIN_POINTS_FOR_SKEW = 10
"""The fewest points with which the objective may rise more steeply on one side of the best rate than on the other."""
_MIN_POINTS_FOR_VARYING_WIDTH = 30
"""The fewest points with which the range of good rates may widen or narrow with the batch."""
_POINTS_PER_TERM = 3
"""How many more points each term for another parameter needs."""

_WINDOWS = np.log([30, 10, 6, 4, 3, 2.2])
"""The distances from the line, in log rate, within which the fit is repeated. Far from the line, a real objective
levels off or blows up, so a narrower window is taken if it fits clearly better."""
_MIN_POINTS_IN_WINDOW = 16
_WINDOW_P_VALUE = 0.002

_MAX_ITERATIONS = 40
_MAX_STEP = 0.5
_TOLERANCE = 1e-4
_SMALLEST_LOSS = 1e-50
"""The size below which all losses count as equal, since the squares of their errors might round to 0."""


@dataclass(frozen=True)
class Points:
    """Holds the data for a fit, with a row for each trial."""

    log_batch: Array
    """The logarithm of each trial's batch, less the mean of those logarithms."""
    log_lr: Array
    loss: Array
    """The objective, with its sign set so that lower is better."""
    other_terms: Array
    """A column for each term of the other parameters, with the most useful first."""

    def __len__(self) -> int:
        return len(self.loss)

    def distance_from(self, line: Array) -> Array:
        """Return how far each point's log rate is above the line."""
        distance: Array = self.log_lr - line[0] - line[1] * self.log_batch
        return distance

    def near(self, line: Array, max_distance: float) -> "Points":
        """Return the points whose log rate is within `max_distance` of the line."""
        rows = np.abs(self.distance_from(line)) <= max_distance
        return Points(self.log_batch[rows], self.log_lr[rows], self.loss[rows], self.other_terms[rows])


@dataclass(frozen=True)
class ResponseSurface:
    """Holds a regression of the loss around a line. Its intervals are bounded only if it `has_minimum`."""

    line: Array
    """The log rate at the mean log batch, and the line's slope, which is the exponent of the batch."""
    points: Points
    slopes: Array
    """The coefficients of d, d times log batch, and d squared, where d is a point's distance above the line."""
    covariance: Array
    """The covariance matrix of `slopes`."""
    scatter: float
    """The standard deviation of the residuals."""
    degrees_of_freedom: int

    @property
    def has_minimum(self) -> bool:
        """Whether the loss is shown to rise on both sides of the line."""
        return bool(self.slopes[2] > self._t_quantile * np.sqrt(self.covariance[2, 2]))

    def exponent(self) -> tuple[float, Interval]:
        """Return the power of the batch to which the best rate is proportional, and its confidence interval."""
        return self._estimate(np.array([0.0, 1.0]))

    def best_log_lr(self, log_batch: float) -> tuple[float, Interval]:
        """Return the best log rate at a log batch that is measured from the mean, and its confidence interval."""
        return self._estimate(np.array([1.0, log_batch]))

    @property
    def _t_quantile(self) -> float:
        return float(special.stdtrit(self.degrees_of_freedom, (1 + CONFIDENCE) / 2))

    def _estimate(self, weights: Array) -> tuple[float, Interval]:
        """Return a weighted sum of the best line's two coefficients, and its interval by Fieller's theorem.

        The interval holds each correction r for which slope + 2 r curvature is not significantly far from 0. That
        condition is a quadratic in r, and the ends of the interval are its roots.
        """
        selector = np.array([[*weights, 0], [0, 0, 2]])
        ratio_terms = selector @ self.slopes  # The slope, and twice the curvature.
        quadratic = np.outer(ratio_terms, ratio_terms) - self._t_quantile**2 * selector @ self.covariance @ selector.T
        middle = -quadratic[0, 1] / quadratic[1, 1]
        half_width = np.sqrt(max(middle**2 - quadratic[0, 0] / quadratic[1, 1], 0))

        on_line = float(weights @ self.line)
        estimate = on_line - float(ratio_terms[0] / ratio_terms[1])
        return estimate, (on_line + float(middle - half_width), on_line + float(middle + half_width))


def fit_surface(points: Points) -> ResponseSurface | None:
    """Return the surface that fits the points best, or None if they do not determine one."""
    start = _starting_line(points)
    best = _fit_until_converged(points, start) or _regress(points, start, with_cubic_terms=False)
    for max_distance in _WINDOWS:
        line = best.line if best is not None and best.has_minimum else start
        window = points.near(line, max_distance)
        if len(window) < _MIN_POINTS_IN_WINDOW:
            continue
        narrower = _fit_until_converged(window, line)
        if narrower is None:
            continue
        if best is None or (narrower.has_minimum and _fits_better(narrower, best)):
            best = narrower
    return best


def _starting_line(points: Points) -> Array:
    """Return a first guess at the line. It comes from the ranks of the losses, which one wild value cannot mislead."""
    through_best_point = np.array([points.log_lr[points.loss.argmin()], 0.0])
    ranked = replace(points, loss=stats.rankdata(points.loss).astype(float))
    surface = _regress(ranked, through_best_point, with_cubic_terms=False)
    if surface is None or not surface.has_minimum:
        return through_best_point
    return _corrected_line(surface, max_step=np.inf)


def _fit_until_converged(points: Points, line: Array) -> ResponseSurface | None:
    """Regress and correct the line in turn until it stays put. Return None if it does not, or has no minimum."""
    for _ in range(_MAX_ITERATIONS):
        surface = _regress(points, line, with_cubic_terms=True)
        if surface is None or surface.slopes[2] <= 0:
            return None
        corrected = _corrected_line(surface, _MAX_STEP)
        if np.abs(corrected - line).max() < _TOLERANCE:
            return surface
        line = corrected
    return None


def _corrected_line(surface: ResponseSurface, max_step: float) -> Array:
    """Return the line moved towards the surface's minimum, by at most `max_step` in each coefficient."""
    step = -surface.slopes[:2] / (2 * surface.slopes[2])
    damping = min(1, max_step / (np.abs(step).max() or 1))
    corrected: Array = surface.line + step * damping
    return corrected


def _fits_better(narrower: ResponseSurface, wider: ResponseSurface) -> bool:
    """Return whether Chow's test finds that the points outside the narrower window follow another surface."""
    extra_freedom = wider.degrees_of_freedom - narrower.degrees_of_freedom
    if extra_freedom <= 0:
        return False
    wider_squares = wider.scatter**2 * wider.degrees_of_freedom
    narrower_squares = narrower.scatter**2 * narrower.degrees_of_freedom
    extra_variance = max((wider_squares - narrower_squares) / extra_freedom, 0)
    p_value = special.fdtrc(extra_freedom, narrower.degrees_of_freedom, extra_variance / narrower.scatter**2)
    return bool(p_value < _WINDOW_P_VALUE)


def _regress(points: Points, line: Array, *, with_cubic_terms: bool) -> ResponseSurface | None:
    """Fit the loss around a line by least squares. Return None if the points do not determine the three slopes."""
    count = len(points)
    design = _design_matrix(points, line, with_cubic_terms)
    rank = int(np.linalg.matrix_rank(design))
    if count < max(MIN_POINTS, rank + 2) or rank < np.linalg.matrix_rank(design[:, 3:]) + 3:
        return None
    inverse = np.linalg.pinv(design, rcond=1e-10)
    coefficients = inverse @ points.loss
    residuals = points.loss - design @ coefficients
    degrees_of_freedom = count - rank
    min_error = 1e-9 * max(float(np.abs(points.loss).max()), _SMALLEST_LOSS)

    # The covariance comes from each point's error when it is left out of the fit (HC3), since a real objective is
    # rougher far from its minimum. That overstates the variance of a small sample, and the last factor takes about
    # half of the excess away.
    leverage = np.einsum("ij,ji->i", design, inverse)
    errors = np.maximum(np.abs(residuals), min_error) / np.maximum(1 - leverage, 1e-3)
    covariance = (inverse[:3] * errors**2) @ inverse[:3].T * np.sqrt(degrees_of_freedom / count)
    scatter = max(float(np.linalg.norm(residuals)) / np.sqrt(degrees_of_freedom), min_error)
    return ResponseSurface(line, points, coefficients[:3], covariance, scatter, degrees_of_freedom)


def _design_matrix(points: Points, line: Array, with_cubic_terms: bool) -> Array:
    """Return as many regression columns as the points can support. The first three are those of `slopes`."""
    count = len(points)
    log_batch = points.log_batch
    distance = points.distance_from(line)
    columns = [distance, distance * log_batch, distance**2, np.ones(count), log_batch, log_batch**2]
    if with_cubic_terms and count >= _MIN_POINTS_FOR_SKEW:
        columns.append(distance**3)
    if with_cubic_terms and count >= _MIN_POINTS_FOR_VARYING_WIDTH:
        columns += [distance**2 * log_batch, log_batch**3]
    spare_terms = max(0, count // _POINTS_PER_TERM - len(columns) + 2)
    return np.column_stack([*columns, points.other_terms[:, :spare_terms]])
