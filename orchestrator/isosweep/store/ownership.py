"""Keeping a second controller off a database."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout
from sqlalchemy import Engine, event, text

from isosweep.errors import InputError
from isosweep.store.database import Database, Unavailable, migrate

_ADVISORY_KEY = int.from_bytes(b"isosweep")
_HANDOVER_SECONDS = 1
"""PostgreSQL takes a moment to notice that the last owner has died."""
_OLDEST_SQLITE = (3, 35)
"""The first that has RETURNING."""


class DatabaseInUse(Unavailable):
    def __init__(self, database: Database) -> None:
        super().__init__(f"Another controller is using {database}. Stop it, or give this one another --db.")


@contextmanager
def owned(database: Database) -> Iterator[Engine]:
    """Lock the database, migrate it, and give the engine that alone may write."""
    with _postgres_locked(database) if database.file is None else _sqlite_locked(database) as engine:
        try:
            migrate(database, engine)
            yield engine
        finally:
            engine.dispose()


@contextmanager
def _sqlite_locked(database: Database) -> Iterator[Engine]:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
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
def _postgres_locked(database: Database) -> Iterator[Engine]:
    """The engine has one connection, which holds an advisory lock.

    If the server restarts, the next connection must win that lock again, so a controller that has been replaced in the
    meantime can write nothing.
    """
    engine = database.engine(pool_size=1, max_overflow=0)
    event.listen(engine, "connect", lambda connection, _: _take_advisory_lock(connection, database))
    with database.used():
        if _shares_sessions(database):
            raise InputError(
                f"{database} is behind a pooler in transaction mode, which cannot hold the lock that keeps a second "
                "controller out. Connect to PostgreSQL directly, or set the pooler's pool_mode to session."
            )
        engine.connect().close()
    yield engine


def _shares_sessions(database: Database) -> bool:
    """Return whether a connection loses its server process between two transactions, as it does under such a pooler."""
    engine, query = database.engine(), text("SELECT pg_backend_pid()")
    try:
        with engine.connect() as first, engine.connect() as second:
            process = first.scalar(query)
            first.commit()
            # The second's transaction stays open, so a pooler gives it that process, or else rotates through its own.
            return bool(second.scalar(query) == process or first.scalar(query) != process)
    finally:
        engine.dispose()


def _take_advisory_lock(connection: Any, database: Database) -> None:
    deadline = time.monotonic() + _HANDOVER_SECONDS
    while not connection.execute("SELECT pg_try_advisory_lock(%s)", [_ADVISORY_KEY]).fetchone()[0]:
        if time.monotonic() > deadline:
            connection.close()
            raise DatabaseInUse(database)
        time.sleep(0.1)
    # If our machine dies, the server should let go of the lock in half a minute, and not in two hours.
    connection.execute("SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3")
    connection.commit()
