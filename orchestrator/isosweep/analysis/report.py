"""Putting the findings and figures into the template."""

import json
import secrets
import shlex
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from isosweep.analysis import contour_plot, plots, summary
from isosweep.analysis.recommend import BatchAndLrParams, varied
from isosweep.protocol.operator_api import SweepHistory

_ROWS, _COLUMNS = 10, 6


def render(chronicle: SweepHistory, axes: BatchAndLrParams) -> str:
    sweep, best, trials = chronicle.sweep, chronicle.status.best, chronicle.trials
    (law, scaling), shares = summary.fitted(axes, trials), summary.importances(chronicle)
    first = [name for name in (axes.batch, axes.rate) if name is not None]
    names = list(dict.fromkeys([*first, *shares, *varied(trials)])) or list(sweep.parameters)[:_COLUMNS]
    figures = {
        "landscape": contour_plot.draw_contours(chronicle, axes, law, list(shares)),
        "curves": plots.draw_curves(chronicle),
        "importance": plots.draw_importances(shares),
        "timeline": plots.draw_timeline(chronicle),
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"shown": _shown, "code": _with_code}
    template = environment.from_string((files(__package__) / "report.html").read_text(encoding="utf-8"))
    return template.render(
        sweep=sweep,
        status=chronicle.status,
        best=best,
        names=names,
        columns=names[:_COLUMNS],
        applied=(point := best and axes.is_scaled and axes.point(best)) and point[1],
        edges=list(summary.edges(sweep, best, trials)) if best else [],
        certainty=[*summary.certainty(chronicle, law), *filter(None, [scaling])],
        costs=list(summary.costs(chronicle)),
        leaders=summary.ranked(sweep, trials)[:_ROWS],
        failures=[trial for trial in trials if trial.state == "failed"][:_ROWS],
        figures={name: drawn for name, drawn in figures.items() if drawn},
        cut={"curves": plots.MOST_CURVES * (len(trials) > plots.MOST_CURVES)}
        | {"timeline": plots.MOST_ATTEMPTS * (len(chronicle.attempts) > plots.MOST_ATTEMPTS)},
        fewest=summary.FEWEST,
        argument=shlex.quote(sweep.name),
        date=datetime.fromtimestamp(chronicle.now, UTC).strftime("%Y-%m-%d %H:%M UTC"),
        nonce=secrets.token_hex(12),
        plotly=get_plotlyjs(),
    )


def _shown(value: Any) -> str:
    if value is None:
        return "-"
    return summary.number(value) if isinstance(value, str | float) else json.dumps(value, ensure_ascii=False)


def _with_code(sentence: str) -> list[tuple[str, bool]]:
    """Its pieces, and whether each stood between backticks."""
    return [(piece, index % 2 == 1) for index, piece in enumerate(sentence.split("`"))]
