"""Opens a database, locks it against a second controller, and migrates it to the current version."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock, Timeout
from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DatabaseError, DBAPIError, InterfaceError, OperationalError

from isosweep.errors import InputError, SweepError, advise_extra

VERSION = "0011"
VERSION_TABLE = "isosweep_version"
"""The table that holds our version. `alembic_version` is Optuna's."""

_BAD_URL = "--db takes a SQLite file, as a path or as sqlite:///PATH, or postgresql://USER:PASSWORD@HOST/DATABASE."
_POSTGRES_OPTIONS = {"connect_timeout": 5, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 30_000}
_ADVISORY_KEY = int.from_bytes(b"isosweep")
_LOCK_WAIT_SECONDS = 1
"""How long to wait for the lock, since PostgreSQL takes a moment to notice that its last owner has died."""
_MIN_SQLITE_VERSION = (3, 35)
"""The first version of SQLite that has RETURNING and DROP COLUMN."""


class Unavailable(SweepError):
    """The database is down, or its disk is full. The request may be made again."""


class DatabaseInUse(Unavailable):
    """Another controller holds the database's lock."""

    def __init__(self, database: "Database") -> None:
        super().__init__(f"Another controller is using {database}. Stop it, or give this one another --db.")


class Database:
    """Names a SQLite file or a PostgreSQL database, as `--db` does. As a string it shows no password.

    Raises `InputError` for any other kind of database, and for a URL that cannot be parsed.
    """

    def __init__(self, path_or_url: str) -> None:
        try:
            url = make_url(path_or_url) if "://" in path_or_url else URL.create("sqlite", database=path_or_url)
        except (ArgumentError, ValueError):
            raise InputError(_BAD_URL) from None
        self.file: Path | None = None
        """The SQLite file, or None for PostgreSQL."""
        if url.drivername == "sqlite" and url.database and url.database != ":memory:":
            self.file = Path(url.database).expanduser().absolute()
            self.url = URL.create("sqlite", database=str(self.file))
        elif url.get_backend_name() not in ("postgres", "postgresql"):
            raise InputError(_BAD_URL)
        elif "@" in f"{url.host}{url.database}":
            raise InputError("The database's password holds an @. Write that as %40.")
        elif find_spec("psycopg") is None:
            raise InputError(f"PostgreSQL needs psycopg. {advise_extra('postgres')}")
        else:
            self.url = url.set(drivername="postgresql+psycopg")

    def __str__(self) -> str:
        if self.file is not None:
            return str(self.file)
        shown = self.url.set(drivername="postgresql").difference_update_query(["password", "sslpassword"])
        return shown.render_as_string(hide_password=True)

    @property
    def with_password(self) -> str:
        """Return the whole URL, which must not be shown to anyone."""
        return self.url.render_as_string(hide_password=False)

    @property
    def read_only(self) -> URL:
        """Return a URL through which nothing can be written."""
        if self.file is not None:
            return self.url.set(database=f"file:{quote(str(self.file))}", query={"mode": "ro", "uri": "true"})
        return self.url.update_query_dict({"options": "-c default_transaction_read_only=on"})

    @property
    def options(self) -> dict[str, Any]:
        """Return the arguments of `create_engine` that every engine on this database needs."""
        if self.file is not None:
            return {"connect_args": {"timeout": 30}}
        return {"connect_args": _POSTGRES_OPTIONS, "pool_pre_ping": True}

    def engine(self, **options: Any) -> Engine:
        """Create a SQLAlchemy engine, with these further arguments of `create_engine`."""
        engine = create_engine(self.url, **(self.options | options))
        if self.file is not None:
            # Python's sqlite3 begins no transaction for reads or for CREATE TABLE, so we begin them all ourselves.
            event.listen(engine, "connect", lambda connection, _: setattr(connection, "isolation_level", None))
            event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        return engine

    @contextmanager
    def used(self) -> Iterator[None]:
        """Raise `Unavailable` in place of the driver's errors, also those that Optuna has wrapped in its own."""
        try:
            yield
        except Exception as error:
            cause = error if isinstance(error, DBAPIError) else error.__cause__
            is_corrupt = type(cause) is DatabaseError  # This is SQLite's "file is not a database".
            is_unreachable = isinstance(cause, OperationalError | InterfaceError)
            if isinstance(cause, DBAPIError) and (is_corrupt or is_unreachable):
                raise Unavailable(_describe_error(self, cause)) from None
            raise


def pack_database(database: Database, state_dir: Path) -> str:
    """Return a relative path for a SQLite file in the state folder, and otherwise the URL with its password."""
    if database.file is not None and database.file.is_relative_to(state_dir):
        return str(database.file.relative_to(state_dir))
    return database.with_password


