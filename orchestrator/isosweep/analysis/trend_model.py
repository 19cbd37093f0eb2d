"""Models the loss over the batch, the learning rate and the budget, and draws from that model's posterior.

All three are logarithms, less their means. The best batch lies on a line in the budget, and the best rate on a plane
in the budget and the batch. The loss rises on both sides of each, and may do so more steeply on one. Each budget has a
level of its own, so only differences within a budget say where its best lies.

Three things make the fit robust. Errors have heavy tails. They grow with the distance from the best, where the shape is
least sure. And of a trial that diverged or did very badly, it uses only the fact that it was bad.
"""

from dataclasses import dataclass

import emcee
import numpy as np
from scipy import special

from isosweep.analysis.response_surface import Array

BAD_LOSS = 3.0
"""A trial is bad if it is this many times as far behind the best of its budget as the median trial is."""

_PRIORS = {
    "batch": (0.0, 1.2),
    "batch_by_budget": (0.5, 0.25),
    "lr": (0.0, 1.5),
    "lr_by_budget": (-0.1, 0.3),
    "lr_by_batch": (0.5, 0.3),
    "log_batch_curvature": (-1.0, 1.2),
    "log_lr_curvature": (-0.7, 1.2),
    "curvature_by_budget": (-0.2, 0.25),
    "batch_skew": (0.0, 0.4),
    "lr_skew": (0.2, 0.5),
    "log_noise": (-2.5, 1.2),
    "log_relative_noise": (-1.7, 0.5),
}
"""The mean and the standard deviation of each coefficient's normal prior.

Published scaling laws put the best batch near the square root of the budget, and the best rate near that of the batch.
They disagree on the rate's trend with the budget. These priors are wide enough for some tens of trials to overrule.
"""
_LEVEL_PRIOR = (0.0, 1.0)
_OTHER_TERM_PRIOR = (0.0, 0.5)
_ESTIMATE_ERROR = 0.5
"""The error of a pruned trial's estimated loss, as a share of how far behind it was."""

_WALKERS_PER_COEFFICIENT = 4
_STEPS = 1000
_THINNING = 10


@dataclass(frozen=True)
class Observations:
    """Holds the data for a fit, with a row for each trial."""

    log_batch: Array
    log_lr: Array
    log_budget: Array
    loss: Array
    """How far each trial was behind the best of its budget, in units of the median trial's distance."""
    is_estimate: Array
    """Whether each trial's loss is an estimate: 1 for a pruned trial, and else 0."""
    levels: Array
    """The columns whose weighted sum is the lowest loss at the trial's budget."""
    other_terms: Array
    """A column for each term of the other parameters."""


@dataclass(frozen=True)
class Posterior:
    """Holds draws of the coefficients in `_PRIORS`, by name. Each is a column, with a row for each draw."""

    draws: dict[str, Array]

    def best_log_batch(self, log_budget: Array | float) -> Array:
        """Return the best batch at those budgets, in each draw."""
        return self.draws["batch"] + self.draws["batch_by_budget"] * log_budget

    def best_log_lr(self, log_budget: Array | float, log_batch: Array | float) -> Array:
        """Return the best rate at those budgets and batches, in each draw."""
        return self.draws["lr"] + self.draws["lr_by_budget"] * log_budget + self.draws["lr_by_batch"] * log_batch


def sample_posterior(seen: Observations) -> Posterior:
    """Draw the coefficients by Markov chain Monte Carlo. The same observations always give the same draws."""
    priors = [*_PRIORS.values()]
    priors += [_LEVEL_PRIOR] * seen.levels.shape[1] + [_OTHER_TERM_PRIOR] * seen.other_terms.shape[1]
    means, deviations = np.array(priors).T

    def log_probability(coefficients: Array) -> Array:
        log_prior = -np.square((coefficients - means) / deviations).sum(axis=1) / 2
        with np.errstate(all="ignore"):
            total: Array = np.nan_to_num(log_prior + _log_likelihood(coefficients, seen), nan=-np.inf)
        return total

    random = np.random.RandomState(0)
    centre = means.copy()
    good = seen.loss <= np.quantile(seen.loss, 0.25)
    centre[list(_PRIORS).index("batch")] = seen.log_batch[good].mean()
    centre[list(_PRIORS).index("lr")] = seen.log_lr[good].mean()
    walkers = _WALKERS_PER_COEFFICIENT * len(means)
    start = centre + 0.1 * deviations * random.standard_normal((walkers, len(means)))

    sampler = emcee.EnsembleSampler(walkers, len(means), log_probability, moves=emcee.moves.DEMove(), vectorize=True)
    sampler.run_mcmc(emcee.State(start, random_state=random.get_state()), _STEPS)
    return _by_name(sampler.get_chain(discard=_STEPS // 2, thin=_THINNING, flat=True))


def _by_name(coefficients: Array) -> Posterior:
    return Posterior({name: coefficients[:, [index]] for index, name in enumerate(_PRIORS)})


def _log_likelihood(coefficients: Array, seen: Observations) -> Array:
    """Return the likelihood of each row of coefficients, with Student's t errors of two degrees of freedom."""
    model = _by_name(coefficients)
    named = model.draws
    level_weights, other_weights = np.split(coefficients[:, len(_PRIORS) :], [seen.levels.shape[1]], axis=1)

    batch_distance = (seen.log_batch - model.best_log_batch(seen.log_budget)) * seen.log_batch.any()
    lr_distance = (seen.log_lr - model.best_log_lr(seen.log_budget, seen.log_batch)) * seen.log_lr.any()
    batch_excess = np.exp(named["log_batch_curvature"]) * _skewed_square(batch_distance, named["batch_skew"])
    lr_excess = np.exp(named["log_lr_curvature"]) * _skewed_square(lr_distance, named["lr_skew"])
    excess = (batch_excess + lr_excess) * np.exp(named["curvature_by_budget"] * seen.log_budget)
    predicted = excess + level_weights @ seen.levels.T + other_weights @ seen.other_terms.T

    relative_noise = np.exp(named["log_relative_noise"]) + _ESTIMATE_ERROR * seen.is_estimate
    noise = np.hypot(np.exp(named["log_noise"]) * (1 + seen.is_estimate), relative_noise * excess)
    error = (np.minimum(seen.loss, BAD_LOSS) - predicted) / noise
    spread = np.sqrt(2 + np.square(error))
    density = 1 / (noise * spread**3)
    chance_of_worse = (1 - error / spread) / 2
    total: Array = np.log(np.where(seen.loss >= BAD_LOSS, chance_of_worse, density)).sum(axis=1)
    return total


def _skewed_square(distance: Array, skew: Array) -> Array:
    """Return a curve that is the square near 0. A skew above 0 makes it steeper on the right than on the left."""
    curve: Array = 2 * distance * (special.exprel(skew * distance) - 1) / skew
    return curve
