"""Keeps one sweep's page up to date, and works it out again only when the sweep has changed."""

import hashlib
import threading
import time
from collections.abc import Sequence
from typing import Any

from isosweep.analysis.dashboard.source import Source
from isosweep.analysis.page.content import Content
from isosweep.analysis.page.curve_cache import CurveCache
from isosweep.analysis.params import BatchAndLrParams
from isosweep.protocol.curves import MetricCurves

_REST_FACTOR = 4
"""After reading a running sweep, the dashboard leaves it alone for this many times as long as that took."""
_MAX_REST_SECONDS = 20
_MAX_WATCHED = 8
"""Of how many running trials the curves are compared. With more, some record changes all the time anyway."""


class LiveSweep:
    """Gives a sweep's content to any number of pages, from any thread."""

    def __init__(self, source: Source, name: str) -> None:
        self._source = source
        self._name = name
        self._curves = CurveCache(self._read_curves, name)
        self._lock = threading.Lock()
        self._content: Content | None = None
        self._version = ""
        self._rests_until = 0.0

    def content(self) -> Content:
        """Return the present content."""
        with self._lock:
            return self._refresh()

    def answer(self, known_version: str, metrics: Sequence[str]) -> dict[str, Any]:
        """Return the content with those metrics, or only the version if the page has that one already."""
        with self._lock:
            content = self._refresh()
            if known_version == self._version:
                return {"version": self._version}
            parts = {"answer": content.answer, "notes": content.notes, "content": content.with_metrics(metrics)}
            return {"version": self._version} | parts

    def _refresh(self) -> Content:
        """Read the status, which is quick, and the rest only if the status or a running trial has changed."""
        results = self._source.results()
        status = results.status(self._name)
        started_at = time.monotonic()
        if self._content is not None and status.counts["running"] and started_at < self._rests_until:
            return self._content

        digest = hashlib.sha256(status.model_dump_json().encode())
        if status.counts["running"]:
            digest.update(self._describe_running().encode())
        if self._content is None or digest.hexdigest() != self._version:
            history = results.sweep_history(self._name)
            self._content = Content(history, BatchAndLrParams.find(history.sweep), self._curves)
            self._version = digest.hexdigest()
        now = time.monotonic()
        self._rests_until = now + min(_REST_FACTOR * (now - started_at), _MAX_REST_SECONDS)
        return self._content

    def _describe_running(self) -> str:
        """Return a text that changes whenever a running trial gets on."""
        running = [trial for trial in self._source.results().trials(self._name) if trial.state == "running"]
        curves = self._read_curves(self._name, [trial.number for trial in running[:_MAX_WATCHED]])
        return "".join(message.model_dump_json() for message in (*running, curves))

    def _read_curves(self, sweep: str, trials: Sequence[int]) -> MetricCurves:
        return self._source.results().metric_curves(sweep, trials) if trials else MetricCurves(curves={})