def unpack_database(packed: str, state_dir: Path) -> Database:
    """Return the database that `pack_database` has named."""
    return Database(packed if "://" in packed else str(state_dir / packed))


@contextmanager
def own_database(database: Database) -> Iterator[Engine]:
    """Lock the database, migrate it, and yield the only engine that may write to it.

    Raises `DatabaseInUse` if another controller has the lock.
    """
    lock = _lock_postgres if database.file is None else _lock_sqlite
    with lock(database) as engine:
        try:
            _migrate(database, engine)
            yield engine
        finally:
            engine.dispose()


def stored_version(database: Database, connection: Connection) -> str | None:
    """Return the version of our tables, or None if there are none yet. Raises `SweepError` if it is a newer one."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    version: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if version is not None and version > VERSION:
        raise SweepError(f"{database} was written by a newer isosweep. Upgrade this one; nothing was changed.")
    return version


def upgrade(connection: Connection, version: str = VERSION) -> None:
    """Run the migrations as far as `version`, in the connection's transaction."""
    from alembic import command, config  # Alembic is slow to import, and rarely needed.

    alembic_config = config.Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    folder = str(Path(__file__).with_name("migrations"))
    alembic_config.set_main_option("script_location", folder.replace("%", "%%"))
    command.upgrade(alembic_config, version)


def _migrate(database: Database, engine: Engine) -> None:
    """Bring the tables to the current version, in one transaction. The caller must hold the database's lock."""
    try:
        with engine.begin() as connection:
            if stored_version(database, connection) != VERSION:
                upgrade(connection)
    except DBAPIError as error:
        raise SweepError(_describe_error(database, error)) from None


def _describe_error(database: Database, error: DBAPIError) -> str:
    """Return a message that gives the driver's reason, and what to do about it."""
    message = str(error.orig).strip() or "no reason given"
    problem = message.splitlines()[0]
    is_full = any(sign in problem for sign in ("is full", "No space left", "disk I/O error"))
    fix = "Free some space on its disk; nothing is damaged." if is_full else "Check --db and the database itself."
    return f"Cannot use the database {database}: {problem}. {fix}"


@contextmanager
def _lock_sqlite(database: Database) -> Iterator[Engine]:
    """Hold a lock file beside the database, and yield an engine."""
    if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
        raise InputError(
            f"This Python has SQLite {sqlite3.sqlite_version}, and a controller needs 3.35 or newer. Use a Python from "
            "conda-forge or uv, which brings its own, or give --db a PostgreSQL database."
        )
    lock = FileLock(f"{database.file}.lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise DatabaseInUse(database) from None
    except OSError as error:
        raise InputError(f"Cannot use the database {database}: {error.strerror}. Check --db.") from None
    try:
        yield database.engine()
    finally:
        lock.release()


@contextmanager
def _lock_postgres(database: Database) -> Iterator[Engine]:
    """Yield an engine that has one connection, which holds an advisory lock.

    If the server restarts, the next connection must win that lock again, so a controller that has been replaced in the
    meantime can write nothing.
    """
    engine = database.engine(pool_size=1, max_overflow=0)
    event.listen(engine, "connect", lambda connection, _: _take_advisory_lock(connection, database))
    with database.used():
        if _is_behind_transaction_pooler(database):
            raise InputError(
                f"{database} is behind a pooler in transaction mode, which cannot hold the lock that keeps a second "
                "controller out. Connect to PostgreSQL directly, or set the pooler's pool_mode to session."
            )
        engine.connect().close()
    yield engine


def _is_behind_transaction_pooler(database: Database) -> bool:
    """Return whether a connection loses its server process between two transactions, as it does under such a pooler."""
    engine = database.engine()
    query = text("SELECT pg_backend_pid()")
    try:
        with engine.connect() as first, engine.connect() as second:
            process = first.scalar(query)
            first.commit()
            # The second's transaction stays open, so a pooler gives it that process, or else rotates through its own.
            return bool(second.scalar(query) == process or first.scalar(query) != process)
    finally:
        engine.dispose()


def _take_advisory_lock(connection: Any, database: Database) -> None:
    """Take the lock on a new psycopg connection. Raises `DatabaseInUse` if another session keeps it."""
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while not connection.execute("SELECT pg_try_advisory_lock(%s)", [_ADVISORY_KEY]).fetchone()[0]:
        if time.monotonic() > deadline:
            connection.close()
            raise DatabaseInUse(database)
        time.sleep(0.1)
    # If our machine dies, the server should let go of the lock in half a minute, and not in two hours.
    connection.execute("SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3")
    connection.commit()
