"""Gives a backup the hidden folder in which it is put together, and clears up those of backups that were killed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from isosweep.host import host_id
from isosweep.settings import Settings
from isosweep.storage.job_folders import JobFolder, Note, abandoned_jobs, noted_job


class _Note(Note):
    """Says where a backup has its hidden folder."""

    parent: Path
    host: str


@contextmanager
def hidden_folder(parent: Path, state_dir: Path) -> Iterator[Path]:
    """Yield a new folder in `parent`, which is removed at the end of the block.

    If the process is killed, the next command finds the folder by a note. A read-only state folder can hold none, so
    the next backup into `parent` looks for such folders too.
    """
    _clear(parent)
    hidden = JobFolder.named_in(parent, _prefix())
    with noted_job(state_dir, "backup") as job:
        job.save_note(_Note(parent=parent, host=host_id()))
        try:
            hidden.create()
            yield hidden.path
        finally:
            hidden.remove()
            hidden.unlock()
            job.remove()


def clear_abandoned(job: JobFolder, settings: Settings) -> None:
    """Remove what the backup with that note has left, and then the note.

    Another machine's backup is left to that machine, since on some file systems a lock holds only within one.
    """
    note = _Note.model_validate_json(job.note_file.read_bytes())
    if note.host == host_id():
        _clear(note.parent)
        job.remove()


def _clear(parent: Path) -> None:
    for hidden in abandoned_jobs(parent, _prefix()):
        hidden.remove()


def _prefix() -> str:
    return f".isosweep-backup-{host_id()}"
