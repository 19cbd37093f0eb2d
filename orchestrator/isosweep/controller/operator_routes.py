"""Routes that the commands call."""

import threading
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, StreamingResponse

from isosweep.controller import actions
from isosweep.controller.controller import Controller, agent_records, feed_signal, read_feed
from isosweep.controller.events import long_poll
from isosweep.protocol import operator_api, records
from isosweep.protocol.operator_api import SweepHistory
from isosweep.storage.results import Results

Whole = Annotated[int, Query(ge=0, lt=2**31)]


def steering_routes(controller: Controller, closing: threading.Event) -> APIRouter:
    router = APIRouter()

    @router.post("/sweeps")
    def submit(submission: operator_api.Submission) -> operator_api.Accepted:
        return actions.submit(controller, submission)

    @router.post("/actions/{action}")
    def steer(action: operator_api.Action, instruction: operator_api.ActionRequest) -> operator_api.ActionResult:
        return actions.apply_action(controller, action, instruction)

    @router.get("/feed")
    async def feed(sweep: str, after: int, wait: Annotated[float, Query(ge=0, le=60)] = 0) -> operator_api.Feed:
        def is_news(found: operator_api.Feed) -> bool:
            return found.cursor != after or found.status.state not in records.OPEN_STATES or closing.is_set()

        changed = feed_signal(controller, sweep)
        return await long_poll(changed, lambda: run_in_threadpool(read_feed, controller, sweep, after), is_news, wait)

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
    def agents() -> list[operator_api.AgentRecord]:
        return agent_records(controller)

    return router


def file_routes(controller: Controller) -> APIRouter:
    router, results = APIRouter(), Results(controller.services.reader, controller.home)

    @router.get("/log")
    def log(sweep: str, trial: Whole, attempt: Whole = 1, offset: Whole = 0) -> operator_api.LogPiece:
        return results.log(sweep, trial, attempt, offset)

    @router.get("/ledger")
    def ledger(sweep: str | None = None) -> operator_api.SyncManifest:
        return results.ledger(sweep)

    @router.get("/chronicle")
    def chronicle(sweep: str | None = None) -> SweepHistory:
        return results.chronicle(sweep)

    @router.get("/history", response_class=StreamingResponse)
    def history(sweep: str, trial: Whole, attempt: Whole) -> StreamingResponse:
        return StreamingResponse(results.history(sweep, trial, attempt))

    @router.get("/holdings")
    def holdings(sweep: str, trial: Whole) -> records.TrialCheckpoints:
        return results.holdings(sweep, trial)

    @router.get("/checkpoint", response_class=FileResponse)
    def checkpoint(sweep: str, trial: Whole, name: str) -> FileResponse:
        if (path := results.checkpoint_file(sweep, trial, name)) is None:
            raise HTTPException(404, "The controller has no such file.")
        return FileResponse(path)

    return router
