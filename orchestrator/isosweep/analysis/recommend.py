"""How the best learning rate moves with the batch, and when the trials cannot tell.

Which of a sweep's parameters are the batch and the learning rate, and each trial's values of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
from pydantic import BaseModel

from isobatch.scaling import scale_lr
from isosweep.analysis import response_surface
from isosweep.analysis.response_surface import CONFIDENCE, FEWEST, Array, Interval, Points, ResponseSurface
from isosweep.errors import InputError, suggest
from isosweep.protocol.records import TrialRecord
from isosweep.sweepfile.schema import Sweep

_BATCH = ("notional_batch", "batch_size", "batchsize", "train_batch_size", "per_device_train_batch_size", "batch", "bs")
_RATE = ("lr", "learning_rate", "learningrate", "base_lr", "max_lr", "peak_lr", "init_lr")
RULES = {"linear": 1.0, "sqrt": 0.5}
FAR = 2
"""A batch is far outside the trials if it is more than this many times beyond them."""
_WIDEST = 2
"""An interval for the exponent that is wider than this says nothing."""
_MOST_LEVELS = 6


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def varied(trials: Sequence[TrialRecord]) -> list[str]:
    """The parameters that differ between the trials."""
    names = dict.fromkeys(name for trial in trials for name in trial.params)
    return [name for name in names if len({repr(trial.params.get(name)) for trial in trials}) > 1]


@dataclass(frozen=True)
class BatchAndLrParams:
    sweep: Sweep
    batch: str | None
    rate: str | None

    @classmethod
    def of(cls, sweep: Sweep, batch: str | None = None, rate: str | None = None) -> "BatchAndLrParams":
        for name in (batch, rate):
            if name is not None and name not in sweep.parameters:
                raise InputError(f"Sweep {sweep.name} has no parameter {name!r}. {suggest(name, sweep.parameters)}")
        batch, rate = batch or _usual(sweep, _BATCH), rate or _usual(sweep, _RATE)
        if batch is not None and batch == rate:
            raise InputError(
                f"{batch} cannot be both the batch and the rate. Give --batch-name and --lr-name two names."
            )
        return cls(sweep, batch, rate)

    @property
    def is_scaled(self) -> bool:
        return bool(self.sweep.recipe) and self.rate == "lr" and self.sweep.training.lr_scaling.rule != "none"

    def point(self, trial: TrialRecord) -> tuple[float, float] | None:
        """Its batch, and the rate that it trained with. None unless both are known, and above 0."""
        batch, rate = trial.params.get(self.batch or ""), trial.params.get(self.rate or "")
        if self.is_scaled:
            rate = trial.applied_lr or self._scaled(trial)
        return (batch, rate) if is_number(batch) and is_number(rate) and batch > 0 and rate > 0 else None

    def _scaled(self, trial: TrialRecord) -> float | None:
        """For a trial that has not said. A rule of the user's own is code, which is not run here."""
        scaling, params = self.sweep.training.lr_scaling, dict[str, Any](trial.params)
        if ":" in scaling.rule:
            return None
        return scale_lr(params["lr"], params["notional_batch"], scaling.reference_batch or 0, scaling.rule)


def _usual(sweep: Sweep, words: tuple[str, ...]) -> str | None:
    """One that is searched comes before one that is fixed."""
    last = {name: name.rpartition(".")[2].lower().replace("-", "_") for name in sweep.parameters}
    found = [name for name, word in last.items() if word in words]
    ranks = {name: (sweep.parameters[name].kind == "constant", words.index(last[name]), len(name)) for name in found}
    return min(found, key=ranks.__getitem__, default=None)


class InconclusiveFitError(Exception):
    """The message says why, and what would help."""


class ByRule(BaseModel):
    exponent: float
    lr: float
    """The rule, applied from the middle of the fit; with no fit, from the best trial."""
    agrees: bool | None
    """Whether its exponent is in the interval."""


class Recommendation(BaseModel):
    batch: float
    lr: float | None = None
    lr_interval: Interval | None = None
    exponent: float | None = None
    exponent_interval: Interval | None = None
    confidence: float = CONFIDENCE
    trials: int = 0
    """How many the fit rests on."""
    rules: dict[str, ByRule] = {}
    cannot_tell: str | None = None
    warnings: list[str] = []


@dataclass(frozen=True)
class LrPowerLaw:
    """The best rate as a power of the batch."""

    surface: ResponseSurface
    centre: float
    """The geometric mean of the batches."""

    @property
    def batches(self) -> Interval:
        logs = self.surface.points.batch
        return self.centre * math.exp(logs.min()), self.centre * math.exp(logs.max())

    def rate(self, batch: float) -> tuple[float, Interval]:
        best, (low, high) = self.surface.log_rate(math.log(batch / self.centre))
        return _exp(best), (_exp(low), _exp(high))


def _exp(value: float) -> float:
    return math.exp(min(max(value, -700), 700))


def placed(axes: BatchAndLrParams, trials: Sequence[TrialRecord]) -> list[tuple[TrialRecord, tuple[float, float]]]:
    """The complete trials, with their batch and rate. A pruned one's value is from less data, and does not compare."""
    complete = (trial for trial in trials if trial.state == "complete" and trial.value is not None)
    return [(trial, point) for trial in complete if (point := axes.point(trial))]


