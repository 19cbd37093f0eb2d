"""Opening a database and bringing it to the current version."""

from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError

from isosweep.errors import InputError, SweepError

VERSION = "0001"
VERSION_TABLE = "isosweep_version"
"""Apart from `alembic_version`, which is Optuna's."""


def database_file(database: str) -> Path:
    """The file behind a SQLite URL or a plain path."""
    try:
        url = make_url(database if "://" in database else f"sqlite:///{database}")
    except (ArgumentError, ValueError):
        url = None
    if url is None or url.drivername != "sqlite" or url.database in (None, "", ":memory:"):
        raise InputError("--db takes a SQLite file, as a path or as sqlite:///PATH.")
    return Path(url.database or "").expanduser().absolute()


def open_database(database: str) -> Engine:
    path = database_file(database)
    engine = create_engine(f"sqlite:///{path}", connect_args={"timeout": 30, "isolation_level": None})
    # Python's sqlite3 begins no transaction for reads or for CREATE TABLE, so we begin them all ourselves.
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    try:
        with engine.begin() as connection:
            if _version(connection) != VERSION:
                _migrate(connection, path)
    except DBAPIError as error:
        raise SweepError(f"Cannot open the database {path}: {error.orig}. Check --db and SWEEP_HOME.") from None
    return engine


def _version(connection: Connection) -> Any:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))


def _migrate(connection: Connection, path: Path) -> None:
    from alembic import command, config, util  # slow to import, and rarely needed

    settings = config.Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    try:
        command.upgrade(settings, "head")
    except util.CommandError:
        raise SweepError(f"{path} was written by a newer isosweep. Upgrade this one; nothing was changed.") from None
