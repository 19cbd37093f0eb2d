"""Turns the errors that end a request into answers, each with an HTTP status and a code that clients act on."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from isosweep.checkpoints.store import DiskFullError
from isosweep.controller.leases import LeaseEndedError
from isosweep.errors import InputError, NoSuchSweepError, valid_unicode
from isosweep.protocol.records import ErrorAnswer, ErrorCode
from isosweep.storage.database import Unavailable


class NoSuchFileError(Exception):
    """The request is for a file that the controller does not have."""


class TooLargeError(Exception):
    """The request's body is past a limit."""


class WrongVersionError(Exception):
    """The client has another protocol number than the controller."""


_ANSWERS: dict[type[Exception], tuple[int, ErrorCode]] = {
    NoSuchSweepError: (400, "no_such_sweep"),
    InputError: (400, "bad_input"),
    ClientDisconnect: (400, "bad_input"),
    NoSuchFileError: (404, "no_such_file"),
    LeaseEndedError: (409, "lease_ended"),
    TooLargeError: (413, "bad_input"),
    WrongVersionError: (426, "wrong_version"),
    Unavailable: (503, "database_unavailable"),
    DiskFullError: (507, "disk_full"),
}
"""The status and the code of each kind of error. A subclass comes before its base."""
_CODE_BY_STATUS: dict[int, ErrorCode] = {401: "token_refused", 403: "token_refused", 404: "no_such_route"}


def add_handlers(app: FastAPI) -> None:
    """Make the application answer each of these errors with an `ErrorAnswer`."""

    async def handle(request: Request, error: Exception) -> JSONResponse:
        return answer_to(error)

    for error_type in (*_ANSWERS, RequestValidationError, HTTPException):
        app.add_exception_handler(error_type, handle)


def answer_to(error: Exception) -> JSONResponse:
    """Return the answer to a request that has ended with this error."""
    if isinstance(error, RequestValidationError):
        return JSONResponse(ErrorAnswer(code="bad_input", detail=_describe_invalid_request(error)).model_dump(), 422)
    if isinstance(error, HTTPException):
        answer = ErrorAnswer(code=_CODE_BY_STATUS.get(error.status_code, "bad_input"), detail=error.detail)
        return JSONResponse(answer.model_dump(), error.status_code, error.headers)
    status, code = next(found for error_type, found in _ANSWERS.items() if isinstance(error, error_type))
    answer = ErrorAnswer(code=code, detail=str(error) or "This attempt's lease has ended.")
    return JSONResponse(answer.model_dump(), status)


def _describe_invalid_request(error: RequestValidationError) -> str:
    """Return the first few problems in a line. FastAPI's own answer repeats the input, which may hold a secret."""
    problems = []
    for problem in error.errors()[:5]:
        location = ".".join(map(str, problem["loc"]))
        problems.append(f"{location[:300]}: {problem['msg'][:300]}")
    return valid_unicode("; ".join(problems))
