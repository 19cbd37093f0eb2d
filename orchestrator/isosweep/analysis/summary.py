"""Says which trial is best and for what budget, which parameters matter, and what the sweep cost."""

import math
import shlex
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import optuna
from optuna.importance import PedAnovaImportanceEvaluator

from isosweep.analysis.budget_names import Length, lengths_set
from isosweep.analysis.budget_trend import BudgetTrend, fit_trend
from isosweep.analysis.formatting import format_count, format_duration, format_number
from isosweep.analysis.params import BatchAndLrParams, varied_params
from isosweep.analysis.recommend import RULE_EXPONENTS, InconclusiveFitError, LrPowerLaw, fit_power_law
from isosweep.analysis.response_surface import CONFIDENCE
from isosweep.analysis.wording import RULE_NAMES
from isosweep.protocol.operator_api import SweepHistory
from isosweep.protocol.records import TrialRecord, TrialWithCurve
from isosweep.search.study import Space
from isosweep.sweepfile.fields import is_number
from isosweep.sweepfile.parameters import Parameter
from isosweep.sweepfile.schema import GUIDED_METHODS, Sweep

MIN_TRIALS_FOR_IMPORTANCE = 6
_TOP_QUANTILE = 0.25
"""The share of the trials that count as the best. A parameter is important if it sets them apart from the rest."""
_LONGER_RUN = 4
"""The report gives the advice for this many times the longest budget."""
_EDGE_SHARE = 0.1
"""The share of a range, at each end, that counts as its edge."""


def rank_trials(sweep: Sweep, trials: Sequence[TrialWithCurve]) -> list[TrialWithCurve]:
    """Return the trials that have a result, with the best first.

    Complete ones are ordered by value. Pruned ones follow, ordered by how far they got and then by value. The trials
    must be of one rung.
    """
    sign = sweep.objective.sign

    def sort_key(trial: TrialWithCurve) -> tuple[float, float]:
        progress = math.inf if trial.state == "complete" else len(trial.curve)
        return -progress, sign * (trial.value or 0)

    scored = [trial for trial in trials if trial.state in ("complete", "pruned") and trial.value is not None]
    return sorted(scored, key=sort_key)


def on_rung(history: SweepHistory, rung: float | None) -> SweepHistory:
    """Return the history with only the search's trials of that rung, which is None without a ladder."""
    trials = [trial for trial in history.trials if trial.budget == rung and trial.repeat_of is None]
    return history.model_copy(update={"trials": trials})


def describe_budget(
    best: TrialRecord, params: BatchAndLrParams, trainer_limits: Mapping[str, float] | None = None
) -> str | None:
    """Return the best trial's budget as the user has set it, or None if only the script knows how long it trains.

    `trainer_limits` are those that the script has given its trainer, which count if the sweep file sets none.
    """
    budget = params.budget_of(best)
    if params.sweep.recipe:
        return params.describe_budget(budget) if budget else None
    lengths = lengths_set(params.sweep, best.params)
    if budget and params.budget_name and params.budget_name not in [length.name for length in lengths]:
        lengths = [Length(params.budget_name, budget)]
    lengths = lengths or [Length(name, amount) for name, amount in (trainer_limits or {}).items()]
    return " or ".join(map(str, lengths)) or None


def describe_trend(history: SweepHistory, params: BatchAndLrParams) -> tuple[BudgetTrend | None, str | None]:
    """Fit how the best batch and rate move with the budget, and return the trend with a sentence about it."""
    if params.batch_name is None or params.lr_name is None:
        return None, None
    if len({params.budget_of(trial) for trial in history.trials}) < 2 and not history.sweep.ladder:
        return None, "A longer run may want another batch and rate. Only a sweep over several budgets can show that."
    try:
        trend = fit_trend(params, history.trials, wanted_budget=None)
    except InconclusiveFitError as error:
        return None, f"The trials cannot tell how the best batch and rate move with the budget. {error}"
    answer = trend.recommend(_LONGER_RUN * float(trend.budgets.max()))
    settings = f"{params.batch_name} {answer.batch:g} and {params.lr_name} {answer.lr:.3g}"
    return trend, (
        f"For {params.describe_budget(answer.budget)}, the trend gives {settings}. "
        "`sweep recommend --budget U` gives them for any other."
    )


