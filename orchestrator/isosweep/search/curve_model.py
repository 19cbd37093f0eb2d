"""Models all of a sweep's learning curves at once, with a Gaussian process over the parameters and the data seen.

A point is a row of coordinates in the unit cube, followed by a time: the logarithm of the share of its data that the
trial had seen, which is 0 at the end. A loss is the sum of three parts:

- A curve that all trials share.
- How the parameters move a trial off that curve: a smooth function of them, a bowl, and a part of each trial's own.
  All three change gradually with time, so a setting that starts behind can still be predicted to win.
- Noise.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from isosweep.search.unit_cube import Array

_PRIORS = {
    "smooth": (1.0, 1.0),
    "bowl": (0.3, 1.0),
    "own": (0.05, 1.0),
    "noise": (0.005, 1.0),
    "memory": (1.5, 0.5),
}
"""The median of each scalar's log-normal prior, and the standard deviation of its logarithm."""
_LENGTH_PRIOR = (0.5, 0.7)
"""A length scale's prior in two dimensions, as in `_PRIORS`. Its median grows as the root of the dimensions."""
_MAX_PRIOR_DEVIATIONS = 4
_MAX_FIT_ITERATIONS = 25
_JITTER = 1e-6
_SHARED_VARIANCE = 2
"""How far the curve that all trials share is expected to stray from a straight line."""


@dataclass(frozen=True)
class Points:
    """Holds some places on learning curves, one in each row."""

    positions: Array
    times: Array

    @classmethod
    def at_end(cls, positions: Array) -> "Points":
        """Return the ends of the curves at these positions."""
        return cls(positions, np.zeros(len(positions)))


@dataclass(frozen=True)
class Kernel:
    """Gives the prior covariance of losses. The first four fields are variances."""

    smooth: float
    bowl: float
    own: float
    noise: float
    memory: float
    """The length scale in time: how long a trial tends to keep its standing among the others."""
    lengths: Array
    """The length scale of each coordinate."""

    @classmethod
    def from_logarithms(cls, logarithms: Array) -> "Kernel":
        """Return the kernel whose fields have these logarithms, in order."""
        smooth, bowl, own, noise, memory, *lengths = np.exp(logarithms)
        return cls(smooth, bowl, own, noise, memory, np.array(lengths))

    def between(self, first: Points, second: Points) -> Array:
        """Return the covariance of each of the first points with each of the second, without noise."""
        return _Terms(self, first, second).total

    def variance_at_end(self, positions: Array) -> Array:
        """Return the variance of the last loss at each position, without noise."""
        centred = _centred(positions)
        bowl: Array = np.square(1 + np.square(centred).sum(axis=1))
        return self.smooth + self.bowl * bowl + self.own + 1 + _SHARED_VARIANCE


class _Terms:
    """Holds the factors of a covariance matrix, which its gradient needs again."""

    def __init__(self, kernel: Kernel, first: Points, second: Points) -> None:
        distances = cdist(first.positions / kernel.lengths, second.positions / kernel.lengths)
        self.scaled_distances = math.sqrt(5) * distances
        self.decay = np.exp(-self.scaled_distances)
        matern_5_2 = (1 + self.scaled_distances + np.square(self.scaled_distances) / 3) * self.decay
        self.smooth = kernel.smooth * matern_5_2
        self.bowl = kernel.bowl * np.square(1 + _centred(first.positions) @ _centred(second.positions).T)
        self.own = kernel.own * (distances == 0)
        self.over_parameters = self.smooth + self.bowl + self.own

        gaps = np.abs(np.subtract.outer(first.times, second.times))
        self.scaled_gaps = math.sqrt(3) * gaps / kernel.memory
        self.time_decay = np.exp(-self.scaled_gaps)
        self.over_time = (1 + self.scaled_gaps) * self.time_decay  # This is Matérn 3/2.

        shared_curve = 1 + np.outer(first.times, second.times) + _SHARED_VARIANCE * np.exp(-gaps)
        self.total: Array = self.over_parameters * self.over_time + shared_curve


class CurveModel:
    """Predicts the last losses of trials, given the losses that were seen. Those should have a variance of about 1."""

    def __init__(self, kernel: Kernel, seen: Points, losses: Array) -> None:
        self._kernel = kernel
        self._seen = seen
        covariance = kernel.between(seen, seen) + (kernel.noise + _JITTER) * np.eye(len(losses))
        self._factor = np.linalg.cholesky(covariance)
        self._whitened_losses = solve_triangular(self._factor, losses, lower=True)

    def predict(self, positions: Array) -> tuple[Array, Array]:
        """Return the mean and the standard deviation of the last loss at each position."""
        whitened = self._whitened_covariance(positions)
        variance = self._kernel.variance_at_end(positions) - np.square(whitened).sum(axis=0)
        return self._whitened_losses @ whitened, np.sqrt(np.maximum(variance, 0))

    def sample(self, positions: Array, count: int, rng: np.random.Generator) -> Array:
        """Return joint draws of the last losses at the positions, one draw in each row."""
        whitened = self._whitened_covariance(positions)
        ends = Points.at_end(positions)
        covariance = self._kernel.between(ends, ends) - whitened.T @ whitened + _JITTER * np.eye(len(positions))
        return rng.multivariate_normal(self._whitened_losses @ whitened, covariance, count, method="cholesky")

    def _whitened_covariance(self, positions: Array) -> Array:
        covariance = self._kernel.between(self._seen, Points.at_end(positions))
        whitened: Array = solve_triangular(self._factor, covariance, lower=True, check_finite=False)
        return whitened


