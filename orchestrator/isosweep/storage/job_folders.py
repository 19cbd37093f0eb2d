"""Gives a job a folder that is locked for as long as its process lives, so that others can tell if it was killed.

A job that must not be left half done keeps a note in such a folder, under `unfinished/` in the state folder.
"""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel

from isosweep.files import atomic_write
from isosweep.state_dir import notes_dir

_LOCK_SUFFIX = ".lock"
_LOCK_WAIT_SECONDS = 5


class Note(BaseModel):
    """Holds what a job writes down, with its own fields in a subclass. A note of a later version cannot be read."""

    version: Literal[1] = 1


class JobFolder:
    """Names a job's folder. Its lock is a file beside it, which is made before the folder and removed after it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.note_file = path / "note.json"
        self._lock_file = path.with_name(path.name + _LOCK_SUFFIX)
        self._lock = FileLock(self._lock_file)

    @classmethod
    def named_in(cls, parent: Path, prefix: str) -> "JobFolder":
        """Return a folder that does not exist yet, and whose name starts with the prefix."""
        return cls(parent / f"{prefix}-{secrets.token_hex(8)}")

    @property
    def has_note(self) -> bool:
        """Whether a note has been saved. A job that has none has changed nothing yet, or is done."""
        return os.access(self.note_file, os.F_OK)

    def create(self) -> None:
        """Take the lock, and make the folder. On a file system with no locks, nobody takes it for abandoned."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError, NotImplementedError):
            self._lock.acquire(timeout=_LOCK_WAIT_SECONDS)
        self.path.mkdir(mode=0o700)

    def try_lock(self) -> bool:
        """Take the lock, and return whether that could be done. It cannot while the job runs."""
        try:
            self._lock.acquire(blocking=False)
        except (OSError, NotImplementedError):  # filelock's `Timeout` is an `OSError`.
            return False
        return True

    def unlock(self) -> None:
        """Leave the folder to whoever comes next."""
        self._lock.release()

    def save_note(self, note: Note) -> None:
        """Write or replace the note, if that can be done. A full disk must not stop the deletion that would free it."""
        with suppress(OSError), atomic_write(self.note_file, mode=0o600) as file:
            file.write(note.model_dump_json().encode())

    def remove(self) -> None:
        """Remove the folder, with all that is in it, and then its lock file."""
        shutil.rmtree(self.path, ignore_errors=True)
        with suppress(OSError):
            if not self.path.exists():
                self._lock_file.unlink()


@contextmanager
def noted_job(state_dir: Path, kind: str) -> Iterator[JobFolder]:
    """Yield a folder for a job's note, which stays until the job removes it. With no room for it, the job goes on."""
    job = JobFolder.named_in(notes_dir(state_dir), kind)
    try:
        with suppress(OSError):
            job.create()
        yield job
    finally:
        if not job.has_note:
            job.remove()
        job.unlock()


def abandoned_jobs(parent: Path, prefix: str) -> Iterator[JobFolder]:
    """Yield the folders with that prefix whose processes have gone. Each is locked until the next is asked for."""
    names = {path.name.removesuffix(_LOCK_SUFFIX) for path in parent.glob(f"{prefix}-*")}
    for name in sorted(names):
        job = JobFolder(parent / name)
        if job.try_lock():
            try:
                yield job
            finally:
                job.unlock()
