"""Where a command finds a sweep: at the controller that SWEEP_URL names, or else on this machine."""

from typing import TYPE_CHECKING

from isosweep.errors import InputError
from isosweep.home import Home
from isosweep.store.database import Database
from isosweep.store.reader import Reader
from isosweep.store.results import Results

if TYPE_CHECKING:
    from isosweep.client.operators import OperatorClient


def _client(home: Home) -> "OperatorClient":
    from isosweep.client.operators import OperatorClient  # slow to import, and a local database needs none

    return OperatorClient(home)


def results(database: str | None) -> "OperatorClient | Results":
    home = Home.load()
    if home.url and database is None:
        return _client(home)
    return Results(Reader(local_database(home, database)), home.home)


def local_database(home: Home, given: str | None) -> Database:
    """By default, that of this machine's latest controller."""
    latest = home.address()
    database = Database(given or home.db or (latest.database if latest else home.default_database))
    if database.file is not None and not database.file.exists():
        raise InputError(f"There are no sweeps yet ({database} does not exist). Start one with `sweep launch FILE`.")
    return database


def running_controller(home: Home, database: str | None) -> "OperatorClient | None":
    if home.url and database is None:
        return _client(home)
    if home.address() is None:
        return None
    client = _client(home.model_copy(update={"url": None}))
    address = client.local_address()
    return client if address and str(Database(address.database)) == str(local_database(home, database)) else None
