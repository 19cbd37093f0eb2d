"""The HTTP API. Agents only dial out, and wait for work in long polls."""

import asyncio
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from isosweep import protocol
from isosweep.controller.controller import Controller, StaleAttempt
from isosweep.controller.signal import Signal
from isosweep.errors import InputError
from isosweep.home import Role

T = TypeVar("T")


def create_app(controller: Controller, tokens: Mapping[Role, str], instance: str, closing: threading.Event) -> FastAPI:
    app = FastAPI(title="isosweep controller", version="1", docs_url=None, redoc_url=None)

    def allow(*roles: Role) -> Any:
        async def check(authorization: Annotated[str, Header()] = "") -> None:
            given = authorization.removeprefix("Bearer ").encode()
            known = [role for role, token in tokens.items() if secrets.compare_digest(given, token.encode())]
            if not known:
                raise HTTPException(401, "The token is missing or wrong.", {"WWW-Authenticate": "Bearer"})
            if known[0] not in roles:
                raise HTTPException(403, "That needs the operator's token, and this is the agents'.")

        return [Depends(check)]

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok", "instance": instance}

    @app.exception_handler(InputError)
    async def unknown(request: Request, error: InputError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 404)

    @app.exception_handler(StaleAttempt)
    async def stale(request: Request, error: StaleAttempt) -> JSONResponse:
        return JSONResponse({"detail": "This attempt's lease has ended."}, 409)

    app.include_router(_operator_routes(controller, closing), prefix="/v1", dependencies=allow("operator"))
    app.include_router(_agent_routes(controller, closing), prefix="/v1", dependencies=allow("operator", "agent"))
    return app


def _operator_routes(controller: Controller, closing: threading.Event) -> APIRouter:
    router = APIRouter()

    @router.post("/sweeps")
    def submit(submission: protocol.Submission) -> protocol.Accepted:
        return controller.submit(submission)

    @router.get("/feed")
    async def feed(sweep: str, after: int, wait: Annotated[float, Query(ge=0, le=60)] = 0) -> protocol.Feed:
        def is_news(found: protocol.Feed) -> bool:
            return found.cursor != after or found.status.state != "running" or closing.is_set()

        changed = controller.journal(sweep).changed
        return await _long_poll(changed, lambda: run_in_threadpool(controller.feed, sweep, after), is_news, wait)

    return router


def _agent_routes(controller: Controller, closing: threading.Event) -> APIRouter:
    router = APIRouter()

    @router.get("/ping", status_code=204)
    async def ping() -> None:
        """Answers if the token is good."""

    @router.get("/status")
    def status(sweep: str | None = None) -> protocol.SweepStatus:
        return controller.store.status(sweep)

    @router.get("/trials")
    def trials(sweep: str | None = None) -> list[protocol.TrialRecord]:
        return controller.store.trials(controller.store.sweep(sweep).id)

    @router.post("/leases")
    async def lease(asked: protocol.LeaseRequest, request: Request) -> protocol.LeaseReply:
        async def look() -> protocol.LeaseReply | None:
            if closing.is_set() or await request.is_disconnected():  # a lease for nobody would have to expire
                return None
            return await run_in_threadpool(controller.lease, asked)

        def is_answer(reply: protocol.LeaseReply | None) -> bool:
            return reply is None or reply.assignment is not None or reply.done

        return await _long_poll(controller.work, look, is_answer, asked.wait) or protocol.LeaseReply()

    @router.delete("/agents", status_code=204)
    async def leave(agent: str) -> None:
        controller.leaving.discard(agent)

    @router.post("/attempts/{token}/progress", status_code=204)
    async def progress(token: str, news: protocol.Progress) -> None:
        if news == protocol.Progress():  # a heartbeat must not queue for a thread
            controller.progress(token, news)
        else:
            await run_in_threadpool(controller.progress, token, news)

    @router.post("/attempts/{token}/reports")
    def report(token: str, validation: protocol.Report) -> protocol.Verdict:
        return controller.report(token, validation)

    @router.post("/attempts/{token}/outcome")
    def finish(token: str, outcome: protocol.Outcome) -> protocol.Receipt:
        return controller.finish(token, outcome)

    return router


async def _long_poll(
    signal: Signal, look: Callable[[], Awaitable[T]], is_answer: Callable[[T], bool], wait: float
) -> T:
    deadline = time.monotonic() + wait
    while True:
        with signal.listening() as changed:
            found = await look()
            if is_answer(found) or time.monotonic() >= deadline:
                return found
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), deadline - time.monotonic())
