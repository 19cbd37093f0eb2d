"""How sure a sweep's best trial is, and what the sweep cost.

Which parameters the best trials have in common.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna.importance import PedAnovaImportanceEvaluator

from isosweep.analysis.recommend import (
    RULES,
    BatchAndLrParams,
    InconclusiveFitError,
    LrPowerLaw,
    fit_power_law,
    is_number,
    varied,
)
from isosweep.analysis.response_surface import CONFIDENCE
from isosweep.protocol.operator_api import AttemptRecord, SweepHistory
from isosweep.protocol.records import TrialRecord, TrialWithCurve
from isosweep.search.study import Space
from isosweep.sweepfile.parameters import Parameter
from isosweep.sweepfile.schema import Sweep

_EDGE = 0.1
"""The share of a range, at each end, that counts as its edge."""
FEWEST = 6
_LEADERS = 0.25


def number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def unit_for(seconds: float) -> tuple[str, int]:
    return ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)


def duration(seconds: float) -> str:
    unit, size = unit_for(seconds)
    return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"


def ranked(sweep: Sweep, trials: Sequence[TrialWithCurve]) -> list[TrialWithCurve]:
    """The best first: complete trials by value, then pruned ones by how far they got and by value."""
    scored = [trial for trial in trials if trial.state in ("complete", "pruned") and trial.value is not None]
    sign = sweep.objective.sign
    return sorted(scored, key=lambda t: (-math.inf if t.state == "complete" else -len(t.curve), sign * (t.value or 0)))


def edges(sweep: Sweep, best: TrialRecord, trials: Sequence[TrialRecord]) -> Iterator[str]:
    """For each parameter whose best value beat others, and is at an end of its range, which way to widen that."""
    compared = varied([trial for trial in trials if trial.value is not None])
    for name, value in best.params.items():
        parameter = sweep.parameters[name]
        if (
            is_number(value)
            and name in compared
            and name != "seed"
            and (side := _side(parameter, value, sweep.method == "grid"))
        ):
            end, way = ("upper", "upwards") if side > 0 else ("lower", "downwards")
            listed = ("add smaller values", "add larger values")[side > 0]
            fix = listed if parameter.values else ("lower its min", "raise its max")[side > 0]
            yield f"The best {name}, {number(value)}, is at the {end} edge of its range. Widen it {way}: {fix}."


def _side(parameter: Parameter, value: float, on_grid: bool) -> int:
    """1 at the top, -1 at the bottom, and otherwise 0. A range that ends at 0 cannot be widened there."""
    listed: Sequence[Any] | None = parameter.grid() if on_grid else parameter.choices
    if listed is not None:
        numbers = [each for each in listed if is_number(each)]
        return 0 if len(numbers) < 2 else (value == max(numbers)) - (value == min(numbers) != 0)
    if not parameter.is_bounded:
        return 0
    low, high = parameter.extremes
    scale = math.log if parameter.is_log and low > 0 else float
    place = (scale(value) - scale(low)) / (scale(high) - scale(low) or math.nan)
    return (place >= 1 - _EDGE) - (place <= _EDGE and low != 0)


def fitted(axes: BatchAndLrParams, trials: Sequence[TrialRecord]) -> tuple[LrPowerLaw | None, str | None]:
    """The law, and a sentence about it or about why there is none. Neither, if the sweep is not of batch and rate."""
    if axes.batch is None or axes.rate is None:
        return None, None
    try:
        law = fit_power_law(axes, trials)
    except InconclusiveFitError as reason:
        return None, f"The trials cannot tell how the best rate moves with the batch. {reason}"
    exponent, (low, high) = law.surface.exponent()
    fits = [name.replace("sqrt", "square-root") for name, power in RULES.items() if low <= power <= high]
    verdict = ("fits neither the linear nor the square-root rule", f"fits the {''.join(fits)} rule", "fits both rules")
    return law, (
        f"The best rate goes as the batch to the power {exponent:.2f} ({CONFIDENCE:.0%} interval {low:.2f} to "
        f"{high:.2f}), which {verdict[len(fits)]}."
    )


def certainty(chronicle: SweepHistory, law: LrPowerLaw | None) -> Iterator[str]:
    complete = [trial for trial in ranked(chronicle.sweep, chronicle.trials) if trial.state == "complete"]
    if not complete:
        return
    best, values = complete[0], [trial.value or 0 for trial in complete]
    if len(complete) == 1:
        yield "It is the only trial that completed."
    else:
        gap, near = abs(values[1] - values[0]), sum(abs(v - values[0]) <= abs(values[0]) / 100 for v in values[1:])
        share = f" ({gap / abs(values[0]):.1%})" if values[0] else ""
        yield (
            f"Trial {complete[1].number} is next, {number(float(gap))}{share} behind. Of the other "
            f"{counted(len(complete) - 1, 'complete trial')}, {near or 'none'} came within 1%."
        )
        if law is not None:
            is_clear = gap > 2 * math.sqrt(2) * law.surface.scatter
            verdict = "so that lead is clear" if is_clear else "so that lead may be chance"
            yield f"Results scatter by {law.surface.scatter:.2g} around a smooth fit, {verdict}."
    if "seed" not in best.params and chronicle.sweep.recipe:
        yield "Every trial had the same seed."
    if best.noise_scale is not None:
        yield f"Its gradient noise scale, about the largest useful batch, was {float(f'{best.noise_scale:.2g}'):g}."


def is_fault(attempt: AttemptRecord) -> bool:
    return attempt.ending in ("failed", "expired", "released")


def costs(chronicle: SweepHistory) -> Iterator[str]:
    status, attempts = chronicle.status, chronicle.attempts
    states = ", ".join(f"{count:,} {state}" for state, count in status.counts.items() if count)
    yield f"{counted(len(chronicle.trials), 'trial')}{f': {states}' * bool(states)}."
    if attempts:
        wall = max(each.ended_at or chronicle.now for each in attempts) - attempts[0].started_at
        agents = counted(len({each.agent for each in attempts}), "agent")
        yield f"{duration(status.device_hours * 3600)} of device time on {agents}, over {duration(wall)}."
    if chronicle.sweep.recipe and status.counts["pruned"]:
        ended, whole = ranked(chronicle.sweep, chronicle.trials), chronicle.sweep.training.validations
        saved = 1 - sum(len(trial.curve) for trial in ended) / (whole * len(ended))
        yield f"Pruning saved {saved:.0%} of the training data."
    if again := [trial for trial in chronicle.trials if trial.attempts > 1]:
        good = sum(trial.state in ("complete", "pruned") for trial in again)
        yield f"{counted(len(again), 'trial')} had to be taken up again, and {good} of those gave a result."


def importances(chronicle: SweepHistory) -> dict[str, float]:
    """PED-ANOVA's shares, the largest first. It needs only the trials' order, so pruned ones count too."""
    trials, space = ranked(chronicle.sweep, chronicle.trials), Space(chronicle.sweep)
    names = [name for name in varied(trials) if len({repr(t.params[name]) for t in trials if name in t.params}) > 1]
    if len(trials) < FEWEST or len(names) < 2:
        return {}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study()
    for rank, trial in enumerate(trials):
        point = space.point({name: trial.params[name] for name in names if name in trial.params})
        ranges = {name: space.searched[name] for name in point}
        study.add_trial(optuna.trial.create_trial(value=rank, params=point, distributions=ranges))
    with warnings.catch_warnings(action="ignore"):
        evaluator = PedAnovaImportanceEvaluator(target_quantile=_LEADERS)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator, params=names)
    return {name: float(share) for name, share in shares.items()}
