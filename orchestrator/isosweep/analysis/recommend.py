"""Recommends a learning rate for a batch, from a power law that is fitted to a sweep's trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import numpy as np
from pydantic import BaseModel

from isosweep.analysis.params import BatchAndLr, BatchAndLrParams, varied_params
from isosweep.analysis.response_surface import (
    CONFIDENCE,
    MIN_POINTS,
    Array,
    Interval,
    Points,
    ResponseSurface,
    fit_surface,
)
from isosweep.protocol.records import TrialRecord
from isosweep.search.large_values import LARGEST_PLAIN_VALUE
from isosweep.sweepfile.fields import is_number

RULE_EXPONENTS = {"linear": 1.0, "sqrt": 0.5}
"""The usual scaling rules, each as the power of the batch by which it multiplies the rate."""
_MAX_EXTRAPOLATION = 2
"""A batch gets a warning if it is more than this many times beyond those of the trials."""
_MIN_BATCH_RATIO = 1.25
"""The largest batch of the trials must be at least this many times the smallest."""
_MAX_EXPONENT_WIDTH = 2
"""The widest confidence interval for the exponent that still counts as an answer."""
_MAX_CATEGORIES = 6
"""How many values of a categorical parameter the fit tells apart."""


class InconclusiveFitError(Exception):
    """The trials do not show how the best rate moves with the batch. The message says why, and what would help."""


class RuleEstimate(BaseModel):
    """Holds the rate that one of the usual scaling rules gives."""

    exponent: float
    lr: float
    """The rate that the rule gives, starting from the middle of the fit, or from the best trial if there is no fit."""
    agrees: bool | None
    """Whether the rule's exponent is in the fitted interval. None if there is no fit."""


class LrEstimate(BaseModel):
    """Holds what both kinds of recommendation have: a learning rate, and how far to trust it."""

    lr: float | None = None
    lr_interval: Interval | None = None
    confidence: float = CONFIDENCE
    trials: int = 0
    """How many trials the fit rests on."""
    cannot_tell: str | None = None
    """Why there is no fit, in which case the fitted values and their intervals are None."""
    warnings: list[str] = []


class Recommendation(LrEstimate):
    """Holds the learning rate for a batch. Its fields are the keys of `sweep recommend --json`."""

    batch: float
    exponent: float | None = None
    """The power of the batch to which the best rate is proportional."""
    exponent_interval: Interval | None = None
    rules: dict[str, RuleEstimate] = {}


@dataclass(frozen=True)
class LrPowerLaw:
    """Gives the best learning rate as a power of the batch."""

    surface: ResponseSurface
    mean_batch: float
    """The geometric mean of the trials' batches, from which the surface measures log batch."""
    loss_unit: float
    """The amount of the metric that is 1 on the surface."""

    @property
    def scatter(self) -> float:
        """The standard deviation of the metric around the fit."""
        return float(self.surface.scatter) * self.loss_unit

    @property
    def batch_range(self) -> Interval:
        """The smallest and the largest batch of the trials that the fit rests on."""
        log_batch = self.surface.points.log_batch
        return self.mean_batch * math.exp(log_batch.min()), self.mean_batch * math.exp(log_batch.max())

    def best_lr(self, batch: float) -> tuple[float, Interval]:
        """Return the best rate for a batch, and its confidence interval."""
        log_lr, (low, high) = self.surface.best_log_lr(math.log(batch) - math.log(self.mean_batch))
        return _safe_exp(log_lr), (_safe_exp(low), _safe_exp(high))


