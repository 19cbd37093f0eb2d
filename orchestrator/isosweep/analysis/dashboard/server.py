"""Serves the dashboard on loopback, read-only and behind a token. optuna-dashboard alone could delete studies."""

import socketserver
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit
from wsgiref import simple_server
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from isosweep.analysis.dashboard.app import DashboardApp
from isosweep.analysis.dashboard.source import Source
from isosweep.analysis.dashboard.token_guard import TokenGuard
from isosweep.errors import InputError
from isosweep.settings import is_loopback

_DEFAULT_PORT = 7712


def make_server(source: Source, port: int | None) -> tuple[simple_server.WSGIServer, str]:
    """Return the dashboard's server, bound to loopback, and the address to open, which holds a new token.

    With no `port`, it takes the default or else any free one. Raises `InputError` if it cannot listen.
    """
    guard = TokenGuard(_allow_only_local_reads(DashboardApp(source)))
    server = _listen(guard, port)
    return server, f"http://127.0.0.1:{server.server_port}/?{guard.query}"


def _listen(app: WSGIApplication, port: int | None) -> simple_server.WSGIServer:
    candidates = [_DEFAULT_PORT, 0] if port is None else [port]
    for candidate in candidates:
        try:
            return simple_server.make_server("127.0.0.1", candidate, app, _ThreadingServer, _SilentHandler)
        except OSError as error:
            problem = error.strerror
    raise InputError(f"Cannot listen on port {port}: {problem}. Choose another --port, or 0 for a free one.")


def _allow_only_local_reads(app: WSGIApplication) -> WSGIApplication:
    """Wrap an application so that it refuses any request that could change something, or that names another host."""

    def guarded_app(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        host = urlsplit(f"//{request.get('HTTP_HOST', '')}").hostname or ""
        if not is_loopback(host):
            return _refuse(start_response, "403 Forbidden", "Open this dashboard as localhost.")
        if request["REQUEST_METHOD"] not in ("GET", "HEAD"):
            reason = "This dashboard is read-only. Use the sweep command to change a sweep."
            return _refuse(start_response, "405 Method Not Allowed", reason)
        return app(request, start_response)

    return guarded_app


def _refuse(start_response: StartResponse, status: str, reason: str) -> list[bytes]:
    start_response(status, [("Content-Type", "application/json"), ("Allow", "GET, HEAD")])
    return [f'{{"reason": "{reason}"}}'.encode()]


class _ThreadingServer(socketserver.ThreadingMixIn, simple_server.WSGIServer):
    """Answers each request in a thread, which does not keep the process alive."""

    daemon_threads = True


class _SilentHandler(simple_server.WSGIRequestHandler):
    """Logs no requests, since an address may hold the token, and the page sends one every few seconds."""

    def log_message(self, format: str, *args: Any) -> None:
        pass
