"""Copies the database and the sweeps' files into a new state folder, also while a controller is changing them."""

import shutil
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import insert, select

from isosweep.checkpoints.store import FolderStore
from isosweep.errors import InputError
from isosweep.operations.backup_folder import hidden_folder
from isosweep.operations.results import find_database
from isosweep.search.study import Space, Study, open_storage
from isosweep.settings import Address, Settings
from isosweep.storage.code_store import CodeStore
from isosweep.storage.database import VERSION, Database, own_database, stored_version
from isosweep.storage.reader import Reader
from isosweep.storage.sweep_files import log_paths, size_on_disk
from isosweep.storage.tables import metadata

_DATABASE_FILE = "sweeps.db"
_MAX_ROUNDS = 5
"""How often to start again from the database because a running trial has replaced a checkpoint meanwhile."""


@dataclass(frozen=True)
class Backup:
    """Describes a finished backup. Its fields are the keys of `sweep backup --json`."""

    path: str
    sweeps: list[str]
    bytes: int
    missing: list[str]
    """The checkpoints and archives that the database lists, but that were not in the state folder."""


def back_up(target: Path, database: str | None) -> Backup:
    """Make `target` a state folder with all sweeps, whole or not at all. It gets a SQLite database, and no tokens."""
    settings = Settings.load()
    if settings.url and database is None:
        raise InputError("A backup reads the state folder. Run it on the controller's machine, without SWEEP_URL.")
    source = find_database(settings, database)
    Reader(source).close()  # This raises a plain error if it holds no sweeps.
    target = target.absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists, and was left as it is. Give the name of a new folder.")
    try:
        with hidden_folder(target.parent, settings.home) as parent:
            folder = parent / "state"
            folder.mkdir(mode=0o700)
            names, missing = _copy_state(source, settings.home, folder)
            _mark_as_copy(folder, settings.home)
            folder.rename(target)
    except (OSError, sqlite3.Error) as error:
        raise InputError(f"Cannot write the backup {target}: {error}. Give a folder on a disk with room.") from None
    return Backup(str(target), names, size_on_disk([target]), missing)


def _copy_state(source: Database, state_dir: Path, folder: Path) -> tuple[list[str], list[str]]:
    """Copy the database and then the files that it lists. Return the sweeps' names, and the files that are missing."""
    copy = Database(str(folder / _DATABASE_FILE))
    copied: set[Path] = set()
    missing: list[Path] = []
    for _ in range(_MAX_ROUNDS):
        _copy_database(source, copy)
        with closing(Reader(copy)) as reader:
            names = reader.sweep_names()
            needed, logs = _list_files(reader)
        missed_before = missing
        missing = [path for path in needed if path not in copied and not _copy_file(state_dir / path, folder / path)]
        copied |= set(needed) - set(missing)
        if missing == missed_before or not missing:
            break
    for path in copied - set(needed):
        (folder / path).unlink()
    for path in logs:
        _copy_file(state_dir / path, folder / path)
    if source.file is None:  # This is slow, and a trial might replace its checkpoints if it came before their copying.
        _write_studies(copy)
    return names, [str(path) for path in missing]


def _list_files(reader: Reader) -> tuple[list[Path], list[Path]]:
    """Return the checkpoints and archives, with those of running trials first, and the logs. All paths are relative."""
    of_running, others, logs = [], [], []
    for sweep in reader.all_sweeps():
        others += [CodeStore(Path()).path(digest) for digest in sweep.archives or ()]
        for trial in reader.trials(sweep.id):
            logs += log_paths(Path(), trial)
            if sweep.spec.training.checkpoint_url is not None:
                continue
            paths = [FolderStore(Path()).path(trial.run_id, checkpoint) for checkpoint in trial.checkpoints]
            if trial.state == "running":
                of_running += paths
            else:
                others += paths
    return list(dict.fromkeys([*of_running, *others])), logs


def _copy_file(source: Path, target: Path) -> bool:
    """Copy a file, and return whether it was there."""
    with suppress(FileNotFoundError), source.open("rb") as original:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as copy:
            shutil.copyfileobj(original, copy)
        return True
    return False


def _copy_database(source: Database, target: Database) -> None:
    """Write the database as it is at one moment into a SQLite file."""
    assert target.file is not None
    target.file.unlink(missing_ok=True)
    if source.file is None:
        _copy_tables(source, target)
        return
    with closing(sqlite3.connect(source.file, timeout=30)) as original, closing(sqlite3.connect(target.file)) as copy:
        original.backup(copy)


def _copy_tables(source: Database, target: Database) -> None:
    engine = source.engine(isolation_level="REPEATABLE READ")
    try:
        with source.used(), engine.connect() as original, own_database(target) as writer, writer.begin() as copy:
            if stored_version(source, original) != VERSION:
                raise InputError(f"{source} is of an earlier version. Back it up with pg_dump, or upgrade it first.")
            for table in metadata.sorted_tables:
                for rows in original.execute(select(table)).mappings().partitions(1000):
                    copy.execute(insert(table), [dict(row) for row in rows])
    finally:
        engine.dispose()


def _write_studies(database: Database) -> None:
    """Make each sweep's Optuna study from our tables."""
    storage = open_storage(database)
    with closing(Reader(database)) as reader:
        for sweep in reader.all_sweeps():
            Study(storage, sweep.spec, Space(sweep.spec), reader.trials(sweep.id))
    storage.engine.dispose()


def _mark_as_copy(folder: Path, original_dir: Path) -> None:
    """Record where the folder came from, so that changes to it leave the original's W&B sweeps and URLs alone."""
    database = Database(str(original_dir / _DATABASE_FILE))
    address = Address(url="http://127.0.0.1:0", database=database.with_password, instance="backup", home=original_dir)
    Settings(home=folder).publish(address)
