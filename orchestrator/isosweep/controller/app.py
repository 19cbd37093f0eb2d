"""Builds the HTTP application: which clients may call what, and the limits on a request's body."""

import re
import secrets
import threading
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from isobatch import PROTOCOL
from isosweep.controller import agent_routes, bodies, error_answers, operator_routes
from isosweep.controller.controller import Controller
from isosweep.controller.error_answers import TooLargeError, WrongVersionError
from isosweep.controller.metrics import Metrics
from isosweep.protocol.records import CLIENT_HEADER, MAX_BODY_BYTES
from isosweep.settings import Role
from isosweep.sweepfile.yaml_reader import MAX_DEPTH

_MAX_BODY_DEPTH = MAX_DEPTH + 8
"""A sweep file's limit on nesting, with room for the message around it."""
_bearer = HTTPBearer(auto_error=False)


def create_app(controller: Controller, tokens: Mapping[Role, str], instance: str, closing: threading.Event) -> FastAPI:
    """Return the controller's application.

    `instance` tells this run of the controller from any other. Setting `closing` makes the long polls return.
    """
    app = FastAPI(title="isosweep controller", version="1", docs_url=None, redoc_url=None)
    metrics = Metrics(controller)
    upload_paths = (f"/v1{agent_routes.CHECKPOINT_PATH}", f"/v1{agent_routes.CODE_PATH}")
    app.add_middleware(BodyLimitMiddleware, upload_paths=upload_paths)
    app.add_middleware(metrics.timing_middleware)
    error_answers.add_handlers(app)
    operator_only = [_require_token(tokens, "operator"), Depends(_check_protocol)]
    any_role = _require_token(tokens, "operator", "agent")
    any_token = [any_role, Depends(_check_protocol)]

    @app.get("/healthz")
    async def health(response: Response) -> dict[str, str]:
        """Answer 503 while the database cannot be used. The controller recovers by itself."""
        is_healthy = controller.is_healthy
        response.status_code = 200 if is_healthy else 503
        return {"status": "ok" if is_healthy else "database unavailable", "instance": instance}

    @app.get("/metrics", response_class=Response)
    def prometheus() -> Response:
        """Return the metrics. They are totals with no names, so they need no token."""
        return metrics.render()

    @app.get("/v1/agent-token", dependencies=any_token)
    async def agent_token() -> str:
        """Return the agents' token, so that an operator can start agents on a cluster without giving them its own."""
        return tokens["agent"]

    app.include_router(operator_routes.action_routes(controller, closing), prefix="/v1", dependencies=operator_only)
    app.include_router(operator_routes.result_routes(controller), prefix="/v1", dependencies=operator_only)
    app.include_router(operator_routes.status_routes(controller, any_role), prefix="/v1", dependencies=any_token)
    app.include_router(agent_routes.lease_routes(controller, closing), prefix="/v1", dependencies=any_token)
    app.include_router(agent_routes.readiness_routes(controller), prefix="/v1", dependencies=any_token)
    app.include_router(agent_routes.attempt_routes(controller), prefix="/v1", dependencies=any_token)
    app.include_router(agent_routes.file_routes(controller), prefix="/v1", dependencies=any_token)
    return app


class BodyLimitMiddleware:
    """Refuses a body that is too large or too deeply nested, before anything is built from it.

    A PUT under one of `upload_paths` is exempt, because its route streams the file and limits it itself. Starlette's
    `RequestBodyLimitMiddleware` will not do, since it puts plain text in place of our `ErrorAnswer`.
    """

    def __init__(self, app: ASGIApp, upload_paths: tuple[str, ...]) -> None:
        self._app = app
        self._upload_paths = upload_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"] == "PUT" and scope["path"].startswith(self._upload_paths)):
            await self._app(scope, receive, send)
            return

        try:
            too_large = f"A request may be at most {MAX_BODY_BYTES // 2**20} MiB."
            body = await bodies.read_body(Request(scope, receive), MAX_BODY_BYTES, too_large)
            if scope["method"] == "POST" and _is_too_deep(body):
                raise TooLargeError(f"Values may be nested at most {MAX_DEPTH} deep.")
        except (TooLargeError, ClientDisconnect) as error:
            await error_answers.answer_to(error)(scope, receive, send)
        else:
            await self._app(scope, _replay_body(body, receive), send)


def _replay_body(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that first gives the body which has already been read."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


def _is_too_deep(body: bytes) -> bool:
    """Return whether JSON is nested past the limit, without parsing it."""
    if body.count(b"[") + body.count(b"{") <= _MAX_BODY_DEPTH:
        return False
    without_escapes = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(without_escapes.split(b'"')[::2])
    all_square = outside_strings.translate(bytes.maketrans(b"{}", b"[]"))
    brackets = re.sub(rb"[^\[\]]+", b"", all_square)
    for _ in range(_MAX_BODY_DEPTH):
        brackets = brackets.replace(b"[]", b"")  # Each pass removes the innermost level.
    return bool(brackets)


def _require_token(tokens: Mapping[Role, str], *roles: Role) -> Any:
    """Return a dependency that refuses a request unless it has the token of one of these roles, and gives its role."""

    async def check_token(credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]) -> Role:
        given = credentials.credentials.encode() if credentials else b""
        matches = [role for role, token in tokens.items() if token and secrets.compare_digest(given, token.encode())]
        if not matches:
            raise HTTPException(401, "The token is missing or wrong.", {"WWW-Authenticate": "Bearer"})
        if matches[0] not in roles:
            raise HTTPException(403, "That needs the operator's token, and this is the agents'.")
        return matches[0]

    return Depends(check_token)


async def _check_protocol(protocol: Annotated[str | None, Header(alias=CLIENT_HEADER)] = None) -> None:
    """Refuse a client that has another protocol number, or none."""
    if protocol != str(PROTOCOL):
        raise WrongVersionError(
            f"The controller has another version of isosweep (protocol {PROTOCOL}). Upgrade the controller, its agents "
            f"and this machine to the same version. A client of your own must send `{CLIENT_HEADER}: {PROTOCOL}`."
        )
