"""Putting the findings and figures into the template."""

import json
import secrets
import shlex
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from isosweep.insight import findings, importance
from isosweep.insight.axes import Axes, varied
from isosweep.insight.page import curves, landscape, timeline
from isosweep.protocol.chronicle import Chronicle

_ROWS, _COLUMNS = 10, 6


def render(chronicle: Chronicle, axes: Axes) -> str:
    sweep, best, trials = chronicle.sweep, chronicle.status.best, chronicle.trials
    (law, scaling), shares = findings.fitted(axes, trials), importance.importances(chronicle)
    first = [name for name in (axes.batch, axes.rate) if name is not None]
    names = list(dict.fromkeys([*first, *shares, *varied(trials)])) or list(sweep.parameters)[:_COLUMNS]
    figures = {
        "landscape": landscape.draw(chronicle, axes, law, list(shares)),
        "curves": curves.draw(chronicle),
        "importance": curves.draw_importances(shares),
        "timeline": timeline.draw(chronicle),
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
        edges=list(findings.edges(sweep, best, trials)) if best else [],
        certainty=[*findings.certainty(chronicle, law), *filter(None, [scaling])],
        costs=list(findings.costs(chronicle)),
        leaders=findings.ranked(sweep, trials)[:_ROWS],
        failures=[trial for trial in trials if trial.state == "failed"][:_ROWS],
        figures={name: drawn for name, drawn in figures.items() if drawn},
        cut={"curves": curves.MOST * (len(trials) > curves.MOST)}
        | {"timeline": timeline.MOST * (len(chronicle.attempts) > timeline.MOST)},
        fewest=importance.FEWEST,
        argument=shlex.quote(sweep.name),
        date=datetime.fromtimestamp(chronicle.now, UTC).strftime("%Y-%m-%d %H:%M UTC"),
        nonce=secrets.token_hex(12),
        plotly=get_plotlyjs(),
    )


def _shown(value: Any) -> str:
    if value is None:
        return "-"
    return findings.number(value) if isinstance(value, str | float) else json.dumps(value, ensure_ascii=False)


def _with_code(sentence: str) -> list[tuple[str, bool]]:
    """Its pieces, and whether each stood between backticks."""
    return [(piece, index % 2 == 1) for index, piece in enumerate(sentence.split("`"))]
