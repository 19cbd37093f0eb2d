"""Routes that the commands call."""

import threading
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, StreamingResponse

from isosweep.controller import admission, steering, views
from isosweep.controller.controller import Controller
from isosweep.controller.signal import long_poll
from isosweep.protocol import operators, records
from isosweep.protocol.chronicle import Chronicle
from isosweep.store.results import Results

Whole = Annotated[int, Query(ge=0, lt=2**31)]


def steering_routes(controller: Controller, closing: threading.Event) -> APIRouter:
    router = APIRouter()

    @router.post("/sweeps")
    def submit(submission: operators.Submission) -> operators.Accepted:
        return admission.submit(controller, submission)

    @router.post("/actions/{action}")
    def steer(action: operators.Action, instruction: operators.Instruction) -> operators.Done:
        return steering.steer(controller, action, instruction)

    @router.get("/feed")
    async def feed(sweep: str, after: int, wait: Annotated[float, Query(ge=0, le=60)] = 0) -> operators.Feed:
        def is_news(found: operators.Feed) -> bool:
            return found.cursor != after or found.status.state not in records.OPEN_STATES or closing.is_set()

        changed = views.feed_signal(controller, sweep)
        return await long_poll(changed, lambda: run_in_threadpool(views.feed, controller, sweep, after), is_news, wait)

    return router


def result_routes(controller: Controller) -> APIRouter:
    router, results = APIRouter(), Results(controller.services.reader, controller.home)

    @router.get("/ping", status_code=204)
    async def ping() -> None:
        """Answers if the token is good."""

    @router.get("/status")
    def status(sweep: str | None = None) -> records.SweepStatus:
        return results.status(sweep)

    @router.get("/trials")
    def trials(sweep: str | None = None) -> list[records.TrialRecord]:
        return results.trials(sweep)

    @router.get("/agents")
    def agents() -> list[operators.AgentRecord]:
        return views.agents(controller)

    return router


def file_routes(controller: Controller) -> APIRouter:
    router, results = APIRouter(), Results(controller.services.reader, controller.home)

    @router.get("/log")
    def log(sweep: str, trial: Whole, attempt: Whole = 1, offset: Whole = 0) -> operators.LogPiece:
        return results.log(sweep, trial, attempt, offset)

    @router.get("/ledger")
    def ledger(sweep: str | None = None) -> operators.Ledger:
        return results.ledger(sweep)

    @router.get("/chronicle")
    def chronicle(sweep: str | None = None) -> Chronicle:
        return results.chronicle(sweep)

    @router.get("/history", response_class=StreamingResponse)
    def history(sweep: str, trial: Whole, attempt: Whole) -> StreamingResponse:
        return StreamingResponse(results.history(sweep, trial, attempt))

    @router.get("/holdings")
    def holdings(sweep: str, trial: Whole) -> records.Holdings:
        return results.holdings(sweep, trial)

    @router.get("/checkpoint", response_class=FileResponse)
    def checkpoint(sweep: str, trial: Whole, name: str) -> FileResponse:
        if (path := results.checkpoint_file(sweep, trial, name)) is None:
            raise HTTPException(404, "The controller has no such file.")
        return FileResponse(path)

    return router
