"""Reads a request's body up to a limit, and sends a file as an answer's body."""

from pathlib import Path

from fastapi import Request
from fastapi.responses import FileResponse

from isosweep.controller.error_answers import NoSuchFileError, TooLargeError


def answer_with_file(path: Path | None) -> FileResponse:
    """Return the answer that sends a file. Raises `NoSuchFileError` if there is none."""
    if path is None or not path.is_file():
        raise NoSuchFileError("The controller has no such file.")
    return FileResponse(path)


async def read_body(request: Request, max_bytes: int, too_large: str) -> bytes:
    """Return a request's body. Raises `TooLargeError` with the message `too_large` as soon as it is past the limit."""
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise TooLargeError(too_large)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise TooLargeError(too_large)
    return bytes(body)
