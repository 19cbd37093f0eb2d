"""Fills the template `report.html` with a sweep's summary and figures."""

import json
import secrets
import shlex
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from isosweep.analysis import summary
from isosweep.analysis.code_versions import describe_versions, differing_versions
from isosweep.analysis.contour_plot import draw_contours
from isosweep.analysis.formatting import format_number
from isosweep.analysis.package_versions import describe_package_differences
from isosweep.analysis.params import BatchAndLrParams, varied_params
from isosweep.analysis.plots import MAX_CURVES, draw_curves, draw_importances
from isosweep.analysis.timeline_plot import MAX_ATTEMPTS, draw_timeline
from isosweep.analysis.trend_plot import draw_trend
from isosweep.protocol.operator_api import SweepHistory
from isosweep.protocol.records import TrialRecord
from isosweep.storage.leaders import count_failures

_MAX_TABLE_ROWS = 10
_MAX_PARAM_COLUMNS = 6


def render_report(history: SweepHistory, params: BatchAndLrParams) -> str:
    """Return the report as one HTML page, which holds Plotly itself and so needs no network."""
    sweep = history.sweep
    trials = history.trials
    best = history.status.best
    best_rung = summary.on_rung(history, best.budget if best else min(sweep.ladder, default=None))
    lowest_rung = summary.on_rung(history, min(sweep.ladder, default=None))
    law, scaling_sentence = (None, None) if sweep.ladder else summary.describe_scaling(params, best_rung.trials)
    trend, trend_sentence = summary.describe_trend(history, params)
    importances = summary.param_importances(lowest_rung)
    param_names = _params_to_show(lowest_rung, params, importances)
    certainty = list(summary.describe_certainty(best_rung, law))
    certainty += filter(None, [scaling_sentence, trend_sentence])
    versions = differing_versions(history.status, trials)
    figures = {  # The keys are the ids of the page's elements.
        "trend": trend and draw_trend(trend),
        "landscape": draw_contours(best_rung, params, law, list(importances)),
        "curves": draw_curves(best_rung),
        "importance": draw_importances(importances),
        "timeline": draw_timeline(history),
    }
    return _load_template().render(
        sweep=sweep,
        status=history.status,
        best=best,
        budget=best and summary.describe_budget(history, params),
        is_below_top_rung=bool(best and sweep.ladder and best.budget != sweep.ladder[-1]),
        has_failed_leader=any(map(count_failures, history.status.leaders)),
        param_names=param_names,
        columns=param_names[:_MAX_PARAM_COLUMNS],
        applied_lr=_applied_lr(best, params),
        edge_warnings=list(summary.edge_warnings(sweep, best, trials)) if best else [],
        code_warning=describe_versions(versions) if versions else None,
        package_warning=describe_package_differences(trials),
        certainty=certainty,
        costs=list(summary.describe_costs(history)),
        best_trials=summary.rank_trials(sweep, best_rung.trials)[:_MAX_TABLE_ROWS],
        failed_trials=[trial for trial in trials if trial.state == "failed"][:_MAX_TABLE_ROWS],
        figures={name: figure for name, figure in figures.items() if figure},
        curve_limit=MAX_CURVES if len(best_rung.trials) > MAX_CURVES else None,
        attempt_limit=MAX_ATTEMPTS if len(history.attempts) > MAX_ATTEMPTS else None,
        min_trials_for_importance=summary.MIN_TRIALS_FOR_IMPORTANCE,
        quoted_name=shlex.quote(sweep.name),
        date=datetime.fromtimestamp(history.now, UTC).strftime("%Y-%m-%d %H:%M UTC"),
        nonce=secrets.token_hex(12),
        plotly=get_plotlyjs(),
    )


def _params_to_show(history: SweepHistory, params: BatchAndLrParams, importances: dict[str, float]) -> list[str]:
    """Return the batch and the rate, and then the other parameters that vary, with the most important first."""
    batch_and_lr = [name for name in (params.batch_name, params.lr_name) if name is not None]
    names = list(dict.fromkeys([*batch_and_lr, *importances, *varied_params(history.trials)]))
    names = [name for name in names if name != params.budget_name]  # The headline states that apart.
    return names or list(history.sweep.parameters)[:_MAX_PARAM_COLUMNS]


def _applied_lr(best: TrialRecord | None, params: BatchAndLrParams) -> float | None:
    """Return the best trial's rate after scaling, or None if the sweep does not scale it."""
    if best is None or not params.is_lr_scaled:
        return None
    batch_and_lr = params.values_of(best)
    return batch_and_lr.lr if batch_and_lr else None


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"format_value": _format_value, "split_code": _split_code}
    return environment.from_string((files(__package__) / "report.html").read_text(encoding="utf-8"))


def _format_value(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, str | float):
        return format_number(value)
    return json.dumps(value, ensure_ascii=False)


def _split_code(sentence: str) -> list[tuple[str, bool]]:
    """Split a sentence at its backticks, and return each piece with whether it stood between two of them."""
    return [(piece, index % 2 == 1) for index, piece in enumerate(sentence.split("`"))]
