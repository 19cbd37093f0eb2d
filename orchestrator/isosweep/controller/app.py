"""The application: who may call what, and which status each error has.

Refusing a body that is too large or too deep, before anything is built from it.

Prometheus metrics.
"""

import re
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from isosweep.checkpoint_store import DiskFullError
from isosweep.controller import agent_routes, operator_routes
from isosweep.controller.controller import Controller, agent_records
from isosweep.controller.leases import StaleAttempt
from isosweep.errors import InputError
from isosweep.protocol.records import MAX_BODY_BYTES, TRIAL_STATES
from isosweep.settings import Role
from isosweep.storage.database import Unavailable
from isosweep.sweepfile.yaml_reader import MAX_DEPTH

_MAX_DEPTH = MAX_DEPTH + 8
_TOO_LARGE = f"A request may be at most {MAX_BODY_BYTES // 2**20} MiB."
_STATUSES = {InputError: 400, ClientDisconnect: 400, StaleAttempt: 409, Unavailable: 503, DiskFullError: 507}
_bearer = HTTPBearer(auto_error=False)


class BodyLimit:
    """`unlimited` is the path that streams checkpoints, each of which states its own size."""

    def __init__(self, app: ASGIApp, unlimited: str) -> None:
        self._app, self._unlimited = app, unlimited

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["path"], scope["method"]) == (self._unlimited, "PUT"):
            return await self._app(scope, receive, send)
        headers, body, more = Headers(scope=scope), bytearray(), True
        too_large = int(headers.get("content-length", 0)) > MAX_BODY_BYTES
        while more and not too_large:
            message = await receive()
            if message["type"] != "http.request":
                return None
            body += message["body"]
            more, too_large = message.get("more_body", False), len(body) > MAX_BODY_BYTES
        if too_large or (scope["method"] == "POST" and _is_too_deep(body)):
            detail = _TOO_LARGE if too_large else f"Values may be nested at most {MAX_DEPTH} deep."
            return await JSONResponse({"detail": detail}, 413)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, again, send)


def _is_too_deep(body: bytearray) -> bool:
    if body.count(b"[") + body.count(b"{") <= _MAX_DEPTH:
        return False
    outside_strings = b"".join(body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    brackets = re.sub(rb"[^\[\]]+", b"", outside_strings.translate(bytes.maketrans(b"{}", b"[]")))
    for _ in range(_MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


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
        agents = Counter(agent.state for agent in agent_records(controller))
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


def create_app(controller: Controller, tokens: Mapping[Role, str], instance: str, closing: threading.Event) -> FastAPI:
    app, metrics = FastAPI(title="isosweep controller", version="1", docs_url=None, redoc_url=None), Metrics(controller)
    app.add_middleware(BodyLimit, unlimited=f"/v1{agent_routes.UPLOAD}")
    app.add_middleware(metrics.timing)

    def allow(*roles: Role) -> Any:
        async def check(given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]) -> None:
            text = given.credentials.encode() if given else b""
            known = [role for role, token in tokens.items() if token and secrets.compare_digest(text, token.encode())]
            if not known:
                raise HTTPException(401, "The token is missing or wrong.", {"WWW-Authenticate": "Bearer"})
            if known[0] not in roles:
                raise HTTPException(403, "That needs the operator's token, and this is the agents'.")

        return [Depends(check)]

    @app.get("/healthz")
    async def health(response: Response) -> dict[str, str]:
        """503 while the database cannot be used. The controller recovers by itself."""
        is_healthy = controller.is_healthy
        response.status_code = 200 if is_healthy else 503
        return {"status": "ok" if is_healthy else "database unavailable", "instance": instance}

    @app.get("/metrics", response_class=Response)
    def prometheus() -> Response:
        """Totals only, with no names, so it needs no token."""
        return metrics.response()

    for kind in (*_STATUSES, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    operator, anyone = allow("operator"), allow("operator", "agent")

    @app.get("/v1/agent-token", dependencies=anyone)
    async def agent_token() -> str:
        """So that an operator can post agents to a cluster without giving them its own."""
        return tokens["agent"]

    app.include_router(operator_routes.steering_routes(controller, closing), prefix="/v1", dependencies=operator)
    app.include_router(operator_routes.file_routes(controller), prefix="/v1", dependencies=operator)
    app.include_router(operator_routes.result_routes(controller), prefix="/v1", dependencies=anyone)
    app.include_router(agent_routes.lease_routes(controller, closing), prefix="/v1", dependencies=anyone)
    app.include_router(agent_routes.attempt_routes(controller), prefix="/v1", dependencies=anyone)
    app.include_router(agent_routes.file_routes(controller), prefix="/v1", dependencies=anyone)
    return app


async def _refuse(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):  # FastAPI's own answer repeats the input, which may be a token
        problems = (f"{'.'.join(map(str, item['loc']))[:300]}: {item['msg'][:300]}" for item in error.errors()[:5])
        return JSONResponse({"detail": "; ".join(problems).encode(errors="replace").decode()}, 422)
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error) or "This attempt's lease has ended."}, status)
