"""Deletes the checkpoints at a sweep's `checkpoint_url`, once the controller has deleted the sweep.

The controller opens no such URL, and forgets the sweep's folders there as it deletes the sweep. So the command first
notes them in its own state folder, from where a later command can go on if this one or the controller is killed.
"""

import time
from pathlib import Path

from isosweep.checkpoints.remote import FsspecStore, StoreError
from isosweep.operations.results import find_database, open_results
from isosweep.protocol.records import Checkpoint, SweepSummary, TrialCheckpoints
from isosweep.settings import Settings
from isosweep.storage.database import pack_database, unpack_database
from isosweep.storage.job_folders import JobFolder, Note

_REQUEST_SECONDS = 60
"""How long a controller may still act on the request of a command that was killed."""


class UrlNote(Note):
    """Says which folders are to go once a sweep has been deleted, and who can tell whether it has."""

    sweep: SweepSummary
    folders: list[TrialCheckpoints]
    controller: str | None
    """The value of SWEEP_URL, if the sweep was found there."""
    database: str | None
    """The sweep's database, as `pack_database` gives it, if the sweep was not found at SWEEP_URL."""
    undecided_until: float
    """The time, in seconds since 1970, until which a sweep that still exists may be about to be deleted."""
    is_sweep_deleted: bool = False


def make_note(settings: Settings, name: str, database: str | None, has_controller: bool) -> UrlNote | None:
    """Return the note for a sweep that is about to be deleted, or None if it has no `checkpoint_url`."""
    source = open_results(database)
    manifest = source.sync_manifest(name)
    url = manifest.sweep.training.checkpoint_url
    if url is None:
        return None
    if ":" not in url and not url.startswith("~"):  # It is a path, and a later command may run in another folder.
        url = str(Path(url).absolute())
    is_remote = settings.url is not None and database is None
    return UrlNote(
        sweep=next(sweep for sweep in source.sweeps() if sweep.name == name),
        folders=[
            TrialCheckpoints(url=url, folder=entry.run_id, attempts=entry.trial.attempts, checkpoints=[])
            for entry in manifest.entries
        ],
        controller=settings.url if is_remote else None,
        database=None if is_remote else pack_database(find_database(settings, database), settings.home),
        undecided_until=time.time() + (_REQUEST_SECONDS if has_controller else 0),
    )


def delete_folders(job: JobFolder, note: UrlNote) -> None:
    """Delete the folders of a sweep that has been deleted, and then the note. Raises `StoreError` if any stays."""
    job.save_note(note.model_copy(update={"is_sweep_deleted": True}))
    for trial in note.folders:
        assert trial.url is not None
        store = FsspecStore(trial.url)
        if not store.has_folder(trial.folder):
            continue
        store.delete_unlisted(trial.folder, keep=[], last_attempt=trial.attempts)
        if any(Checkpoint.attempt_in(name) is not None for name in store.list(trial.folder)):
            raise StoreError(f"Cannot delete the checkpoints in {trial.url}/{trial.folder}. Check your access to it.")
    job.remove()


def finish_abandoned(job: JobFolder, settings: Settings) -> SweepSummary | None:
    """Delete the folders in a note whose command has gone, and return their sweep, if that has been deleted.

    Raises `SweepError` if the URL cannot be used, or it cannot be found out whether the sweep still exists.
    """
    note = UrlNote.model_validate_json(job.note_file.read_bytes())
    if settings.is_copy_of_existing_folder():  # The original has the same note.
        job.remove()
        return None
    if not note.is_sweep_deleted:
        if note.controller not in (None, settings.url):  # Only a command for that controller has its token.
            return None
        database = unpack_database(note.database, settings.home).with_password if note.database else None
        identity = (note.sweep.name, note.sweep.created_at)
        if any((sweep.name, sweep.created_at) == identity for sweep in open_results(database).sweeps()):
            if time.time() > note.undecided_until:
                job.remove()
            return None
    delete_folders(job, note)
    return note.sweep
