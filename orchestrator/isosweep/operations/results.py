"""Finds a sweep's results: at the controller that SWEEP_URL names, or else in this machine's database.

A `database` argument is the value of `--db`, a SQLite file or a URL. If it is given, SWEEP_URL is not used.
"""

import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from isosweep.analysis.wording import describe_sweep
from isosweep.errors import InputError, SweepError
from isosweep.protocol.records import Checkpoint, SweepStatus, TrialRecord
from isosweep.settings import Settings
from isosweep.storage.database import Database
from isosweep.storage.reader import NoSweepsError, Reader
from isosweep.storage.results import Results

if TYPE_CHECKING:
    from isosweep.client.operator_client import OperatorClient

ResultSource: TypeAlias = "OperatorClient | Results"
"""Reads sweeps from a controller or from a database. The two classes have the same methods for that."""


def open_results(database: str | None) -> ResultSource:
    """Return a reader of sweeps. Reading this machine's database needs no running controller."""
    settings = Settings.load()
    if settings.url and database is None:
        return _make_client(settings)
    return Results(Reader(find_database(settings, database)), settings.home)


def find_database(settings: Settings, database: str | None) -> Database:
    """Return the database that was named, or else the one that this state folder's latest controller used.

    Raises `InputError` if it is a SQLite file that does not exist.
    """
    location = database or settings.db
    found = Database(location) if location else _latest_database(settings)
    if found.file is not None and not found.file.exists():
        raise NoSweepsError(f"There are no sweeps yet ({found} does not exist). Start one with `sweep launch FILE`.")
    return found


def find_controller(settings: Settings, database: str | None) -> "OperatorClient | None":
    """Return a client of the controller that owns the sweeps of `open_results`, or None if none is running.

    A controller that SWEEP_URL names is taken to be running. Raises `Unreachable` if this state folder's controller
    is running on another machine, and cannot be reached from this one.
    """
    if settings.url and database is None:
        return _make_client(settings)
    address = settings.address()
    if address is None:
        return None
    if str(Database(address.database)) != str(find_database(settings, database)):
        return None
    client = _make_client(settings.model_copy(update={"url": None}))
    return client if client.has_local_controller() else None


def require_best(status: SweepStatus) -> TrialRecord:
    """Return a sweep's best trial. Raises `SweepError` if no trial has completed with a value."""
    if status.best is None:
        raise SweepError(f"No trial has completed with a value. {describe_sweep(status)}")
    return status.best


def find_trial_with_weights(source: ResultSource, status: SweepStatus) -> int:
    """Return the number of the best trial, or of a repeat of it if only that has kept its weights."""
    assert status.best is not None
    numbers = [status.best.number]
    if status.leaders:
        numbers += [trial.number for trial in source.trials(status.name) if trial.repeat_of == status.best.number]
    with_weights = (number for number in numbers if source.trial_checkpoints(status.name, number).checkpoints)
    return next(with_weights, status.best.number)


def download_checkpoint(source: ResultSource, sweep: str, trial: int, target: Path) -> Checkpoint:
    """Write a trial's latest checkpoint to a new file, whole and verified or not at all, and return its record.

    Raises `InputError` if `target` exists or cannot be written, and `SweepError` if the checkpoint was not kept or
    is damaged.
    """
    from isosweep.checkpoints.remote import open_store
    from isosweep.checkpoints.store import CorruptCheckpointError

    if target.exists():
        raise InputError(f"{target} already exists, and was left as it is. Give the name of a new file.")
    stored = source.trial_checkpoints(sweep, trial)
    if not stored.checkpoints:
        raise SweepError(
            f"Trial {trial}'s weights were not kept. replace_trainer keeps those of Lightning's Trainer and Hugging "
            "Face's, and any other loop must leave them in SWEEP_CHECKPOINT_DIR, which `${trial_dir}` gives as an "
            f"argument. What it saved elsewhere is on its agent's machine, in a subfolder trial-{trial}-* if other "
            f"runs use that folder. `sweep logs {trial} --sweep={shlex.quote(sweep)}` may say more."
        )
    checkpoint = stored.checkpoints[-1]
    store = open_store(stored.url, download=partial(source.checkpoint, sweep, trial))
    try:
        store.download(stored.folder, checkpoint, target)
    except CorruptCheckpointError as error:
        raise SweepError(f"{error} Nothing was written. It was kept in {stored.url or 'the state folder'}.") from None
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. Give a path in a folder with room.") from None
    return checkpoint


def describe_download(source: ResultSource, status: SweepStatus, trial: int, record: Checkpoint, file: Path) -> str:
    """Return sentences that say what `download_checkpoint` has written for the trial that `status` calls best."""
    from isosweep.checkpoints.folder_archive import describe_result, is_folder_archive

    assert status.best is not None
    if is_folder_archive(file):
        text = f"Wrote trial {trial}'s folder to {file}, as a zip file. {describe_result(file)}"
        if file.suffix == ".ckpt":
            text += f" The zip file is no checkpoint, so unpack it first: unzip {shlex.quote(str(file))} -d best"
    else:
        text = f"Wrote trial {trial}'s checkpoint, of update {record.reached}, to {file}."
    if trial != status.best.number:
        value = source.trials(status.name)[trial].value
        text += f" It repeats trial {status.best.number} with another seed, and its own value is {value:.6g}."
    return text


def _make_client(settings: Settings) -> "OperatorClient":
    from isosweep.client.operator_client import OperatorClient  # Slow to import, and a local database needs none.

    return OperatorClient(settings)


def _latest_database(settings: Settings) -> Database:
    """Return the database of this state folder's latest controller.

    In a folder that was copied or moved, this is the copy of the database, and never the original.
    """
    address = settings.recorded_address()
    database = Database(address.database if address else settings.default_database)
    original_dir = settings.copied_from()
    if original_dir is None:
        return database
    if database.file is not None and database.file.is_relative_to(original_dir):
        return Database(str(settings.home / database.file.relative_to(original_dir)))
    raise InputError(
        f"{settings.home} was copied or moved from {original_dir}, whose database is outside it: {database}. "
        "Name the database to use, with --db or SWEEP_DB."
    )
