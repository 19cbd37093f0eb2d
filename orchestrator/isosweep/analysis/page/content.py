"""Gathers all that a sweep's page shows, as the JSON that its scripts read."""

import shlex
from collections.abc import Iterable
from typing import Any

from isosweep.analysis import summary
from isosweep.analysis.page.answer import render_answer, render_notes
from isosweep.analysis.page.columns import make_columns
from isosweep.analysis.page.contour_plot import draw_contours
from isosweep.analysis.page.curve_cache import CurveCache
from isosweep.analysis.page.findings import Findings, analyse
from isosweep.analysis.page.metrics import MAX_POINTS, MetricData, Metrics
from isosweep.analysis.page.plots import draw_importances
from isosweep.analysis.page.timeline_plot import MAX_ATTEMPTS, draw_timeline
from isosweep.analysis.page.trend_plot import draw_trend
from isosweep.analysis.params import BatchAndLrParams
from isosweep.protocol.operator_api import SweepHistory

_POINTS_IN_FILE = 250_000
"""How many points the curves of a file have in all, beside those of the two metrics that it shows at first."""
_VALUES_IN_FILE = 510_000
"""How many last values a file has, over all trials and metrics."""


class Content:
    """Holds a sweep's page at one moment.

    Attributes:
        answer: The HTML at the top of the page.
        notes: The HTML at its end.
    """

    def __init__(self, history: SweepHistory, params: BatchAndLrParams, cache: CurveCache) -> None:
        findings = analyse(history, params)
        self.name = history.sweep.name
        self.answer = render_answer(findings)
        self.notes = render_notes(findings)
        self._trial_count = len(history.trials)
        self._metrics = Metrics(findings, cache)
        self._first_shown = list(dict.fromkeys([*self._metrics.panels, *self._metrics.columns]))
        self._metric_data: dict[str, MetricData] = {}
        best = history.status.best
        self._common = {
            "name": self.name,
            "quotedName": shlex.quote(self.name),
            "sign": history.sweep.objective.sign,
            "best": best.number if best else None,
            "columns": make_columns(findings),
            "figures": _draw_figures(findings),
            "panels": self._metrics.panels,
            "metricColumns": self._metrics.columns,
        }

    def with_metrics(self, wanted: Iterable[str]) -> dict[str, Any]:
        """Return the data for a live page, which has only the metrics that it shows, and asks for any other."""
        names = [name for name in dict.fromkeys([*self._first_shown, *wanted]) if name in self._metrics.names]
        self._metric_data = {name: self._metric_data.get(name) or self._metrics.data(name) for name in names}
        metrics = list(self._metric_data.values())
        return self._common | {"metricNames": self._metrics.names, "metrics": metrics, "metricsLeftOut": 0}

    def with_all_metrics(self) -> dict[str, Any]:
        """Return the data for a file. The more metrics there are, the fewer points each gets."""
        by_priority = list(dict.fromkeys([*self._first_shown, *self._metrics.names]))
        kept = set(by_priority[: max(len(self._first_shown), _VALUES_IN_FILE // max(1, self._trial_count))])
        names = [name for name in self._metrics.names if name in kept]
        share = min(MAX_POINTS, _POINTS_IN_FILE // max(1, len(names)))
        metrics = [self._metrics.data(name, MAX_POINTS if name in self._metrics.panels else share) for name in names]
        return self._common | {"metricNames": names, "metrics": metrics, "metricsLeftOut": len(by_priority) - len(kept)}


def _draw_figures(findings: Findings) -> dict[str, Any]:
    """Return each figure with its caption, by the id of its element. A figure with nothing to show is None."""
    history = findings.history
    best = history.status.best
    rung = f" with {summary.describe_budget(best, findings.params)}" if best and history.sweep.ladder else ""
    latest = f" These are the latest {MAX_ATTEMPTS:,}." if len(history.attempts) > MAX_ATTEMPTS else ""
    importance = "How much each sets the best quarter of the trials apart, within the range searched (PED-ANOVA)."
    if not findings.importances:
        importance = f"This takes {summary.MIN_TRIALS_FOR_IMPORTANCE} results, over two or more parameters."
    return {
        "trend": {
            "plot": findings.trend and draw_trend(findings.trend),
            "caption": "To the right of the last trials, the trend is extrapolated.",
        },
        "landscape": {
            "plot": draw_contours(findings.best_rung, findings.params, findings.law, list(findings.importances)),
            "caption": f"Each mark is a trial{rung}. Any shading joins the complete ones, and darker is better.",
        },
        "importance": {"plot": draw_importances(findings.importances), "caption": importance},
        "timeline": {
            "plot": draw_timeline(history),
            "caption": f"Each bar is one attempt. Point at one for its plan, or its fault.{latest}",
        },
    }