def recommend_lr(params: BatchAndLrParams, trials: Sequence[TrialRecord], batch: float) -> Recommendation:
    """Return the best learning rate for `batch`. If the trials cannot tell, the result says why."""
    try:
        law = fit_power_law(params, trials)
    except InconclusiveFitError as error:
        return _recommend_without_fit(params, trials, batch, reason=str(error))

    lr, lr_interval = law.best_lr(batch)
    exponent, exponent_interval = law.surface.exponent()
    middle_lr, _ = law.best_lr(law.mean_batch)
    rules = _apply_rules(BatchAndLr(law.mean_batch, middle_lr), batch, exponent_interval)

    warnings = _extrapolation_warnings(batch, *law.batch_range)
    if all(rule.agrees for rule in rules.values()):
        warnings.append("The trials cannot tell the linear rule from the square-root rule. More of them would.")
    tried_log_lr = law.surface.points.log_lr
    if not warnings and not tried_log_lr.min() <= math.log(lr) <= tried_log_lr.max():
        warnings.append("No complete trial had a rate so far out. Try it before you rely on it.")
    return Recommendation(
        batch=batch,
        lr=lr,
        lr_interval=lr_interval,
        exponent=exponent,
        exponent_interval=exponent_interval,
        trials=len(tried_log_lr),
        rules=rules,
        warnings=warnings,
    )


def fit_power_law(params: BatchAndLrParams, trials: Sequence[TrialRecord]) -> LrPowerLaw:
    """Fit the best learning rate as a power of the batch. Raises `InconclusiveFitError` if the trials cannot tell."""
    require_results(params, trials)
    usable, batches_and_lrs = _usable_trials(params, trials)
    pruned = sum(trial.state == "pruned" for trial in trials)
    run_more = "Run more trials, or a sweep with `method: qmc` and no pruning" if pruned else "Run more trials"
    if len(usable) < MIN_POINTS:
        left_out = f", and the {pruned} that were pruned do not compare with them" if pruned else ""
        raise InconclusiveFitError(
            f"It takes {MIN_POINTS} complete trials at the least. There are {len(usable)}{left_out}. {run_more}."
        )
    log_batch, log_lr = np.log(batches_and_lrs).T
    if np.ptp(log_batch) < math.log(_MIN_BATCH_RATIO):
        raise InconclusiveFitError(
            f"The complete trials have much the same {params.batch_name}. Sweep it over a factor of 4 or more."
        )

    loss, loss_unit = _in_typical_units([(trial.value or 0) * params.sweep.objective.sign for trial in usable])
    surface = fit_surface(Points(log_batch - log_batch.mean(), log_lr, loss, other_terms(params, usable)))
    if surface is None or not _has_minimum_within(surface, log_lr):
        advice = _lr_range_advice(log_lr, loss) or run_more
        raise InconclusiveFitError(f"The results are not seen to worsen on both sides of a best rate. {advice}.")
    _, (low, high) = surface.exponent()
    if high - low > _MAX_EXPONENT_WIDTH:
        raise InconclusiveFitError(
            f"The exponent could be anything from {low:.1f} to {high:.1f}. {run_more}, over more batches."
        )
    return LrPowerLaw(surface, math.exp(log_batch.mean()), loss_unit)


def _in_typical_units(losses: Sequence[float]) -> tuple[Array, float]:
    """Return the losses in units of their median size, and that unit. The fit can square them, however large."""
    unit = median_low([abs(loss) for loss in losses if loss] or [1.0])
    return np.clip([loss / unit for loss in losses], -LARGEST_PLAIN_VALUE, LARGEST_PLAIN_VALUE), unit


def require_results(params: BatchAndLrParams, trials: Sequence[TrialRecord]) -> None:
    """Raise `InconclusiveFitError` for the faults that running more trials would not mend."""
    if params.sweep.metric is None:
        raise InconclusiveFitError("The sweep has no metric, so no trial has a value. Add one to its file.")
    if trials and not any(params.values_of(trial) for trial in trials):
        raise InconclusiveFitError(
            f"No trial has numbers above 0 for both {params.batch_name} and {params.lr_name}. Name two that do."
        )
    if trials and all(trial.state == "failed" for trial in trials):
        raise InconclusiveFitError("Every trial has failed. `sweep trials` says why.")


def _usable_trials(
    params: BatchAndLrParams, trials: Sequence[TrialRecord]
) -> tuple[list[TrialRecord], list[BatchAndLr]]:
    """Return the complete trials that have a value, a batch and a rate, and then each one's batch and rate.

    A pruned trial's value comes from less data, so it does not compare.
    """
    usable = []
    batches_and_lrs = []
    for trial in trials:
        if trial.state != "complete" or trial.value is None or trial.repeat_of is not None:
            continue
        if batch_and_lr := params.values_of(trial):
            usable.append(trial)
            batches_and_lrs.append(batch_and_lr)
    return usable, batches_and_lrs


