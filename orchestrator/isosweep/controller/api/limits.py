"""Refusing a body that is too large or too deep, before anything is built from it."""

import re

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from isosweep.protocol.records import MAX_BODY_BYTES
from isosweep.sweepfile.document import MAX_DEPTH

_MAX_DEPTH = MAX_DEPTH + 8
_TOO_LARGE = f"A request may be at most {MAX_BODY_BYTES // 2**20} MiB."


class BodyLimit:
    """`unlimited` is the path that streams checkpoints, each of which states its own size."""

    def __init__(self, app: ASGIApp, unlimited: str) -> None:
        self._app, self._unlimited = app, unlimited

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["path"], scope["method"]) == (self._unlimited, "PUT"):
            return await self._app(scope, receive, send)
        headers, body, more = Headers(scope=scope), bytearray(), True
        too_large = int(headers.get("content-length", 0)) > MAX_BODY_BYTES
        while more and not too_large:
            message = await receive()
            if message["type"] != "http.request":
                return None
            body += message["body"]
            more, too_large = message.get("more_body", False), len(body) > MAX_BODY_BYTES
        if too_large or (scope["method"] == "POST" and _is_too_deep(body)):
            detail = _TOO_LARGE if too_large else f"Values may be nested at most {MAX_DEPTH} deep."
            return await JSONResponse({"detail": detail}, 413)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, again, send)


def _is_too_deep(body: bytearray) -> bool:
    if body.count(b"[") + body.count(b"{") <= _MAX_DEPTH:
        return False
    outside_strings = b"".join(body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    brackets = re.sub(rb"[^\[\]]+", b"", outside_strings.translate(bytes.maketrans(b"{}", b"[]")))
    for _ in range(_MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)