def edge_warnings(sweep: Sweep, best: TrialRecord, trials: Sequence[TrialRecord]) -> Iterator[str]:
    """Say which ranges to widen, and how a sweep with wider ones can start from this one's trials."""
    advice = list(_ranges_to_widen(sweep, best, trials))
    yield from advice
    if advice and sweep.method in GUIDED_METHODS:
        command = f"sweep launch FILE --from {shlex.quote(sweep.name)}"
        yield f"To go on from these trials, edit the sweep file and run: {command}"


def _ranges_to_widen(sweep: Sweep, best: TrialRecord, trials: Sequence[TrialRecord]) -> Iterator[str]:
    """Say which way to widen each parameter whose best value beat other values, and is at an end of its range."""
    compared = varied_params([trial for trial in trials if trial.value is not None])
    for name, value in best.params.items():
        if not is_number(value) or name not in compared or name == "seed":
            continue
        parameter = sweep.parameters[name]
        edge = _find_edge(parameter, value, is_grid=sweep.method == "grid")
        if edge is None:
            continue
        if edge == "upper":
            advice = "upwards: add larger values" if parameter.values else "upwards: raise its max"
        else:
            advice = "downwards: add smaller values" if parameter.values else "downwards: lower its min"
        yield f"The best {name}, {format_number(value)}, is at the {edge} edge of its range. Widen it {advice}."


def describe_scaling(params: BatchAndLrParams, trials: Sequence[TrialRecord]) -> tuple[LrPowerLaw | None, str | None]:
    """Fit how the best rate moves with the batch, and return the law with a sentence about it.

    If the fit is inconclusive, the law is None and the sentence says why. Both are None if the sweep lacks a batch or
    a learning rate.
    """
    if params.batch_name is None or params.lr_name is None:
        return None, None
    try:
        law = fit_power_law(params, trials)
    except InconclusiveFitError as error:
        return None, f"The trials cannot tell how the best rate moves with the batch. {error}"

    exponent, (low, high) = law.surface.exponent()
    fitting = [RULE_NAMES[name] for name, power in RULE_EXPONENTS.items() if low <= power <= high]
    rules = f"the {fitting[0]}" if fitting else "neither the linear nor the square-root rule"
    if len(fitting) == len(RULE_EXPONENTS):
        rules = "both rules"
    interval = f"{CONFIDENCE:.0%} interval {low:.2f} to {high:.2f}"
    return law, f"The best rate goes as the batch to the power {exponent:.2f} ({interval}), which fits {rules}."


def describe_caveats(history: SweepHistory) -> Iterator[str]:
    """Give further sentences on how far to trust the best trial. The history must be that of its rung."""
    best = history.status.best
    if best is None:
        return
    first = rank_trials(history.sweep, history.trials)[:1]
    if history.status.leaders and first and first[0].number != best.number:
        yield f"On their first seed, trial {first[0].number} had looked best."
    if "seed" not in history.sweep.varied_parameters and history.sweep.recipe and not history.status.leaders:
        yield "Every trial had the same seed."
    if best.noise_scale is not None:
        noise_scale = float(f"{min(best.noise_scale, 1e308):.2g}")  # Rounding up must not overflow.
        yield f"The best trial's gradient noise scale, about the largest useful batch, was {noise_scale:g}."


