"""Keeping a second controller off a database."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout
from sqlalchemy import Engine, event

from isosweep.errors import InputError
from isosweep.store.database import Database, Unavailable

_ADVISORY_KEY = int.from_bytes(b"isosweep")
_HANDOVER_SECONDS = 1
"""PostgreSQL takes a moment to notice that the last owner has died."""


class DatabaseInUse(Unavailable):
    def __init__(self, database: Database) -> None:
        super().__init__(f"Another controller is using {database}. Stop it, or give this one another --db.")


@contextmanager
def owned(database: Database) -> Iterator[Engine]:
    """The engine that alone may write.

    On PostgreSQL it has one connection, which holds an advisory lock. If the server restarts, the next connection must
    win that lock again, so a controller that has been replaced in the meantime can write nothing.
    """
    if database.file is None:
        engine = database.engine(pool_size=1, max_overflow=0)
        event.listen(engine, "connect", lambda connection, _: _take_advisory_lock(connection, database))
        try:
            with database.used():
                engine.connect().close()
            yield engine
        finally:
            engine.dispose()
        return
    lock, engine = FileLock(f"{database.file}.lock", thread_local=False), database.engine()
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise DatabaseInUse(database) from None
    except OSError as error:
        raise InputError(f"Cannot use the database {database}: {error.strerror}. Check --db.") from None
    try:
        yield engine
    finally:
        engine.dispose()
        lock.release()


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
