"""Serves optuna-dashboard on loopback, read-only and behind a token, since it has no login and can delete studies."""

import socketserver
import warnings
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit
from wsgiref import simple_server
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment
from wsgiref.util import request_uri

import optuna
import optuna_dashboard

from isosweep.analysis.token_guard import TokenGuard
from isosweep.errors import InputError
from isosweep.settings import is_loopback
from isosweep.storage.database import Database

_DEFAULT_PORT = 7712


def make_server(database: Database, port: int | None) -> tuple[simple_server.WSGIServer, str]:
    """Return the dashboard's server, bound to loopback, and the address to open, which holds a new token.

    With no `port`, it takes the default or else any free one. Raises `InputError` if it cannot listen.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", module="optuna")
    with database.used():
        url = database.read_only.render_as_string(hide_password=False)
        storage = optuna.storages.RDBStorage(url, engine_kwargs=database.options, skip_table_creation=True)
    guard = TokenGuard(_allow_only_local_reads(_redirect_root(optuna_dashboard.wsgi(storage))))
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


def _redirect_root(app: WSGIApplication) -> WSGIApplication:
    """Wrap optuna-dashboard, whose own redirect to its first page drops the query, and with it curl's token."""

    def redirecting_app(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if request["PATH_INFO"] != "/":
            return app(request, start_response)
        start_response("302 Found", [("Location", request_uri(request | {"PATH_INFO": "/dashboard"}))])
        return []

    return redirecting_app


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
