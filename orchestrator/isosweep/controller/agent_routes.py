"""Routes that agents call. Those under /attempt act only on the trial that their Attempt-Token holds."""

import asyncio
import threading
from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse

from isosweep.controller import attempts
from isosweep.controller.controller import Controller
from isosweep.controller.events import long_poll
from isosweep.protocol import agent_api
from isosweep.protocol.records import Checkpoint, LogKind

UPLOAD = "/attempt/checkpoint"
_QUEUE_SECONDS = 5
_WRITE_BYTES = 2**20

Token = Annotated[str, Header(alias="Attempt-Token", max_length=64)]


def lease_routes(controller: Controller, closing: threading.Event) -> APIRouter:
    router = APIRouter()
    turn = asyncio.Semaphore(2)  # a crowd that wants trials must not take the threads that reports need

    @router.post("/leases")
    async def lease(asked: agent_api.LeaseRequest, request: Request) -> agent_api.LeaseReply:
        wait = min(asked.wait, controller.leases.seconds / 2)  # an idle agent is known to be alive by asking again
        latest = asyncio.get_running_loop().time() + wait + _QUEUE_SECONDS
        controller.roster.hear(asked.agent)

        async def look() -> agent_api.LeaseReply | None:
            """A lease for an agent that has gone, or has stopped waiting for the reply, would have to expire."""
            try:
                async with asyncio.timeout_at(latest):
                    await turn.acquire()
            except TimeoutError:
                return None
            try:
                gone = closing.is_set() or await request.is_disconnected()
                return None if gone else await run_in_threadpool(attempts.lease, controller, asked)
            finally:
                turn.release()

        def is_answer(reply: agent_api.LeaseReply | None) -> bool:
            return reply != agent_api.LeaseReply()

        if controller.leases.get(asked.token):  # our reply was lost, and the lease is running down
            return await run_in_threadpool(attempts.lease, controller, asked)
        reply = await long_poll(controller.services.work, look, is_answer, wait) or agent_api.LeaseReply()
        if not is_answer(reply) and (reason := attempts.why_too_old(controller, asked.agent)):
            raise HTTPException(503, reason)  # the one answer that every released agent prints, and outlives
        return reply

    @router.delete("/agents/{agent_id}", status_code=204)
    async def leave(agent_id: str) -> None:
        controller.roster.remove(agent_id)

    return router


def attempt_routes(controller: Controller) -> APIRouter:
    router = APIRouter(prefix="/attempt")

    @router.post("/heartbeat")
    async def heartbeat(token: Token, beat: agent_api.Heartbeat) -> agent_api.Renewal:
        renewal = attempts.heartbeat(controller, token, beat)  # here, since it must not queue for a thread
        return renewal or await run_in_threadpool(attempts.confirm, controller, token)

    @router.post("/progress", status_code=204)
    def progress(token: Token, news: agent_api.Progress) -> None:
        attempts.progress(controller, token, news)

    @router.post("/report")
    def report(token: Token, validation: agent_api.Report) -> agent_api.PruneDecision:
        return attempts.report(controller, token, validation)

    @router.post("/reports")
    def reports(token: Token, queued: agent_api.Reports) -> agent_api.PruneDecisions:
        for validation in queued.reports:
            if attempts.report(controller, token, validation).prune:
                return agent_api.PruneDecisions(pruned_at=validation.step)
        return agent_api.PruneDecisions()

    @router.post("/labels")
    def attest(token: Token, labels: agent_api.DataFingerprint) -> agent_api.FingerprintCheck:
        return attempts.attest(controller, token, labels)

    @router.get("/control")
    def control(token: Token) -> agent_api.SelfTestParams:
        return attempts.control(controller, token)

    @router.post("/outcome")
    def finish(token: Token, outcome: agent_api.Outcome) -> agent_api.Receipt:
        return attempts.finish(controller, token, outcome)

    return router


def file_routes(controller: Controller) -> APIRouter:
    router = APIRouter()

    @router.put(UPLOAD)
    async def upload(token: Token, point: Annotated[Checkpoint, Query()], request: Request) -> agent_api.Receipt:
        """The body is the file."""
        await run_in_threadpool(attempts.confirm, controller, token)
        with controller.services.archive.receiving(point) as draft:
            pending = bytearray()
            async for chunk in request.stream():
                pending += chunk
                if len(pending) >= _WRITE_BYTES or not chunk:
                    await asyncio.to_thread(draft.write, bytes(pending))
                    pending.clear()
            await asyncio.to_thread(draft.seal)
            return await run_in_threadpool(attempts.add_checkpoint, controller, token, point, draft)

    @router.post(UPLOAD)
    def register(token: Token, point: Checkpoint) -> agent_api.Receipt:
        """For a file that the agent has put at the sweep's checkpoint_url."""
        return attempts.add_checkpoint(controller, token, point, None)

    @router.get(UPLOAD, response_class=FileResponse)
    def download(token: Token, name: str) -> FileResponse:
        if (path := attempts.checkpoint_file(controller, token, name)) is None:
            raise HTTPException(404, "The controller has no such file.")
        return FileResponse(path)

    @router.get("/attempt/previous-history", response_class=Response)
    def previous_history(token: Token) -> Response:
        """The end of what the trial's previous attempt gave to W&B, which may not have had time to send it."""
        return Response(attempts.previous_history(controller, token), media_type="application/octet-stream")

    @router.put("/attempt/log", status_code=204)
    async def log(token: Token, offset: Annotated[int, Query(ge=0)], request: Request, kind: LogKind = "log") -> None:
        """The body is a piece of the trial's output, or of its history for W&B."""
        await run_in_threadpool(attempts.add_log, controller, token, kind, offset, await request.body())

    return router
