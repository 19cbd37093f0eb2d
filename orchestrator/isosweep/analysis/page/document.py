"""Puts a sweep's content, the style and the scripts together as one HTML document."""

import secrets
from typing import Any

from plotly.offline import get_plotlyjs

from isosweep.analysis.page.content import Content
from isosweep.analysis.page.curve_cache import CurveCache, ReadCurves
from isosweep.analysis.page.templates import load_template, read_asset
from isosweep.analysis.params import BatchAndLrParams
from isosweep.protocol.operator_api import SweepHistory

_SCRIPTS = ("elements", "trials", "filter", "figures", "curves", "axes", "parallel", "table", "trial_panel", "view")
"""The files in `scripts/` that every page has. They share one scope, and each uses only those before it."""
_FILE_SCRIPTS = ("file",)
_LIVE_SCRIPTS = ("requests", "log", "live")


def render_report(history: SweepHistory, params: BatchAndLrParams, read_curves: ReadCurves) -> str:
    """Return the report as one HTML page, which holds Plotly itself and so needs no network."""
    content = Content(history, params, CurveCache(read_curves, history.sweep.name))
    return _render(content, content.with_all_metrics(), is_live=False)


def render_live_page(content: Content | None) -> str:
    """Return the page for the dashboard. It has the answer, if there is a sweep, and asks its server for the rest."""
    return _render(content, None, is_live=True)


def _render(content: Content | None, data: dict[str, Any] | None, is_live: bool) -> str:
    names = _SCRIPTS + (_LIVE_SCRIPTS if is_live else _FILE_SCRIPTS)
    return load_template("page.html").render(
        content=content,
        data=data,
        is_live=is_live,
        nonce=secrets.token_hex(12),
        style=read_asset("page.css"),
        plotly=None if is_live else get_plotlyjs(),
        script="\n".join(read_asset(f"scripts/{name}.js") for name in names),
    )
