"""Trials' checkpoints and logs in the state folder. Every path here is made from a run id and numbers."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from isosweep.errors import InputError, SweepError
from isosweep.protocol.operators import LogPiece
from isosweep.protocol.records import MAX_LOG_BYTES, Checkpoint, LogKind
from isosweep.store.rows import StoredTrial

_RESERVE = 64 * 2**20
"""Left free for the database, which may be on the same disk."""
_PIECE = 2**18
_HISTORY_TAIL = 4 * 2**20


class NoRoom(SweepError):
    """The controller's disk did not take a file."""


class Draft:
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


class Archive:
    def __init__(self, home: Path, database: str) -> None:
        self._home, self._checkpoints = home, home / "checkpoints"
        self._drafts = self._checkpoints / f"incoming-{hashlib.sha256(database.encode()).hexdigest()[:8]}"
        shutil.rmtree(self._drafts, ignore_errors=True)

    @contextmanager
    def receiving(self, point: Checkpoint) -> Iterator[Draft]:
        with self._writing():
            self._drafts.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._drafts).free < point.size + _RESERVE:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            draft = Draft(self._drafts, point)
            try:
                yield draft
            finally:
                draft.discard()

    def keep(self, draft: Draft, trial: StoredTrial, point: Checkpoint) -> None:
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

    def write_log(self, trial: StoredTrial, kind: LogKind, offset: int, data: bytes) -> None:
        """At an offset, so that a piece which is sent twice appears once."""
        if offset + len(data) > MAX_LOG_BYTES[kind]:
            raise InputError(f"An attempt's {kind} may be at most {MAX_LOG_BYTES[kind] // 2**20} MiB.")
        path = log_path(self._home, trial, kind, trial.attempts)
        with self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            with os.fdopen(descriptor, "wb") as file:
                file.seek(offset)
                file.write(data)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise NoRoom(
                f"The controller cannot write in {self._checkpoints.parent}: {error.strerror}. Free some space there."
            ) from None


def checkpoint_path(home: Path, trial: StoredTrial, name: str) -> Path | None:
    """None unless the trial's record lists that name, and the file is there."""
    paths = (home / "checkpoints" / trial.run_id / point.name for point in trial.checkpoints if point.name == name)
    return next((path for path in paths if path.is_file()), None)


def read_log(home: Path, trial: StoredTrial, attempt: int, offset: int) -> LogPiece:
    """What follows that place in the trial's output. The text is empty only if nothing does."""
    while True:
        data = b""
        with suppress(FileNotFoundError), log_path(home, trial, "log", attempt).open("rb") as file:
            file.seek(offset)
            data = file.read(_PIECE) + file.readline(_PIECE)
        if data or attempt >= trial.attempts:
            text = data.decode(errors="replace")
            return LogPiece(text=text, attempt=attempt, offset=offset + len(data), trial_has_ended=trial.has_ended)
        attempt, offset = attempt + 1, 0


def history_tail(home: Path, trial: StoredTrial, attempt: int) -> bytes:
    """Return the last few megabytes of an attempt's history. The first line may be cut short."""
    with suppress(FileNotFoundError), log_path(home, trial, "history", attempt).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _HISTORY_TAIL))
        return file.read()
    return b""


def log_path(home: Path, trial: StoredTrial, kind: LogKind, attempt: int) -> Path:
    return home / "logs" / "trials" / f"{trial.run_id}-{attempt}.{kind}"
