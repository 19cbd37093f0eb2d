"""Naming a database, opening it, and bringing it to the current version."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DatabaseError, DBAPIError, InterfaceError, OperationalError

from isosweep.errors import InputError, SweepError

VERSION = "0003"
VERSION_TABLE = "isosweep_version"
"""Apart from `alembic_version`, which is Optuna's."""

_FORMS = "--db takes a SQLite file, as a path or as sqlite:///PATH, or postgresql://USER:PASSWORD@HOST/DATABASE."
_POSTGRES_OPTIONS = {"connect_timeout": 5, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 30_000}


class Unavailable(SweepError):
    """The database is down, or its disk is full. What was asked may be asked again."""


class Database:
    """As a string it has no password."""

    def __init__(self, given: str) -> None:
        try:
            url = make_url(given) if "://" in given else URL.create("sqlite", database=given)
        except (ArgumentError, ValueError):
            raise InputError(_FORMS) from None
        self.file: Path | None = None
        if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
            self.file = Path(url.database or "").expanduser().absolute()
            self.url = URL.create("sqlite", database=str(self.file))
        elif url.get_backend_name() not in ("postgres", "postgresql"):
            raise InputError(_FORMS)
        elif "@" in f"{url.host}{url.database}":
            raise InputError("The database's password holds an @. Write that as %40.")
        elif find_spec("psycopg") is None:
            raise InputError("PostgreSQL needs psycopg. Install isosweep with its extra: pip install 'PATH[postgres]'.")
        else:
            self.url = url.set(drivername="postgresql+psycopg")

    def __str__(self) -> str:
        if self.file is not None:
            return str(self.file)
        shown = self.url.set(drivername="postgresql").difference_update_query(["password", "sslpassword"])
        return shown.render_as_string(hide_password=True)

    @property
    def with_password(self) -> str:
        return self.url.render_as_string(hide_password=False)

    @property
    def read_only(self) -> URL:
        if self.file is not None:
            return self.url.set(database=f"file:{quote(str(self.file))}", query={"mode": "ro", "uri": "true"})
        return self.url.update_query_dict({"options": "-c default_transaction_read_only=on"})

    @property
    def options(self) -> dict[str, Any]:
        """For any engine on it."""
        if self.file is not None:
            return {"connect_args": {"timeout": 30}}
        return {"connect_args": _POSTGRES_OPTIONS, "pool_pre_ping": True}

    def engine(self, **options: Any) -> Engine:
        engine = create_engine(self.url, **self.options | options)
        if self.file is not None:
            # Python's sqlite3 begins no transaction for reads or for CREATE TABLE, so we begin them all ourselves.
            event.listen(engine, "connect", lambda connection, _: setattr(connection, "isolation_level", None))
            event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        return engine

    @contextmanager
    def used(self) -> Iterator[None]:
        """Turns the driver's errors into `Unavailable`, also those that Optuna has wrapped in its own."""
        try:
            yield
        except Exception as error:
            cause = error if isinstance(error, DBAPIError) else error.__cause__
            is_corrupt = type(cause) is DatabaseError  # SQLite's "file is not a database"
            if isinstance(cause, DBAPIError) and (is_corrupt or isinstance(cause, OperationalError | InterfaceError)):
                raise Unavailable(self.explain(cause)) from None
            raise

    def explain(self, error: DBAPIError) -> str:
        problem = (str(error.orig).strip() or "no reason given").splitlines()[0]
        is_full = any(sign in problem for sign in ("is full", "No space left", "disk I/O error"))
        fix = "Free some space on its disk; nothing is damaged." if is_full else "Check --db and the database itself."
        return f"Cannot use the database {self}: {problem}. {fix}"


def stored_version(database: Database, connection: Connection) -> str | None:
    """Return the version of our tables, or None if there are none yet. Raises `SweepError` if it is a newer one."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    version: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if version is not None and version > VERSION:
        raise SweepError(f"{database} was written by a newer isosweep. Upgrade this one; nothing was changed.")
    return version


def migrate(database: Database, engine: Engine) -> None:
    """Bring the tables to the current version, in one transaction. Only the database's owner may call this."""
    try:
        with engine.begin() as connection:
            if stored_version(database, connection) != VERSION:
                _upgrade(connection)
    except DBAPIError as error:
        raise SweepError(database.explain(error)) from None


def _upgrade(connection: Connection) -> None:
    from alembic import command, config  # slow to import, and rarely needed

    settings = config.Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    command.upgrade(settings, "head")
