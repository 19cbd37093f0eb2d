"""Guards a WSGI application with a token, which a browser gives once in the address and afterwards in a cookie."""

import secrets
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl, urlencode
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment
from wsgiref.util import request_uri

from starlette.requests import cookie_parser

_QUERY_KEY = "token"
_REFUSAL = (
    b"This page needs a token. Open the whole address that `sweep dashboard` printed in its terminal, which ends with "
    b"?token=... Each start of the command makes a new one.\n"
)


class TokenGuard:
    """Refuses every request that lacks the token, and passes the others on to an application.

    A browser that opens an address with the token gets a cookie, and is sent on to the same address without the token.
    Any other client, such as curl, is answered at once.

    Attributes:
        query: What to put after the "?" of an address. It holds the token, which is new for each guard.
    """

    def __init__(self, app: WSGIApplication) -> None:
        self._app = app
        self._token = secrets.token_hex(24)
        self.query = urlencode({_QUERY_KEY: self._token})

    def __call__(self, request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        added_headers = [("Referrer-Policy", "no-referrer")]

        def respond(status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Any:
            return start_response(status, headers + added_headers, exc_info)

        query = parse_qsl(request.get("QUERY_STRING", ""), keep_blank_values=True)
        cookies = cookie_parser(request.get("HTTP_COOKIE", ""))
        cookie_name = _cookie_name(request)
        if self._is_token(dict(query).get(_QUERY_KEY, "")):
            # With SameSite=Strict, a browser that has followed a link would hold the cookie back after the redirect.
            added_headers.append(("Set-Cookie", f"{cookie_name}={self._token}; Path=/; HttpOnly; SameSite=Lax"))
            if "text/html" in request.get("HTTP_ACCEPT", ""):
                other_keys = urlencode([(key, value) for key, value in query if key != _QUERY_KEY])
                respond("302 Found", [("Location", request_uri(request | {"QUERY_STRING": other_keys}))])
                return []
        elif not self._is_token(cookies.get(cookie_name, "")):
            respond("403 Forbidden", [("Content-Type", "text/plain; charset=utf-8")])
            return [_REFUSAL]
        return self._app(request, respond)

    def _is_token(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(), self._token.encode())


def _cookie_name(request: WSGIEnvironment) -> str:
    """Return a name that has the port in it, because a browser shares its cookies among all ports of a host.

    The port is the one that the browser has asked for, which behind a forward differs from the server's.
    """
    port = request.get("HTTP_HOST", "").rpartition(":")[2]
    return f"isosweep-token-{port if port.isdecimal() else 80}"
