"""Prometheus metrics."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Receive, Scope, Send

from isosweep.controller import views
from isosweep.controller.controller import Controller
from isosweep.protocol.records import TRIAL_STATES
from isosweep.store.database import Unavailable


class Metrics(Collector):
    def __init__(self, controller: Controller) -> None:
        self._controller, self._registry = controller, CollectorRegistry()
        self._seconds = Histogram("isosweep_request_seconds", "Time to answer.", ["route"], registry=self._registry)
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def timing(self, app: ASGIApp) -> ASGIApp:
        async def timed(scope: Scope, receive: Receive, send: Send) -> None:
            started = time.monotonic()
            await app(scope, receive, send)
            self._seconds.labels(getattr(scope.get("route"), "path", "other")).observe(time.monotonic() - started)

        return timed

    def collect(self) -> Iterator[Metric]:
        controller = self._controller
        yield GaugeMetricFamily("isosweep_database_up", "0 while it cannot be used.", int(controller.is_healthy))
        agents = Counter(agent.state for agent in views.agents(controller))
        yield _labelled(GaugeMetricFamily, "agents", "state", {"running": 0, "idle": 0, "benched": 0, **agents})
        with suppress(Unavailable):
            census = controller.services.reader.census()
            yield _labelled(GaugeMetricFamily, "sweeps", "state", census["sweeps"])
            yield _labelled(
                GaugeMetricFamily, "trials", "state", {**dict.fromkeys(TRIAL_STATES, 0), **census["trials"]}
            )
            yield _labelled(CounterMetricFamily, "attempts", "ending", {"expired": 0, **census["attempts"]})


def _labelled(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, label: str, counts: dict[str, int]
) -> Metric:
    family = kind(f"isosweep_{name}", f"{name.capitalize()} by {label}.", labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