def fit_power_law(axes: BatchAndLrParams, trials: Sequence[TrialRecord]) -> LrPowerLaw:
    found = placed(axes, trials)
    pruned = sum(trial.state == "pruned" for trial in trials)
    more = "Run more trials" + ", or a sweep with no pruning" * bool(pruned)
    if axes.sweep.metric is None:
        raise InconclusiveFitError("The sweep has no metric, so no trial has a value. Add one to its file.")
    if trials and not any(map(axes.point, trials)):
        raise InconclusiveFitError(
            f"No trial has numbers above 0 for both {axes.batch} and {axes.rate}. Name two that do."
        )
    if trials and all(trial.state == "failed" for trial in trials):
        raise InconclusiveFitError("Every trial has failed. `sweep trials` says why.")
    if len(found) < FEWEST:
        left_out = f", and the {pruned} that were pruned do not compare with them" * bool(pruned)
        raise InconclusiveFitError(
            f"It takes {FEWEST} complete trials at the least. There are {len(found)}{left_out}. {more}."
        )
    batches, rates = np.log([point for _, point in found]).T
    if np.ptp(batches) < math.log(1.25):
        raise InconclusiveFitError(
            f"The complete trials have much the same {axes.batch}. Sweep it over a factor of 4 or more."
        )
    values = np.array([trial.value for trial, _ in found]) * axes.sweep.objective.sign
    fitted = response_surface.fit_surface(
        Points(batches - batches.mean(), rates, values, _others(axes, [trial for trial, _ in found]))
    )
    if fitted is None or not fitted.has_floor or not rates.min() < fitted.log_rate(0)[0] < rates.max():
        raise InconclusiveFitError(
            f"The results are not seen to worsen on both sides of a best rate. {_way(rates, values, more)}."
        )
    low, high = fitted.exponent()[1]
    if high - low > _WIDEST:
        raise InconclusiveFitError(
            f"The exponent could be anything from {low:.1f} to {high:.1f}. {more}, over more batches."
        )
    return LrPowerLaw(fitted, math.exp(batches.mean()))


def _way(rates: Array, values: Array, otherwise: str) -> str:
    place = (rates[values.argmin()] - rates.min()) / (np.ptp(rates) or math.nan)
    return "Try higher rates" if place > 0.85 else "Try lower rates" if place < 0.15 else otherwise


def _others(axes: BatchAndLrParams, trials: Sequence[TrialRecord]) -> Array:
    """Terms for the other parameters that vary: all first-order ones, then squares. Seeds are part of the scatter."""
    first: list[Any] = []
    squares: list[Any] = []
    for name in (name for name in varied(trials) if name not in (axes.batch, axes.rate, "seed")):
        column: list[Any] = [trial.params.get(name) for trial in trials]
        if all(map(is_number, column)):
            numbers = np.log(column) if min(column) > 0 and max(column) > 4 * min(column) else np.array(column, float)
            first.append(standard := (numbers - numbers.mean()) / (numbers.std() or 1))
            squares.append(standard**2)
        else:
            texts = np.array(list(map(repr, column)))
            first += [texts == level for level in np.unique(texts)[1:_MOST_LEVELS]]
    return np.array([*first, *squares], float).reshape(-1, len(trials)).T


def recommend(axes: BatchAndLrParams, trials: Sequence[TrialRecord], batch: float) -> Recommendation:
    try:
        law = fit_power_law(axes, trials)
    except InconclusiveFitError as reason:
        found, sign = placed(axes, trials), axes.sweep.objective.sign
        best = min(found, key=lambda each: sign * (each[0].value or 0), default=None)
        rules = _by_rule(*best[1], batch, None) if best else {}
        far = _if_far(batch, min(p[0] for _, p in found), max(p[0] for _, p in found)) if found else []
        return Recommendation(batch=batch, trials=len(found), rules=rules, cannot_tell=str(reason), warnings=far)
    (rate, rates), (exponent, exponents) = law.rate(batch), law.surface.exponent()
    rules = _by_rule(law.centre, law.rate(law.centre)[0], batch, exponents)
    warnings = _if_far(batch, *law.batches)
    if all(rule.agrees for rule in rules.values()):
        warnings.append("The trials cannot tell the linear rule from the square-root rule. More of them would.")
    if not warnings and not law.surface.points.rate.min() <= math.log(rate) <= law.surface.points.rate.max():
        warnings.append("No complete trial had a rate so far out. Try it before you rely on it.")
    return Recommendation(
        batch=batch,
        lr=rate,
        lr_interval=rates,
        exponent=exponent,
        exponent_interval=exponents,
        trials=len(law.surface.points.rate),
        rules=rules,
        warnings=warnings,
    )


def _by_rule(known: float, rate: float, batch: float, exponents: Interval | None) -> dict[str, ByRule]:
    return {
        name: ByRule(
            exponent=power,
            lr=_exp(math.log(rate) + power * math.log(batch / known)),
            agrees=None if exponents is None else exponents[0] <= power <= exponents[1],
        )
        for name, power in RULES.items()
    }


def _if_far(batch: float, least: float, most: float) -> list[str]:
    if least / FAR <= batch <= most * FAR:
        return []
    return [
        f"A batch of {batch:g} is far outside the trials, which go from {least:g} to {most:g}. This assumes that one "
        "power law holds all the way, and the best rate usually levels off at large batches. Check it with a trial."
    ]
