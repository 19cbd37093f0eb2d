"""The application: who may call what, and which status each error has."""

import secrets
import threading
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import ClientDisconnect

from isosweep.controller.api import for_agents, for_operators
from isosweep.controller.api.limits import BodyLimit
from isosweep.controller.api.metrics import Metrics
from isosweep.controller.controller import Controller
from isosweep.controller.leases import StaleAttempt
from isosweep.errors import InputError
from isosweep.home import Role
from isosweep.store.archive import NoRoom
from isosweep.store.database import Unavailable

_STATUSES = {InputError: 400, ClientDisconnect: 400, StaleAttempt: 409, Unavailable: 503, NoRoom: 507}
_bearer = HTTPBearer(auto_error=False)


def create_app(controller: Controller, tokens: Mapping[Role, str], instance: str, closing: threading.Event) -> FastAPI:
    app, metrics = FastAPI(title="isosweep controller", version="1", docs_url=None, redoc_url=None), Metrics(controller)
    app.add_middleware(BodyLimit, unlimited=f"/v1{for_agents.UPLOAD}")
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

    app.include_router(for_operators.steering_routes(controller, closing), prefix="/v1", dependencies=operator)
    app.include_router(for_operators.file_routes(controller), prefix="/v1", dependencies=operator)
    app.include_router(for_operators.result_routes(controller), prefix="/v1", dependencies=anyone)
    app.include_router(for_agents.lease_routes(controller, closing), prefix="/v1", dependencies=anyone)
    app.include_router(for_agents.attempt_routes(controller), prefix="/v1", dependencies=anyone)
    app.include_router(for_agents.file_routes(controller), prefix="/v1", dependencies=anyone)
    return app


async def _refuse(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):  # FastAPI's own answer repeats the input, which may be a token
        problems = (f"{'.'.join(map(str, item['loc']))[:300]}: {item['msg'][:300]}" for item in error.errors()[:5])
        return JSONResponse({"detail": "; ".join(problems).encode(errors="replace").decode()}, 422)
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error) or "This attempt's lease has ended."}, status)
