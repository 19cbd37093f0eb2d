"""Starts optuna-dashboard on a read-only connection to the database, when a request first asks for it."""

import threading
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import optuna

from isosweep.analysis.dashboard.source import Source
from isosweep.errors import InputError, advise_extra


class OptunaApp:
    """Is optuna-dashboard's WSGI application. A request raises `InputError` if it is not available."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._is_installed = find_spec("optuna_dashboard") is not None
        self._lock = threading.Lock()
        self._app: WSGIApplication | None = None

    @property
    def is_available(self) -> bool:
        """Whether the extra is installed, and the sweeps are read from a database."""
        return self._is_installed and self._source.database() is not None

    def __call__(self, request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        with self._lock:
            self._app = self._app or self._start()
        return self._app(request, start_response)

    def _start(self) -> WSGIApplication:
        if not self._is_installed:
            raise InputError(f"This path is optuna-dashboard's, which is an extra. {advise_extra('dashboard')}")
        database = self._source.database()
        if database is None:
            raise InputError("optuna-dashboard reads the database. Run this on the controller's machine, or give --db.")
        import optuna_dashboard

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", module="optuna")
        with database.used():
            url = database.read_only.render_as_string(hide_password=False)
            storage = optuna.storages.RDBStorage(url, engine_kwargs=database.options, skip_table_creation=True)
        app: WSGIApplication = optuna_dashboard.wsgi(storage)
        return app
