"""Defines the routes that agents call. Those under /attempt act only on the trial that their Attempt-Token holds.

The name of each route's function is its operation id in /openapi.json.
"""

import asyncio
import threading
from typing import Annotated

from fastapi import APIRouter, Header, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse

from isosweep.controller import attempts
from isosweep.controller.bodies import answer_with_file
from isosweep.controller.controller import Controller
from isosweep.controller.events import long_poll
from isosweep.protocol import agent_api
from isosweep.protocol.records import SHA256_PATTERN, Checkpoint, DataDigests, LogKind
from isosweep.storage.code_store import CodeStore

CHECKPOINT_PATH = "/attempt/checkpoint"
CODE_PATH = "/code/"
_MAX_LEASE_THREADS = 2
"""How many threads may serve requests for trials, so that many agents cannot take those that reports need."""
_MAX_QUEUE_SECONDS = 5
"""How long past its own wait a request for a trial may queue for a thread."""
_WRITE_BYTES = 2**20

Token = Annotated[str, Header(alias="Attempt-Token", max_length=64)]
Digest = Annotated[str, Path(pattern=SHA256_PATTERN)]


def lease_routes(controller: Controller, closing: threading.Event) -> APIRouter:
    """Return the routes by which an agent asks for trials and leaves. `closing` is set when the server stops."""
    router = APIRouter()
    lease_threads = asyncio.Semaphore(_MAX_LEASE_THREADS)

    @router.post("/leases")
    async def lease(body: agent_api.LeaseRequest, request: Request) -> agent_api.LeaseReply:
        """Give the agent a trial, waiting for one as long as the request allows."""
        wait = min(body.wait, controller.leases.seconds / 2)  # An idle agent shows that it is alive by asking again.
        queue_deadline = asyncio.get_running_loop().time() + wait + _MAX_QUEUE_SECONDS
        controller.agents.mark_seen(body.agent)

        async def try_lease() -> agent_api.LeaseReply | None:
            """Return None if the agent has gone or has stopped waiting, since its lease would have to expire."""
            try:
                async with asyncio.timeout_at(queue_deadline):
                    await lease_threads.acquire()
            except TimeoutError:
                return None
            try:
                if closing.is_set() or await request.is_disconnected():
                    return None
                return await run_in_threadpool(attempts.lease_trial, controller, body)
            finally:
                lease_threads.release()

        if controller.leases.get(body.token):  # Our reply was lost, and the lease is running down.
            return await run_in_threadpool(attempts.lease_trial, controller, body)
        no_trial = agent_api.LeaseReply()
        reply = await long_poll(controller.services.work_changed, try_lease, lambda found: found != no_trial, wait)
        return reply or no_trial

    @router.delete("/agents/{agent_id}", status_code=204)
    async def leave(agent_id: str) -> None:
        """Forget an agent that is exiting."""
        controller.agents.remove(agent_id)

    return router


def readiness_routes(controller: Controller) -> APIRouter:
    """Return the routes by which an agent gets ready for a sweep, before it has one of its trials."""
    router = APIRouter()

    @router.get(CODE_PATH + "{digest}", response_class=FileResponse)
    def download_code(digest: Digest) -> FileResponse:
        """Return an archive of shipped code."""
        return answer_with_file(CodeStore(controller.state_dir).path(digest))

    @router.post("/data")
    def offer_data(body: agent_api.DataOffer) -> DataDigests:
        """Return the digests of a sweep's data. If it has none yet, the agent's become its own."""
        return attempts.offer_data(controller, body)

    return router


def attempt_routes(controller: Controller) -> APIRouter:
    """Return the routes for the messages of a running attempt."""
    router = APIRouter(prefix="/attempt")

    @router.post("/heartbeat")
    async def heartbeat(token: Token, body: agent_api.Heartbeat) -> agent_api.Renewal:
        """Renew the attempt's lease."""
        renewal = attempts.record_heartbeat(controller, token, body)  # It runs here, so as not to queue for a thread.
        return renewal or await run_in_threadpool(attempts.confirm_lease, controller, token)

    @router.post("/progress", status_code=204)
    def progress(token: Token, body: agent_api.Progress) -> None:
        """Store the trial's batch plan, or a note for the user."""
        attempts.record_progress(controller, token, body)

    @router.post("/reports")
    def reports(token: Token, body: agent_api.Reports) -> agent_api.PruneDecisions:
        """Store several values of the metric, as far as the one at which the trial is pruned."""
        return attempts.add_reports(controller, token, body.reports)

    @router.post("/data-fingerprint")
    def check_data_fingerprint(token: Token, body: agent_api.DataFingerprint) -> agent_api.FingerprintCheck:
        """Check that the trial's data is what the sweep's other trials have had."""
        return attempts.check_data_fingerprint(controller, token, body)

    @router.get("/self-test-params")
    def self_test_params(token: Token) -> agent_api.SelfTestParams:
        """Return parameters that are known to train, with which the agent can test itself."""
        return attempts.find_self_test_params(controller, token)

    @router.post("/outcome")
    def finish(token: Token, body: agent_api.Outcome) -> agent_api.Receipt:
        """End the attempt."""
        return attempts.finish_attempt(controller, token, body)

    return router


def file_routes(controller: Controller) -> APIRouter:
    """Return the routes for an attempt's checkpoints and logs."""
    router = APIRouter()

    @router.put(CHECKPOINT_PATH)
    async def upload(token: Token, checkpoint: Annotated[Checkpoint, Query()], request: Request) -> agent_api.Receipt:
        """Store a checkpoint. The body is the file."""
        await run_in_threadpool(attempts.confirm_lease, controller, token)
        with controller.services.checkpoint_store.receiving(checkpoint) as partial_upload:
            pending = bytearray()
            async for chunk in request.stream():
                pending += chunk
                if len(pending) >= _WRITE_BYTES or not chunk:  # The stream ends with an empty chunk.
                    await asyncio.to_thread(partial_upload.write, bytes(pending))
                    pending.clear()
            await asyncio.to_thread(partial_upload.finish)
            return await run_in_threadpool(attempts.add_checkpoint, controller, token, checkpoint, partial_upload)

    @router.post(CHECKPOINT_PATH)
    def register(token: Token, checkpoint: Checkpoint) -> agent_api.Receipt:
        """Record a checkpoint that the agent has put at the sweep's checkpoint_url."""
        return attempts.add_checkpoint(controller, token, checkpoint, None)

    @router.get(CHECKPOINT_PATH, response_class=FileResponse)
    def download(token: Token, name: str) -> FileResponse:
        """Return the file of one of the trial's checkpoints."""
        return answer_with_file(attempts.checkpoint_file(controller, token, name))

    @router.get("/attempt/previous-history", response_class=Response)
    def previous_history(token: Token) -> Response:
        """Return the end of what the trial's previous attempt gave to W&B, which may not have had time to send it."""
        return Response(attempts.read_previous_history(controller, token), media_type="application/octet-stream")

    @router.put("/attempt/log", status_code=204)
    async def log(token: Token, offset: Annotated[int, Query(ge=0)], request: Request, kind: LogKind = "log") -> None:
        """Store the body, which is a piece of the trial's output or of its history for W&B."""
        await run_in_threadpool(attempts.add_log, controller, token, kind, offset, await request.body())

    return router
