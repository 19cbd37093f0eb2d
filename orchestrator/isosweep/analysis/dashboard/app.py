"""Answers the requests of the live page, and passes any other on to optuna-dashboard."""

import gzip
import json
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, TypeAlias
from urllib.parse import parse_qs
from wsgiref.types import StartResponse, WSGIEnvironment

from plotly.offline import get_plotlyjs

from isosweep.analysis.dashboard.live_sweep import LiveSweep
from isosweep.analysis.dashboard.optuna_app import OptunaApp
from isosweep.analysis.dashboard.source import Source
from isosweep.analysis.formatting import clean_log
from isosweep.analysis.page.document import render_live_page
from isosweep.analysis.wording import AGENT_HEADINGS, agent_row
from isosweep.errors import InputError, SweepError
from isosweep.storage.reader import NoSweepsError

Query: TypeAlias = dict[str, list[str]]

_SWEEPS_KEPT = 4
"""Of how many sweeps the content stays in memory."""
_MIN_GZIP_BYTES = 10_000
_NO_SWEEPS = "This page will show the first that you start with `sweep launch FILE`."


class DashboardApp:
    """Is the dashboard's WSGI application. It only reads, and leaves the token and the host to its callers."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._optuna = OptunaApp(source)
        self._live_sweep = lru_cache(_SWEEPS_KEPT)(partial(LiveSweep, source))
        self._json_routes: dict[str, Callable[[Query], dict[str, Any]]] = {
            "/page/content": self._content,
            "/page/overview": self._overview,
            "/page/log": self._log,
        }

    def __call__(self, request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = request["PATH_INFO"]
        query = parse_qs(request.get("QUERY_STRING", ""))
        send = partial(_send, request, start_response)
        if path == "/":
            return send("200 OK", "text/html; charset=utf-8", self._page(query))
        if path == "/page/plotly.js":
            return send("200 OK", "text/javascript; charset=utf-8", get_plotlyjs(), cache="private, max-age=3600")
        try:
            if path not in self._json_routes:
                return self._optuna(request, start_response)
            return send("200 OK", "application/json", json.dumps(self._json_routes[path](query), separators=(",", ":")))
        except SweepError as error:
            status = "404 Not Found" if isinstance(error, InputError) else "503 Service Unavailable"
            return send(status, "application/json", json.dumps({"problem": str(error)}))

    def _page(self, query: Query) -> str:
        try:
            name = self._sweep_name(query)
            return render_live_page(None if name is None else self._live_sweep(name).content())
        except SweepError:  # The page's first request meets the same error, and shows it.
            return render_live_page(None)

    def _content(self, query: Query) -> dict[str, Any]:
        name = self._sweep_name(query)
        if name is None:
            return {"waiting": _NO_SWEEPS}
        return self._live_sweep(name).answer(query.get("version", [""])[0], query.get("metric", []))

    def _overview(self, query: Query) -> dict[str, Any]:
        sweeps = [{"name": name, "state": state} for name, state in reversed(self._sweep_states().items())]
        return {"sweeps": sweeps, "agents": self._agents(), "hasOptuna": bool(sweeps) and self._optuna.is_available}

    def _log(self, query: Query) -> dict[str, Any]:
        trial, attempt, offset = (_whole_number(query, key) for key in ("trial", "attempt", "offset"))
        piece = self._source.results().log(self._sweep_name(query) or "", trial, attempt, offset)
        return piece.model_dump() | {"text": clean_log(piece.text)}

    def _agents(self) -> dict[str, Any]:
        """Return the table of `sweep agents`. If the controller is out of reach, the results can still be read."""
        try:
            agents = self._source.agents()
        except SweepError as error:
            return {"headings": AGENT_HEADINGS, "rows": [], "notes": [str(error)]}
        notes = [f"{agent.name} takes no trial of {problem}" for agent in agents or () for problem in agent.problems]
        if not agents:
            notes = [
                "No controller is running, so no agent is attached." if agents is None else "No agent is attached."
            ]
        return {"headings": AGENT_HEADINGS, "rows": [agent_row(agent) for agent in agents or ()], "notes": notes}

    def _sweep_name(self, query: Query) -> str | None:
        """Return the sweep that the query names, or else the latest, or None if there is none."""
        if "sweep" in query:
            return query["sweep"][0]
        return self._source.results().status(None).name if self._sweep_states() else None

    def _sweep_states(self) -> dict[str, Any]:
        try:
            return self._source.sweep_states()
        except NoSweepsError:
            return {}


def _whole_number(query: Query, key: str) -> int:
    text = query.get(key, [""])[0]
    if not (text.isdecimal() and len(text) < 10):
        raise InputError(f"The request needs {key}, as a whole number.")
    return int(text)


def _send(
    request: WSGIEnvironment, start_response: StartResponse, status: str, kind: str, text: str, cache: str = "no-store"
) -> list[bytes]:
    """Answer with a text. A long one is compressed, since the dashboard is often read through a tunnel."""
    body = text.encode(errors="replace")
    headers = [("Content-Type", kind), ("Cache-Control", cache), ("X-Content-Type-Options", "nosniff")]
    if len(body) >= _MIN_GZIP_BYTES and "gzip" in request.get("HTTP_ACCEPT_ENCODING", ""):
        body = gzip.compress(body, compresslevel=1)
        headers.append(("Content-Encoding", "gzip"))
    start_response(status, [*headers, ("Content-Length", str(len(body)))])
    return [] if request["REQUEST_METHOD"] == "HEAD" else [body]
