"""Runs the analyses that a sweep's page shows."""

from dataclasses import dataclass

from isosweep.analysis import summary
from isosweep.analysis.budget_trend import BudgetTrend
from isosweep.analysis.lead import Lead, judge_lead, judge_leaders
from isosweep.analysis.params import BatchAndLrParams, varied_params
from isosweep.analysis.recommend import LrPowerLaw
from isosweep.protocol.operator_api import SweepHistory
from isosweep.protocol.records import TrialWithCurve
from isosweep.storage.leaders import rank_complete

_STATE_ORDER = ("complete", "running", "paused", "pruned", "failed", "queued", "cancelled")


@dataclass(frozen=True)
class Findings:
    """Holds a sweep's history, and what has been worked out from it."""

    history: SweepHistory
    params: BatchAndLrParams
    best_rung: SweepHistory
    """The history with only the trials that compare with the best one."""
    ranked: list[TrialWithCurve]
    """All of the trials, with the best first."""
    lead: Lead | None
    law: LrPowerLaw | None
    trend: BudgetTrend | None
    fit_sentences: list[str]
    """What `law` and `trend` say, or why there is none."""
    importances: dict[str, float]
    param_names: list[str]
    """The batch and the rate, and then the other parameters that vary, with the most important first."""


def analyse(history: SweepHistory, params: BatchAndLrParams) -> Findings:
    """Return the findings for a sweep, which need have no result yet."""
    sweep = history.sweep
    best = history.status.best
    lowest_rung = summary.on_rung(history, min(sweep.ladder, default=None))
    best_rung = summary.on_rung(history, best.budget) if best else lowest_rung
    law, scaling_sentence = (None, None) if sweep.ladder else summary.describe_scaling(params, best_rung.trials)
    trend, trend_sentence = summary.describe_trend(history, params)
    importances = summary.param_importances(lowest_rung)
    batch_and_lr = filter(None, [params.batch_name, params.lr_name])
    return Findings(
        history=history,
        params=params,
        best_rung=best_rung,
        ranked=_rank_all(history),
        lead=_judge(best_rung, law),
        law=law,
        trend=trend,
        fit_sentences=list(filter(None, [scaling_sentence, trend_sentence])),
        importances=importances,
        param_names=list(dict.fromkeys([*batch_and_lr, *importances, *varied_params(history.trials)])),
    )


def _judge(best_rung: SweepHistory, law: LrPowerLaw | None) -> Lead | None:
    sweep = best_rung.sweep
    if best_rung.status.leaders:
        return judge_leaders(sweep, best_rung.status.leaders)
    complete = rank_complete(best_rung.trials, sweep.objective.sign)
    return judge_lead(sweep, complete, law) if complete else None


def _rank_all(history: SweepHistory) -> list[TrialWithCurve]:
    """Order the trials by state, by rung, by how far they got and by value. The leaders come first."""
    sign = history.sweep.objective.sign
    places = {leader.trial: place for place, leader in enumerate(history.status.leaders)}

    def sort_key(trial: TrialWithCurve) -> tuple[float, ...]:
        return (
            places.get(trial.number, len(places)),
            _STATE_ORDER.index(trial.state),
            trial.value is None,
            trial.repeat_of is not None,
            -(trial.budget or 0),
            0 if trial.state == "complete" else -len(trial.curve),
            sign * (trial.value or 0),
        )

    return sorted(history.trials, key=sort_key)