def describe_costs(history: SweepHistory) -> Iterator[str]:
    """Give sentences on the trials and the device time that the sweep took, and on what pruning saved."""
    status = history.status
    trial_count = format_count(len(history.trials), "trial")
    by_state = ", ".join(f"{count:,} {state}" for state, count in status.counts.items() if count)
    yield f"{trial_count}: {by_state}." if by_state else f"{trial_count}."

    if history.attempts:
        last_end = max(attempt.ended_at or history.now for attempt in history.attempts)
        wall_time = format_duration(last_end - history.attempts[0].started_at)
        device_time = format_duration(status.device_hours * 3600)
        agents = format_count(len({attempt.agent for attempt in history.attempts}), "agent")
        yield f"{device_time} of device time on {agents}, over {wall_time}."

    if history.sweep.recipe and status.counts["pruned"]:
        scored = [trial for trial in history.trials if trial.state in ("complete", "pruned")]
        data_seen = sum(len(trial.curve) * (trial.budget or 1) for trial in scored)
        data_planned = history.sweep.training.validations * sum(trial.budget or 1 for trial in scored)
        yield f"Pruning saved {1 - data_seen / data_planned:.0%} of the training data."

    pauses = Counter(attempt.trial for attempt in history.attempts if attempt.ending == "paused")
    if pauses:
        yield f"The search paused {format_count(len(pauses), 'trial')}, {format_count(pauses.total(), 'time')} in all."
    attempts = Counter(attempt.trial for attempt in history.attempts)
    resumed = [trial for trial in history.trials if attempts[trial.number] > 1 + pauses[trial.number]]
    if resumed:
        succeeded = sum(trial.state in ("complete", "pruned") for trial in resumed)
        yield f"{format_count(len(resumed), 'trial')} had to be taken up again, and {succeeded} of those gave a result."


def param_importances(history: SweepHistory) -> dict[str, float]:
    """Return each parameter's share of importance by PED-ANOVA, largest first, or nothing if there is too little data.

    The method needs only the order of the trials, so pruned ones count too.
    """
    trials = rank_trials(history.sweep, history.trials)
    space = Space(history.sweep)
    names = [name for name in varied_params(trials) if _count_values(name, trials) > 1]
    if len(trials) < MIN_TRIALS_FOR_IMPORTANCE or len(names) < 2:
        return {}

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study()
    for rank, trial in enumerate(trials):
        params = space.point({name: trial.params[name] for name in names if name in trial.params})
        distributions = {name: space.searched[name] for name in params}
        study.add_trial(optuna.trial.create_trial(value=rank, params=params, distributions=distributions))
    with warnings.catch_warnings(action="ignore"):
        evaluator = PedAnovaImportanceEvaluator(target_quantile=_TOP_QUANTILE)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator, params=names)
    return {name: float(share) for name, share in shares.items()}


def _find_edge(parameter: Parameter, value: float, is_grid: bool) -> Literal["upper", "lower"] | None:
    """Return the end of its range at which a value lies, if any. A range that starts at 0 cannot be widened there."""
    choices: Sequence[Any] | None = parameter.grid() if is_grid else parameter.choices
    if choices is not None:
        numbers = [choice for choice in choices if is_number(choice)]
        if len(numbers) < 2:
            return None
        is_at_top = value == max(numbers)
        is_at_bottom = value == min(numbers) and value != 0
    elif parameter.is_bounded:
        low, high = parameter.extremes
        scale = math.log if parameter.is_log and low > 0 else float
        width = scale(high) - scale(low)
        if width == 0:
            return None
        position = (scale(value) - scale(low)) / width
        is_at_top = position >= 1 - _EDGE_SHARE
        is_at_bottom = position <= _EDGE_SHARE and low != 0
    else:
        return None
    if is_at_top == is_at_bottom:
        return None
    return "upper" if is_at_top else "lower"


def _count_values(name: str, trials: Sequence[TrialRecord]) -> int:
    """Return how many values a parameter takes among the trials that have it. A conditional one is not in all."""
    return len({repr(trial.params[name]) for trial in trials if name in trial.params})
