"""optuna-dashboard, which has no login and can delete studies, made read-only and kept to this machine."""

import socketserver
import warnings
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlsplit
from wsgiref import simple_server

import optuna
import optuna_dashboard

from isosweep.errors import InputError
from isosweep.settings import is_loopback
from isosweep.storage.database import Database

DEFAULT_PORT = 7712


class _Server(socketserver.ThreadingMixIn, simple_server.WSGIServer):
    daemon_threads = True


class _Quiet(simple_server.WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        """The page asks every few seconds."""


def server(database: Database, port: int | None) -> simple_server.WSGIServer:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", module="optuna")
    with database.used():
        url = database.read_only.render_as_string(hide_password=False)
        storage = optuna.storages.RDBStorage(url, engine_kwargs=database.options, skip_table_creation=True)
    application = _guarded(optuna_dashboard.wsgi(storage))
    for each in [DEFAULT_PORT, 0] if port is None else [port]:
        try:
            return simple_server.make_server("127.0.0.1", each, application, _Server, _Quiet)
        except OSError as error:
            problem = error.strerror
    raise InputError(f"Cannot listen on port {port}: {problem}. Choose another --port, or 0 for a free one.")


def _guarded(application: Any) -> Callable[..., Iterable[bytes]]:
    def guarded(request: dict[str, Any], respond: Callable[..., Any]) -> Any:
        """A page elsewhere can point its own host name at loopback, so the name is checked too."""
        if not is_loopback(urlsplit(f"//{request.get('HTTP_HOST', '')}").hostname or ""):
            status, reason = "403 Forbidden", "Open this dashboard as localhost."
        elif request["REQUEST_METHOD"] not in ("GET", "HEAD"):
            status, reason = "405 Method Not Allowed", "This dashboard is read-only. Steer with the sweep command."
        else:
            return application(request, respond)
        respond(status, [("Content-Type", "application/json"), ("Allow", "GET, HEAD")])
        return [f'{{"reason": "{reason}"}}'.encode()]

    return guarded
