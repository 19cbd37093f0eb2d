"""Recommends a batch and a learning rate for a budget, from how the best of them move between the trials' budgets."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from isosweep.analysis.params import BatchAndLrParams
from isosweep.analysis.recommend import InconclusiveFitError, LrEstimate, other_terms, require_results
from isosweep.analysis.response_surface import CONFIDENCE, MIN_POINTS, Array, Interval
from isosweep.analysis.trend_model import Observations, Posterior, sample_posterior
from isosweep.protocol.records import TrialWithCurve
from isosweep.search.final_values import final_values

_MAX_EXTRAPOLATION = 10
"""A budget gets a warning if it is more than this many times beyond those of the trials."""
_MIN_BUDGET_RATIO = 1.5
"""The smallest ratio between two budgets that can show a trend."""
_BEND = 0.1
"""Beyond the trials' budgets, a trend's exponent is allowed to change with this standard deviation."""
_MISFIT = 0.15
"""The standard deviation, as a logarithm, with which a real budget's best settings lie off any smooth trend."""
_MAX_LEVELS = 10
_MIN_TRIALS_PER_LEVEL = 2
_MAX_TRIALS = 400
_MAX_OTHER_TERMS = 8


class BudgetRecommendation(LrEstimate):
    """Holds the batch and the rate for a budget. Its fields are the keys of `sweep recommend --budget U --json`."""

    budget: float
    batch: int | float | None = None
    batch_interval: Interval | None = None
    """The batch's confidence interval, or None if the batch was given or was the same in all trials."""
    batch_exponent: float | None = None
    """The power of the budget to which the best batch is proportional."""
    lr_exponent: float | None = None
    """The power of the budget to which the best rate is proportional, at the best batch or at the given one."""


class _Result(NamedTuple):
    """Holds a trial's settings and its loss. The loss is infinite if it diverged."""

    trial: TrialWithCurve
    batch: float
    lr: float
    budget: float
    loss: float


@dataclass(frozen=True)
class BudgetTrend:
    """Gives the best batch and rate at any budget."""

    params: BatchAndLrParams
    posterior: Posterior
    batches: Array
    """The batch of each trial that the fit rests on."""
    lrs: Array
    budgets: Array
    is_winner: NDArray[np.bool_]
    """Whether each trial was the best of its budget."""

    def recommend(self, budget: float, batch: float | None = None) -> BudgetRecommendation:
        """Return the best batch and rate for a budget, or the best rate for that budget and `batch`."""
        answer = BudgetRecommendation(budget=budget, trials=len(self.budgets))
        draws = self.posterior.draws
        log_budget = math.log(budget) - math.log(geometric_mean(self.budgets))
        batch_bend, lr_bend = self._bends(budget)
        mean_batch = geometric_mean(self.batches)

        if batch is None and np.ptp(self.batches) > 0:
            log_batches = self.posterior.best_log_batch(log_budget) + batch_bend
            batch, answer.batch_interval = _summarise(log_batches, mean_batch)
            answer.batch_exponent = float(np.median(draws["batch_by_budget"]))
            answer.batch = self.params.rounded_batch(batch, self.batches)
        else:
            batch = batch or float(self.batches[0])
            answer.batch = int(batch) if batch % 1 == 0 else batch

        answer.lr = float(self.lrs[0])
        if np.ptp(self.lrs) > 0:
            log_batch = math.log(answer.batch) - math.log(mean_batch)
            log_lrs = self.posterior.best_log_lr(log_budget, log_batch) + lr_bend
            answer.lr, answer.lr_interval = _summarise(log_lrs, geometric_mean(self.lrs))
            lr_exponents = draws["lr_by_budget"] + draws["lr_by_batch"] * (answer.batch_exponent or 0)
            answer.lr_exponent = float(np.median(lr_exponents))
        return answer

    def warnings(self, answer: BudgetRecommendation) -> list[str]:
        """Return what the trials cannot show about an answer."""
        shortest, longest = self.budgets.min(), self.budgets.max()
        found = []
        if not shortest / _MAX_EXTRAPOLATION <= answer.budget <= longest * _MAX_EXTRAPOLATION:
            found.append(
                f"A budget of {answer.budget:g} is far beyond the trials, which go from {shortest:g} to {longest:g}. "
                "They cannot show whether the trend holds out there. Add a longer budget to the sweep."
            )
        at_longest = self.recommend(float(longest))
        names = (self.params.batch_name, self.params.lr_name)
        for name, tried, best in zip(names, (self.batches, self.lrs), (at_longest.batch, at_longest.lr), strict=True):
            if np.ptp(tried) == 0:
                found.append(f"Every trial had {name} {tried[0]:g}, so they cannot show what another would do.")
            elif best is not None and not tried.min() <= best <= tried.max():
                direction = "higher" if best > tried.max() else "lower"
                found.append(
                    f"At the longest budget, the best {name} seems to be {direction} than any that was tried, so this "
                    "is a guess. Widen its range."
                )
        if (
            answer.batch_interval is None
            and not self.batches.min() / 2 <= (answer.batch or 0) <= 2 * self.batches.max()
        ):
            found.append(f"A batch of {answer.batch:g} is far outside the trials. Check its rate with a trial.")
        return found

    def _bends(self, budget: float) -> tuple[Array, Array]:
        """Return draws of how far the batch and the rate leave their trends, which grows beyond the trials' budgets."""
        log_ratios = math.log(budget) - np.log(self.budgets)
        beyond = max(0, log_ratios.min(), -log_ratios.max())
        shape = (2, *self.posterior.draws["batch"].shape)
        batch_bend, lr_bend = np.random.default_rng(0).normal(0, math.hypot(_MISFIT, _BEND * beyond), shape)
        return batch_bend, lr_bend