class LossScale:
    """Standardises losses so that the model spends its effort on the low ones.

    A loss counts by how far it is above the lowest, in units of the median's distance. That is squashed below 1, so a
    trial that has blown up, or failed, is merely bad. No metric's unit, offset or sign matters.
    """

    def __init__(self, losses: Array) -> None:
        finite = losses[np.isfinite(losses)]
        self._lowest = finite.min()
        above = finite[finite > self._lowest] - self._lowest
        self._unit = np.median(above) if len(above) else 1
        squashed = self._squash(losses)
        self._mean = squashed.mean()
        self._deviation = squashed.std() or 1

    def __call__(self, losses: Array) -> Array:
        standardised: Array = (self._squash(losses) - self._mean) / self._deviation
        return standardised

    def _squash(self, losses: Array) -> Array:
        with np.errstate(over="ignore"):  # Infinitely many units, if the unit is tiny, are squashed to 1 too.
            squashed: Array = 1 - 1 / (1 + np.maximum(losses - self._lowest, 0) / self._unit)
        return squashed


def fit_kernel(seen: Points, losses: Array) -> Kernel:
    """Return the most probable kernel, given the losses and the priors."""
    dimensions = seen.positions.shape[1]
    median_length, length_deviation = _LENGTH_PRIOR
    length_prior = (median_length * math.sqrt(dimensions / 2), length_deviation)
    medians, deviations = np.array([*_PRIORS.values(), *[length_prior] * dimensions]).T

    def cost(standard_scores: Array) -> tuple[float, Array]:
        kernel = Kernel.from_logarithms(np.log(medians) + deviations * standard_scores)
        value, gradient = negative_log_likelihood(kernel, seen, losses)
        return value + np.square(standard_scores).sum() / 2, gradient * deviations + standard_scores

    bounds = [(-_MAX_PRIOR_DEVIATIONS, _MAX_PRIOR_DEVIATIONS)] * len(medians)
    options = {"maxiter": _MAX_FIT_ITERATIONS, "ftol": 1e-4}
    found = minimize(cost, np.zeros(len(medians)), jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return Kernel.from_logarithms(np.log(medians) + deviations * found.x)


def negative_log_likelihood(kernel: Kernel, seen: Points, losses: Array) -> tuple[float, Array]:
    """Return the losses' negative log likelihood, less a constant, and its gradient by the kernel's logarithms.

    The formulas are 5.8 and 5.9 of Rasmussen and Williams, Gaussian Processes for Machine Learning.
    """
    terms = _Terms(kernel, seen, seen)
    identity = np.eye(len(losses))
    factor = cho_factor(terms.total + (kernel.noise + _JITTER) * identity)
    inverse = cho_solve(factor, identity)
    weights = inverse @ losses
    value = losses @ weights / 2 + np.log(np.diag(factor[0])).sum()

    by_covariance = (inverse - np.outer(weights, weights)) / 2
    by_parameter_terms = by_covariance * terms.over_time
    gradient = [(by_parameter_terms * term).sum() for term in (terms.smooth, terms.bowl, terms.own)]
    gradient.append(kernel.noise * np.trace(by_covariance))
    time_slope = np.square(terms.scaled_gaps) * terms.time_decay
    gradient.append((by_covariance * terms.over_parameters * time_slope).sum())

    by_squared_offset = by_parameter_terms * kernel.smooth * 5 / 3 * (1 + terms.scaled_distances) * terms.decay
    scaled = seen.positions / kernel.lengths
    # For each coordinate x, this is the sum over all pairs of by_squared_offset[i, j] * (x[i] - x[j]) ** 2.
    by_lengths = 2 * (
        by_squared_offset.sum(axis=1) @ np.square(scaled) - (scaled * (by_squared_offset @ scaled)).sum(0)
    )
    return value, np.concatenate([gradient, by_lengths])


def _centred(positions: Array) -> Array:
    """Return positions around the cube's centre, scaled so that a corner is at the distance of one in a square."""
    centred: Array = (2 * positions - 1) * math.sqrt(2 / positions.shape[1])
    return centred
