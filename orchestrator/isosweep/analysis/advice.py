"""Chooses between the two kinds of advice: a batch and a rate for a budget, and a rate for a batch."""

import math
from collections.abc import Sequence

from isosweep.analysis.budget_trend import BudgetRecommendation, recommend_for_budget
from isosweep.analysis.params import BatchAndLrParams
from isosweep.analysis.recommend import Recommendation, recommend_lr
from isosweep.errors import InputError
from isosweep.protocol.records import TrialWithCurve


def recommend(
    params: BatchAndLrParams, trials: Sequence[TrialWithCurve], budget: float | None, batch: float | None
) -> Recommendation | BudgetRecommendation:
    """Return the advice for that budget, that batch or both. On a ladder, the budget defaults to the top rung."""
    given = [amount for amount in (budget, batch) if amount is not None]
    if not given or not all(0 < amount < math.inf for amount in given):
        raise InputError("Say what to recommend for: a budget, a batch or both, each a number above 0.")
    budget = budget or max(params.sweep.ladder, default=None)
    params.require_names(with_budget=budget is not None)
    if budget is not None:
        return recommend_for_budget(params, trials, budget, batch)
    assert batch is not None
    return recommend_lr(params, trials, batch)
