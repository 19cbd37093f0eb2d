"""Trials' checkpoints and logs in the state folder. Every path here is made from a run id and numbers."""

from __future__ import annotations

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from isosweep.errors import InputError, SweepError
from isosweep.protocol.records import Checkpoint

if TYPE_CHECKING:
    from isosweep.storage.tables import StoredTrial

_RESERVE = 64 * 2**20
"""Left free for the database, which may be on the same disk."""


class DiskFullError(SweepError):
    """The controller's disk did not take a file."""


class PartialUpload:
    """An upload, checked as it arrives."""

    def __init__(self, folder: Path, expected: Checkpoint) -> None:
        descriptor, name = tempfile.mkstemp(dir=folder)
        self.path, self._file = Path(name), os.fdopen(descriptor, "wb")
        self._expected, self._digest = expected, hashlib.sha256()

    def write(self, chunk: bytes) -> None:
        if self._file.tell() + len(chunk) > self._expected.size:
            raise InputError("The checkpoint is longer than its stated size.")
        self._digest.update(chunk)
        self._file.write(chunk)

    def seal(self) -> None:
        if self._digest.hexdigest() != self._expected.sha256:
            raise InputError("The checkpoint was damaged on its way: its checksum differs.")
        self._file.flush()
        os.fsync(self._file.fileno())

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        self.path.unlink(missing_ok=True)


class FolderStore:
    def __init__(self, home: Path, database: str) -> None:
        self._home, self._checkpoints = home, home / "checkpoints"
        self._drafts = self._checkpoints / f"incoming-{hashlib.sha256(database.encode()).hexdigest()[:8]}"
        shutil.rmtree(self._drafts, ignore_errors=True)

    @contextmanager
    def receiving(self, point: Checkpoint) -> Iterator[PartialUpload]:
        with writing_in(self._home):
            self._drafts.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._drafts).free < point.size + _RESERVE:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            draft = PartialUpload(self._drafts, point)
            try:
                yield draft
            finally:
                draft.discard()

    def keep(self, draft: PartialUpload, trial: StoredTrial, point: Checkpoint) -> None:
        path = self._checkpoints / trial.run_id / point.name
        path.parent.mkdir(exist_ok=True)
        draft.path.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def tidy(self, trial: StoredTrial) -> None:
        """Delete the trial's checkpoints that its record does not list."""
        folder, kept = self._checkpoints / trial.run_id, {point.name for point in trial.checkpoints}
        with suppress(OSError):
            for path in folder.iterdir():
                if path.name not in kept:
                    path.unlink()
            folder.rmdir()

    def tidy_all(self, trials: Sequence[StoredTrial]) -> None:
        folders = {path.name for path in self._checkpoints.glob("*")}
        for trial in trials:
            if trial.run_id in folders:
                self.tidy(trial)


@contextmanager
def writing_in(home: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DiskFullError(
            f"The controller cannot write in {home}: {error.strerror}. Free some space there."
        ) from None


def checkpoint_path(home: Path, trial: StoredTrial, name: str) -> Path | None:
    """None unless the trial's record lists that name, and the file is there."""
    paths = (home / "checkpoints" / trial.run_id / point.name for point in trial.checkpoints if point.name == name)
    return next((path for path in paths if path.is_file()), None)
