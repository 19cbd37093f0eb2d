"""Names a database in a note in the state folder, so that the name is still right if that folder is moved or copied."""

from pathlib import Path

from isosweep.storage.database import Database


def pack_database(database: Database, state_dir: Path) -> str:
    """Return a relative path for a SQLite file in the state folder, and otherwise the URL with its password."""
    if database.file is not None and database.file.is_relative_to(state_dir):
        return str(database.file.relative_to(state_dir))
    return database.with_password


def unpack_database(packed: str, state_dir: Path) -> Database:
    """Return the database that `pack_database` has named."""
    return Database(packed if "://" in packed else str(state_dir / packed))
