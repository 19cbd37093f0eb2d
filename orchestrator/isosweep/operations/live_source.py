"""Reads sweeps for as long as a dashboard runs, during which the database and the controller may come and go."""

import math
import time
from functools import lru_cache

from isosweep.client.operator_client import OperatorClient
from isosweep.operations.results import ResultSource, find_controller, find_database
from isosweep.protocol.operator_api import AgentRecord
from isosweep.protocol.records import SweepState
from isosweep.settings import Settings
from isosweep.storage.database import Database
from isosweep.storage.reader import NoSweepsError, Reader
from isosweep.storage.results import Results

_LIST_SECONDS = 30
"""How long a controller's list of sweeps is kept, unless its latest sweep changes. It is slow to make."""


def open_live_source(settings: Settings, database: str | None) -> "ControllerSource | DatabaseSource":
    """Return the source for a dashboard: the database if one is named, or else SWEEP_URL, or else the state folder.

    Raises `SweepError` if it cannot be read. The state folder need have no database yet.
    """
    is_named = bool(database or settings.db)
    source: ControllerSource | DatabaseSource
    if settings.url and not is_named:
        source = ControllerSource(OperatorClient(settings))
    else:
        source = DatabaseSource(settings, database or settings.db)
    try:
        source.sweep_states()
    except NoSweepsError:
        if database is not None:
            raise
    return source


class DatabaseSource:
    """Reads a database, and asks the state folder's controller only for its agents."""

    def __init__(self, settings: Settings, database: str | None) -> None:
        self._settings = settings.model_copy(update={"url": None})
        self._database = database
        self._open_reader = lru_cache(1)(_open_reader)
        self._find_controller = lru_cache(1)(lambda _instance: find_controller(self._settings, database))

    def results(self) -> ResultSource:
        return Results(self._reader(), self._settings.home)

    def sweep_states(self) -> dict[str, SweepState]:
        return {stored.spec.name: stored.state for stored in self._reader().all_sweeps()}

    def agents(self) -> list[AgentRecord] | None:
        address = self._settings.running_address()
        client = self._find_controller(address.instance) if address else None
        if client is None:
            self._find_controller.cache_clear()  # One that is starting does not answer yet.
            return None
        return client.agents()

    def database(self) -> Database:
        return find_database(self._settings, self._database)

    def _reader(self) -> Reader:
        address = self._settings.address()
        return self._open_reader(self.database().with_password, address and address.instance)


class ControllerSource:
    """Reads everything through the controller that SWEEP_URL names, with the operator's token."""

    def __init__(self, client: OperatorClient) -> None:
        self._client = client
        self._states: dict[str, SweepState] = {}
        self._listed_at = -math.inf

    def results(self) -> ResultSource:
        return self._client

    def sweep_states(self) -> dict[str, SweepState]:
        latest = self._client.status(None) if self._states else None
        is_stale = time.monotonic() - self._listed_at > _LIST_SECONDS
        if latest is None or is_stale or self._states.get(latest.name) != latest.state:
            self._states = {summary.name: summary.state for summary in self._client.sweeps()}
            self._listed_at = time.monotonic()
        return self._states

    def agents(self) -> list[AgentRecord]:
        return self._client.agents()

    def database(self) -> None:
        return None


def _open_reader(url: str, controller_instance: str | None) -> Reader:
    """Return a reader. Each new controller calls for a new one, since it may have migrated the database."""
    return Reader(Database(url))
