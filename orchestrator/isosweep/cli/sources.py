"""Where a command finds a sweep: at the controller that SWEEP_URL names, or else on this machine."""

from typing import TYPE_CHECKING

from isosweep.errors import InputError
from isosweep.settings import Settings
from isosweep.storage.database import Database
from isosweep.storage.reader import Reader
from isosweep.storage.results import Results

if TYPE_CHECKING:
    from isosweep.client.operator_client import OperatorClient


def _client(home: Settings) -> "OperatorClient":
    from isosweep.client.operator_client import OperatorClient  # slow to import, and a local database needs none

    return OperatorClient(home)


def results(database: str | None) -> "OperatorClient | Results":
    home = Settings.load()
    if home.url and database is None:
        return _client(home)
    return Results(Reader(local_database(home, database)), home.home)


def local_database(home: Settings, given: str | None) -> Database:
    """By default, that of this state folder's latest controller."""
    named = given or home.db
    database = Database(named) if named else _latest_database(home)
    if database.file is not None and not database.file.exists():
        raise InputError(f"There are no sweeps yet ({database} does not exist). Start one with `sweep launch FILE`.")
    return database


def running_controller(home: Settings, database: str | None) -> "OperatorClient | None":
    if home.url and database is None:
        return _client(home)
    if (latest := home.address()) is None:
        return None
    client = _client(home.model_copy(update={"url": None}))
    if str(Database(latest.database)) != str(local_database(home, database)):
        return None
    return client if client.has_local_controller() else None


def _latest_database(home: Settings) -> Database:
    """In a folder that was copied or moved, this is the copy of the database, and never the original."""
    recorded, origin = home.recorded_address(), home.copied_from()
    database = Database(recorded.database if recorded else home.default_database)
    if origin is None:
        return database
    if database.file is not None and database.file.is_relative_to(origin):
        return Database(str(home.home / database.file.relative_to(origin)))
    raise InputError(
        f"{home.home} was copied or moved from {origin}, whose database is outside it: {database}. "
        "Name the database to use, with --db or SWEEP_DB."
    )