def recommend_for_budget(
    params: BatchAndLrParams, trials: Sequence[TrialWithCurve], budget: float, batch: float | None = None
) -> BudgetRecommendation:
    """Return the best batch and rate for `budget`. If the trials cannot tell, the result says why."""
    try:
        trend = fit_trend(params, trials, budget)
    except InconclusiveFitError as error:
        return BudgetRecommendation(budget=budget, cannot_tell=str(error))
    answer = trend.recommend(budget, batch)
    answer.warnings = trend.warnings(answer)
    return answer


def fit_trend(params: BatchAndLrParams, trials: Sequence[TrialWithCurve], wanted_budget: float | None) -> BudgetTrend:
    """Fit how the best settings move with the budget. Raises `InconclusiveFitError` if the trials cannot tell.

    Trials of one budget are enough only if that is about the `wanted_budget`.
    """
    require_results(params, trials)
    results = _results(params, trials)
    scored = [result for result in results if math.isfinite(result.loss)]
    budgets = [result.budget for result in scored]
    if scored and max(budgets) < _MIN_BUDGET_RATIO * min(budgets):
        is_wanted = min(budgets) / _MIN_BUDGET_RATIO < (wanted_budget or 0) < max(budgets) * _MIN_BUDGET_RATIO
        if not is_wanted:
            raise InconclusiveFitError(_one_budget_message(params, max(budgets)))
    if len(scored) < MIN_POINTS:
        raise InconclusiveFitError(
            f"It takes {MIN_POINTS} trials with results at the least, and there are {len(scored)}. Run more trials."
        )
    seen = _observations(params, results)
    batches, lrs, all_budgets = np.array([(result.batch, result.lr, result.budget) for result in results], float).T
    return BudgetTrend(params, sample_posterior(seen), batches, lrs, all_budgets, is_winner=seen.loss == 0)


def _one_budget_message(params: BatchAndLrParams, budget: float) -> str:
    rungs = f"[{budget / 4:g}, {budget:g}, {budget * 4:g}]"
    if params.sweep.ladder:
        fix = "Wait for results on a second rung."
    elif params.budget_name is not None:
        fix = f"Sweep {params.budget_name} over several values, such as {rungs}."
    else:
        fix = f"Sweep a ladder, with `training: {{budget: {{{params.budget_unit}: {rungs}}}}}`."
    return f"Every result is for a budget of about {budget:g}, which cannot show what is best for another. {fix}"


def _results(params: BatchAndLrParams, trials: Sequence[TrialWithCurve]) -> list[_Result]:
    """Return what the complete, pruned and diverged trials show, with an even selection if there are very many."""
    by_budget = defaultdict(list)
    for trial in trials:
        if trial.repeat_of is None and (budget := params.budget_of(trial)):
            by_budget[budget].append(trial)
    results = []
    for budget, group in by_budget.items():
        losses = {number: value * params.sweep.objective.sign for number, value in final_values(group).items()}
        losses |= {trial.number: math.inf for trial in group if trial.state == "failed" and trial.cause == "diverged"}
        for trial in group:
            if trial.number in losses and (batch_and_lr := params.values_of(trial)):
                results.append(_Result(trial, *batch_and_lr, budget, losses[trial.number]))
    return results[:: math.ceil(len(results) / _MAX_TRIALS) or 1]


def _observations(params: BatchAndLrParams, results: Sequence[_Result]) -> Observations:
    log_batch, log_lr, log_budget = np.log([(result.batch, result.lr, result.budget) for result in results]).T
    log_batch, log_lr, log_budget = _centred(log_batch), _centred(log_lr), _centred(log_budget)
    levels, behind = _levels(log_budget, np.array([result.loss for result in results]))
    is_behind = np.isfinite(behind) & (behind > 0)
    if not is_behind.any():
        raise InconclusiveFitError("The trials of each budget all have the same value, so none is better.")
    trials = [result.trial for result in results]
    typical = np.median(behind[is_behind])
    return Observations(
        log_batch=log_batch,
        log_lr=log_lr,
        log_budget=log_budget,
        loss=np.minimum(behind, 1e6 * typical) / typical,
        is_estimate=np.array([trial.state == "pruned" for trial in trials], float),
        levels=levels,
        other_terms=other_terms(params, trials, left_out=[params.budget_name])[:, :_MAX_OTHER_TERMS],
    )


def _levels(log_budget: Array, losses: Array) -> tuple[Array, Array]:
    """Return the columns for each budget's own level, and how far each loss is above the lowest at its budget.

    If nearly every trial has a budget of its own, the level is a parabola in the budget instead.
    """
    distinct = np.unique(log_budget)
    is_finite = np.isfinite(losses)
    if len(distinct) <= min(_MAX_LEVELS, len(losses) / _MIN_TRIALS_PER_LEVEL):
        columns = log_budget[:, None] == distinct
        lowest = np.array([losses[column & is_finite].min(initial=losses[is_finite].max()) for column in columns.T])
        return columns.astype(float), losses - columns @ lowest
    line = stats.theilslopes(losses[is_finite], log_budget[is_finite])
    detrended = losses - line.slope * log_budget
    return np.vander(log_budget, 3), detrended - detrended.min()


def _centred(values: Array) -> Array:
    """Return the values less their mean, and exact zeros if they are all the same."""
    return values - values.mean() if np.ptp(values) > 0 else np.zeros_like(values)


def _summarise(logarithms: Array, unit: float) -> tuple[float, Interval]:
    """Return the median and the interval of draws that are logarithms of multiples of `unit`."""
    tail = (1 - CONFIDENCE) / 2
    low, middle, high = unit * np.exp(np.clip(np.quantile(logarithms, [tail, 0.5, 1 - tail]), -300, 300))
    return float(middle), (float(low), float(high))
