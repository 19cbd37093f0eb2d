"""Draws how the best batch and the best learning rate move with the budget."""

from collections.abc import Sequence

import numpy as np

from isosweep.analysis.budget_trend import BudgetTrend
from isosweep.analysis.page.plots import BLUE, GREY, RED, Figure, Trace, escape, make_figure, make_log_axis
from isosweep.analysis.response_surface import CONFIDENCE, Array, Interval

_REACH = 10
"""The trend is drawn out to this many times the longest budget."""
_POINTS = 25


def draw_trend(trend: BudgetTrend) -> Figure | None:
    """Draw a panel each for the batch and the rate, if it varied, with the trials, the trend and its interval."""
    budgets = np.geomspace(trend.budgets.min(), _REACH * trend.budgets.max(), _POINTS).tolist()
    answers = [trend.recommend(budget) for budget in budgets]
    params = trend.params
    batches = [(answer.batch, answer.batch_interval) for answer in answers if answer.batch and answer.batch_interval]
    lrs = [(answer.lr, answer.lr_interval) for answer in answers if answer.lr and answer.lr_interval]
    panels = [(params.batch_name, trend.batches, batches), (params.lr_name, trend.lrs, lrs)]
    panels = [panel for panel in panels if panel[2]]
    if not panels:
        return None

    x_title = f"budget, in {params.budget_unit}" if params.sweep.recipe else escape(params.budget_name)
    traces = []
    axes = {}
    for index, (name, tried, estimates) in enumerate(panels):
        suffix = str(index + 1) if index else ""
        for trace in _panel_traces(trend, tried, budgets, estimates):
            is_in_legend = index == 0 and "name" in trace
            traces.append(trace | {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}", "showlegend": is_in_legend})
        ends = [end for _, interval in estimates for end in interval]
        axes[f"xaxis{suffix}"] = make_log_axis(x_title, budgets) | {"tickvals": None, "ticktext": None, "dtick": "D2"}
        axes[f"yaxis{suffix}"] = make_log_axis(escape(name), [*tried.tolist(), *ends])
    grid = {"rows": 1, "columns": len(panels), "pattern": "independent", "xgap": 0.25}
    return make_figure(traces, axes.pop("xaxis"), axes.pop("yaxis"), height=340, showlegend=True, grid=grid, **axes)


def _panel_traces(
    trend: BudgetTrend, tried: Array, budgets: list[float], estimates: Sequence[tuple[float, Interval]]
) -> list[Trace]:
    lows, highs = zip(*(interval for _, interval in estimates), strict=True)
    edge = {"x": budgets, "mode": "lines", "line": {"width": 0}, "hoverinfo": "skip"}
    band = {"fill": "tonexty", "fillcolor": "rgba(38, 103, 181, 0.18)", "name": f"{CONFIDENCE:.0%} interval"}
    line = {
        "x": budgets,
        "y": [best for best, _ in estimates],
        "mode": "lines",
        "line": {"color": BLUE},
        "name": "fitted best",
        "hovertext": [f"{best:.3g} ({low:.3g} to {high:.3g})" for best, (low, high) in estimates],
    }
    marks = {"mode": "markers", "hoverinfo": "x+y"}
    trials = {"x": trend.budgets.tolist(), "y": tried.tolist(), "marker": {"color": GREY, "size": 5}, "name": "trials"}
    winners = {
        "x": trend.budgets[trend.is_winner].tolist(),
        "y": tried[trend.is_winner].tolist(),
        "marker": {"color": RED, "size": 11, "symbol": "star"},
        "name": "best of its budget",
    }
    return [edge | {"y": lows}, edge | band | {"y": highs}, line, marks | trials, marks | winners]
