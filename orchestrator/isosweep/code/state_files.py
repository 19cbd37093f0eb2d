"""Recognises isosweep's state folders, backups and databases by what they hold, since they can have any name."""

from pathlib import Path

from pydantic import ValidationError

from isosweep.code.archive import MANIFEST_FILE
from isosweep.protocol.records import MAX_CODE_BYTES
from isosweep.settings import Address
from isosweep.storage.database import VERSION_TABLE

_SQLITE_HEADER = b"SQLite format 3\0"
_BESIDE_THE_DATABASE = ("agent.token", "operator.token", "logs/trials", "code/*.zip", "checkpoints/*/attempt*")


def is_state_folder(folder: Path) -> bool:
    """Return whether the folder is a controller's or an agent's state folder, or a backup or copy of one."""
    if _is_address_file(folder / "controller.json") or any(folder.glob(f"projects/*/{MANIFEST_FILE}")):
        return True
    return (folder / "sweeps.db").exists() and any(any(folder.glob(pattern)) for pattern in _BESIDE_THE_DATABASE)


def is_our_database(content: bytes) -> bool:
    """Return whether a file that begins with this content is a SQLite database with our tables."""
    return content.startswith(_SQLITE_HEADER) and VERSION_TABLE.encode() in content


def is_database_file(file: Path) -> bool:
    """Return whether the file is our SQLite database, as `--db` can name one, or its journal."""
    database = Path(str(file).removesuffix("-journal"))
    if not database.is_file():
        return False
    with database.open("rb") as stream:
        header = stream.read(len(_SQLITE_HEADER))
        return header == _SQLITE_HEADER and is_our_database(header + stream.read(MAX_CODE_BYTES))


def _is_address_file(file: Path) -> bool:
    try:
        Address.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return False
    return True