def other_terms(params: BatchAndLrParams, trials: Sequence[TrialRecord], left_out: Sequence[str | None] = ()) -> Array:
    """Return regression columns for the other parameters that vary: all first-order terms, and then the squares.

    The seed gets none, since its effect is part of the scatter. Nor do the names in `left_out`.
    """
    first_order: list[Any] = []
    squares: list[Any] = []
    for name in varied_params(trials):
        if name in (params.batch_name, params.lr_name, *left_out, "seed"):
            continue
        values: list[Any] = [trial.params.get(name) for trial in trials]
        if all(is_number(value) for value in values):
            is_log_scale = min(values) > 0 and max(values) > 4 * min(values)
            numbers = np.log(values) if is_log_scale else np.array(values, float)
            standardised = (numbers - numbers.mean()) / (numbers.std() or 1)
            first_order.append(standardised)
            squares.append(standardised**2)
        else:
            labels = np.array([repr(value) for value in values])
            first_order += [labels == category for category in np.unique(labels)[1:_MAX_CATEGORIES]]
    return np.array([*first_order, *squares], float).reshape(-1, len(trials)).T


def _has_minimum_within(surface: ResponseSurface, log_lr: Array) -> bool:
    """Return whether there is a best rate at the mean batch, and it lies between the rates that were tried."""
    if not surface.has_minimum:
        return False
    best_log_lr, _ = surface.best_log_lr(0)
    return bool(log_lr.min() < best_log_lr < log_lr.max())


def _lr_range_advice(log_lr: Array, loss: Array) -> str | None:
    """Return which way to move the range of rates, if the best trial is near one of its ends."""
    width = np.ptp(log_lr)
    if width == 0:
        return None
    position = (log_lr[loss.argmin()] - log_lr.min()) / width
    if position > 0.85:
        return "Try higher rates"
    if position < 0.15:
        return "Try lower rates"
    return None


def _recommend_without_fit(
    params: BatchAndLrParams, trials: Sequence[TrialRecord], batch: float, reason: str
) -> Recommendation:
    """Return no rate, but what the usual rules give when they are applied from the best trial."""
    usable, batches_and_lrs = _usable_trials(params, trials)
    if not usable:
        return Recommendation(batch=batch, cannot_tell=reason)
    losses = [params.sweep.objective.sign * (trial.value or 0) for trial in usable]
    best = batches_and_lrs[losses.index(min(losses))]
    batches = [batch_and_lr.batch for batch_and_lr in batches_and_lrs]
    return Recommendation(
        batch=batch,
        trials=len(usable),
        rules=_apply_rules(best, batch, exponent_interval=None),
        cannot_tell=reason,
        warnings=_extrapolation_warnings(batch, min(batches), max(batches)),
    )


def _apply_rules(reference: BatchAndLr, batch: float, exponent_interval: Interval | None) -> dict[str, RuleEstimate]:
    """Return the rate for `batch` by each of the usual rules, starting from the rate for a reference batch."""
    estimates = {}
    for name, exponent in RULE_EXPONENTS.items():
        lr = _safe_exp(math.log(reference.lr) + exponent * (math.log(batch) - math.log(reference.batch)))
        agrees = None if exponent_interval is None else exponent_interval[0] <= exponent <= exponent_interval[1]
        estimates[name] = RuleEstimate(exponent=exponent, lr=lr, agrees=agrees)
    return estimates


def _extrapolation_warnings(batch: float, smallest: float, largest: float) -> list[str]:
    """Return a warning if `batch` is far outside the trials' batches, which go from `smallest` to `largest`."""
    if smallest / _MAX_EXTRAPOLATION <= batch <= largest * _MAX_EXTRAPOLATION:
        return []
    return [
        f"A batch of {batch:g} is far outside the trials, which go from {smallest:g} to {largest:g}. This assumes that "
        "one power law holds all the way, and the best rate usually levels off at large batches. Check it with a trial."
    ]


def _safe_exp(value: float) -> float:
    """Return e to the power `value`, kept finite and above 0."""
    return math.exp(min(max(value, -700), 700))
