"""Defines the routes that the commands call. Where `sweep` is optional, it defaults to the one launched last.

The name of each route's function is its operation id in /openapi.json.
"""

import threading
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import Field

from isosweep.controller import actions, agents_view, deletion, live_status
from isosweep.controller.agent_routes import CODE_PATH, Digest
from isosweep.controller.bodies import answer_with_file, read_body
from isosweep.controller.controller import Controller
from isosweep.controller.events import long_poll
from isosweep.protocol import operator_api, records
from isosweep.protocol.curves import MetricCurves
from isosweep.settings import Role
from isosweep.storage.code_store import CodeStore
from isosweep.storage.results import Results

Index = Annotated[int, Query(ge=0, lt=2**31)]
Indices = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Query(default_factory=list)]


def action_routes(controller: Controller, closing: threading.Event) -> APIRouter:
    """Return the routes that launch, control and follow a sweep. `closing` is set when the server stops."""
    router = APIRouter()

    @router.post("/sweeps")
    def submit(body: operator_api.Submission) -> operator_api.Accepted:
        """Start a sweep, or continue one that has not ended."""
        return actions.submit(controller, body)

    @router.put(CODE_PATH + "{digest}", status_code=204)
    async def upload_code(digest: Digest, request: Request) -> None:
        """Store an archive of shipped code, for a sweep that is about to be submitted. The body is the file."""
        too_large = f"Shipped code may be at most {records.MAX_CODE_BYTES // 2**20} MiB."
        content = await read_body(request, records.MAX_ARCHIVE_BYTES, too_large)
        await run_in_threadpool(CodeStore(controller.state_dir).put, digest, content)

    @router.delete("/sweeps")
    def delete(sweep: str) -> records.SweepSummary:
        """Delete a sweep that has ended, with its files. W&B is left alone."""
        return deletion.delete_sweep(controller, sweep)

    @router.post("/actions/{action}")
    def apply_action(action: operator_api.Action, body: operator_api.ActionRequest) -> operator_api.ActionResult:
        """Apply an action, such as pause or retry, to a sweep."""
        return actions.apply_action(controller, action, body)

    @router.get("/feed")
    async def feed(sweep: str, after: int, wait: Annotated[float, Query(ge=0, le=60)] = 0) -> operator_api.Feed:
        """Return the sweep's events after a cursor, waiting up to `wait` seconds for a change."""

        async def read_feed() -> operator_api.Feed:
            return await run_in_threadpool(live_status.read_feed, controller, sweep, after)

        def is_answer(found: operator_api.Feed) -> bool:
            return found.cursor != after or found.status.state not in records.OPEN_STATES or closing.is_set()

        return await long_poll(live_status.feed_notifier(controller, sweep), read_feed, is_answer, wait)

    return router


def status_routes(controller: Controller, caller_role: Any) -> APIRouter:
    """Return the routes that show sweeps, trials and agents. The agents' token reads them without trials' errors.

    `caller_role` is the dependency that gives the role of the request's token.
    """
    router = APIRouter()
    reader = controller.services.reader

    @router.get("/status")
    def status(role: Annotated[Role, caller_role], sweep: str | None = None) -> records.SweepStatus:
        """Return the sweep's state, its counts of trials and its best trial."""
        whole = reader.status(sweep)
        return whole if role == "operator" else agents_view.of_status(whole)

    @router.get("/trials")
    def trials(role: Annotated[Role, caller_role], sweep: str | None = None) -> list[records.TrialRecord]:
        """Return the sweep's trials in order."""
        rows = reader.trial_rows(reader.sweep(sweep).id)
        return [row.record if role == "operator" else agents_view.of_trial(row, row.cause) for row in rows]

    @router.get("/ping", status_code=204)
    async def ping() -> None:
        """Answer if the token is good."""

    @router.get("/agents")
    def agents(role: Annotated[Role, caller_role]) -> list[operator_api.AgentRecord]:
        """Return the live agents."""
        return live_status.list_agents(controller, quote_errors=role == "operator")

    return router


def result_routes(controller: Controller) -> APIRouter:
    """Return the routes for logs, histories and weights, which need the operator's token."""
    router = APIRouter()
    results = Results(controller.services.reader, controller.state_dir)
    router.add_api_route("/sweeps", results.sweeps)
    router.add_api_route("/sync-manifest", results.sync_manifest)
    router.add_api_route("/sweep-history", results.sweep_history)

    @router.get("/log")
    def log(sweep: str, trial: Index, attempt: Index = 1, offset: Index = 0) -> operator_api.LogPiece:
        """Return the piece of a trial's output that starts at this byte of this attempt."""
        return results.log(sweep, trial, attempt, offset)

    @router.get("/metric-curves")
    def metric_curves(sweep: str, trial: Indices) -> MetricCurves:
        """Return the curves of all that those trials have logged, apart from the sweep's own metric."""
        return results.metric_curves(sweep, trial)

    @router.get("/wandb-history", response_class=StreamingResponse)
    def wandb_history(sweep: str, trial: Index, attempt: Index) -> StreamingResponse:
        """Return what an attempt recorded for W&B."""
        return StreamingResponse(results.wandb_history(sweep, trial, attempt))

    @router.get("/checkpoints")
    def trial_checkpoints(sweep: str, trial: Index) -> records.TrialCheckpoints:
        """Return the list of a trial's checkpoints."""
        return results.trial_checkpoints(sweep, trial)

    @router.get("/checkpoint", response_class=FileResponse)
    def checkpoint(sweep: str, trial: Index, name: str) -> FileResponse:
        """Return the file of one of a trial's checkpoints."""
        return answer_with_file(results.checkpoint_file(sweep, trial, name))

    return router
