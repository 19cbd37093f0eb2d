"""Deletes a sweep that has ended: its rows, its study and its files. Nothing of W&B's is touched.

A note of what is to go is written first. The sweep then counts as deleted from the moment that its rows are. If the
process is killed before that, nothing has changed, and if it is killed after that, `finish_abandoned` does the rest.
"""

import shutil
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import optuna
from optuna.storages import RDBStorage

from isosweep.controller.controller import Controller
from isosweep.errors import InputError, SweepError
from isosweep.protocol.records import OPEN_STATES, SweepSummary
from isosweep.search.study import open_storage
from isosweep.storage.code_store import CodeStore
from isosweep.storage.database import pack_database, unpack_database
from isosweep.storage.job_folders import JobFolder, Note, noted_job
from isosweep.storage.reader import Reader
from isosweep.storage.sweep_files import own_paths, shared_paths, size_on_disk


class _Note(Note):
    """Says what a deletion has to remove. Its paths are relative to the state folder, which may be moved."""

    sweep: SweepSummary
    """The sweep that is being deleted. Its `bytes` are those that have been freed so far."""
    key: str
    database: str | None
    """The sweep's database, as `pack_database` names it, or None once all work in that database is done."""
    archives: list[str]
    paths: list[Path]
    started_at: float


def delete_sweep(controller: Controller, name: str) -> SweepSummary:
    """Delete the sweep, and return what it was. Raises `InputError` if there is none or it has not ended.

    An archive of shipped code stays for as long as another sweep has the same.
    """
    reader = controller.services.reader
    state_dir = controller.state_dir
    # A launch must not come to rely on an archive that is being deleted.
    with controller.submit_lock, noted_job(state_dir, "delete") as job:
        with controller.locked():
            stored = reader.sweep(name)
            if stored.state in OPEN_STATES:
                raise InputError(f"Sweep {name} has not ended. End it first, with `sweep stop` or `sweep cancel`.")
            trials = reader.trial_rows(stored.id)
            note = _Note(
                sweep=SweepSummary(**dict(reader.status(name)), created_at=stored.created_at, bytes=0),
                key=stored.key,
                database=pack_database(reader.database, state_dir),
                archives=stored.archives or [],
                paths=[path.relative_to(state_dir) for path in own_paths(state_dir, stored, trials)],
                started_at=time.time(),
            )
            job.save_note(note)
            controller.services.writer.delete_sweep(stored.id)
            controller.forget_sweep(name)
            _delete_study(reader, controller.services.studies, name)
            unused = _unused_archives(reader, state_dir, note)
        return _delete_files(job, state_dir, note, unused)


def finish_abandoned(job: JobFolder, state_dir: Path) -> SweepSummary | None:
    """Finish a deletion whose process has gone, and return the sweep. Returns None if nothing had been deleted yet.

    It changes none of our tables, and so needs no controller. Raises `SweepError` if the database cannot be used.
    """
    note = _Note.model_validate_json(job.note_file.read_bytes())
    if note.database is None:
        return _delete_files(job, state_dir, note, unused_archives=[])

    database = unpack_database(note.database, state_dir)
    if database.file is not None and not database.file.exists():
        raise SweepError(f"{database} does not exist.")
    with ExitStack() as stack:
        stack.enter_context(database.used())
        reader = stack.enter_context(closing(Reader(database)))
        if any(sweep.key == note.key for sweep in reader.all_sweeps()):
            job.remove()
            return None
        studies = open_storage(database)
        stack.callback(studies.engine.dispose)
        _delete_study(reader, studies, note.sweep.name)
        unused = _unused_archives(reader, state_dir, note)
    return _delete_files(job, state_dir, note, unused)


def _delete_study(reader: Reader, studies: RDBStorage, name: str) -> None:
    """Delete the study of that name, unless a new sweep has taken the name."""
    if name in optuna.get_all_study_names(studies) and name not in reader.sweep_names():
        optuna.delete_study(study_name=name, storage=studies)


def _unused_archives(reader: Reader, state_dir: Path, note: _Note) -> list[str]:
    """Return those of the sweep's archives that no other sweep has, and that no launch has uploaded again since."""
    in_use = {digest for other in reader.all_sweeps() for digest in other.archives or ()}
    for digest in note.archives:
        with suppress(OSError):
            if CodeStore(state_dir).path(digest).stat().st_mtime > note.started_at:
                in_use.add(digest)
    return [digest for digest in note.archives if digest not in in_use]


def _delete_files(job: JobFolder, state_dir: Path, note: _Note, unused_archives: list[str]) -> SweepSummary:
    """Delete the archives, the sweep's own files and then the note. Return the sweep with the bytes that are freed."""
    note.sweep.bytes += _remove(shared_paths(state_dir, unused_archives))
    note.database = None
    job.save_note(note)
    note.sweep.bytes += _remove(state_dir / path for path in note.paths)
    job.remove()
    return note.sweep


def _remove(paths: Iterable[Path]) -> int:
    """Remove those files and folders, and return their size in bytes."""
    total = 0
    for path in paths:
        total += size_on_disk([path])
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
    return total
