"""Collects the controller's Prometheus metrics."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Receive, Scope, Send

from isosweep.controller.controller import Controller
from isosweep.controller.live_status import list_agents
from isosweep.protocol.records import TRIAL_STATES
from isosweep.storage.database import Unavailable


class Metrics(Collector):
    """Times the requests, and counts sweeps, trials, attempts and agents whenever it is scraped."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._registry = CollectorRegistry()
        self._request_seconds = Histogram(
            "isosweep_request_seconds", "Time to answer.", ["route"], registry=self._registry
        )
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def render(self) -> Response:
        """Return all metrics in Prometheus's text format."""
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def timing_middleware(self, app: ASGIApp) -> ASGIApp:
        """Return `app`, wrapped so that the time of each request is recorded under its route."""

        async def timed_app(scope: Scope, receive: Receive, send: Send) -> None:
            started_at = time.monotonic()
            await app(scope, receive, send)
            route = getattr(scope.get("route"), "path", "other")
            self._request_seconds.labels(route).observe(time.monotonic() - started_at)

        return timed_app

    def collect(self) -> Iterator[Metric]:
        controller = self._controller
        yield GaugeMetricFamily("isosweep_database_up", "0 while it cannot be used.", int(controller.is_healthy))
        agent_counts: Counter[str] = Counter(running=0, idle=0, benched=0)
        agent_counts.update(agent.state for agent in list_agents(controller))
        yield _make_family(GaugeMetricFamily, "agents", "state", agent_counts)
        try:
            counts = controller.services.reader.census()
        except Unavailable:
            return
        trial_counts: dict[str, int] = {state: counts["trials"].get(state, 0) for state in TRIAL_STATES}
        yield _make_family(GaugeMetricFamily, "sweeps", "state", counts["sweeps"])
        yield _make_family(GaugeMetricFamily, "trials", "state", trial_counts)
        yield _make_family(CounterMetricFamily, "attempts", "ending", {"expired": 0, **counts["attempts"]})


def _make_family(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, label: str, counts: Mapping[str, int]
) -> Metric:
    """Return a metric that has one count for each value of `label`."""
    family = kind(f"isosweep_{name}", f"{name.capitalize()} by {label}.", labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
