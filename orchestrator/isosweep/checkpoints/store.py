"""Defines what a checkpoint store does, and the store in the controller's state folder.

The stores that agents and commands use are in `isosweep.checkpoints.remote`, which the controller never imports.
"""

from __future__ import annotations

import errno
import hashlib
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from isosweep.errors import InputError, SweepError
from isosweep.files import atomic_write
from isosweep.protocol.records import Checkpoint

_CHUNK_BYTES = 2**20
_RESERVED_BYTES = 64 * 2**20
"""The space that an upload must leave free for the database, which may be on the same disk."""


class StoreError(SweepError):
    """The store cannot be used from this machine."""


class CorruptCheckpointError(SweepError):
    """A checkpoint is missing, or is not what was saved."""


class DiskFullError(SweepError):
    """The controller could not write a file to its disk."""


class CheckpointStore(ABC):
    """Holds checkpoint files, in one folder for each trial, which is named after the trial's run id.

    A file counts only once the controller has recorded it as a `Checkpoint`, with its checksum. So a store need not
    write atomically: a file whose writing was cut short is never read.
    """

    @abstractmethod
    def put(self, run_id: str, checkpoint: Checkpoint, source: Path) -> None:
        """Store the file `source` under the checkpoint's name, replacing any file of that name."""

    @abstractmethod
    def read(self, run_id: str, checkpoint: Checkpoint) -> Iterator[bytes]:
        """Yield the checkpoint's bytes, unverified. Iterating raises `FileNotFoundError` if it is missing."""

    @abstractmethod
    def list(self, run_id: str) -> Sequence[str]:
        """Return the names of the trial's files that `delete` can remove, whether or not they were recorded."""

    @abstractmethod
    def delete(self, run_id: str, name: str) -> None:
        """Delete one of the trial's files, if it exists. It goes by name, because a file may have no record."""

    def download(
        self, run_id: str, checkpoint: Checkpoint, target: Path, on_chunk: Callable[[], None] | None = None
    ) -> None:
        """Copy the checkpoint to `target` and verify its checksum. After any error `target` is as it was.

        `on_chunk` is called before each chunk is written, and may raise to cancel the download. Raises
        `CorruptCheckpointError` if the checkpoint is missing or damaged.
        """
        with atomic_write(target) as file:
            digest = hashlib.sha256()
            try:
                for chunk in self.read(run_id, checkpoint):
                    if on_chunk is not None:
                        on_chunk()
                    digest.update(chunk)
                    file.write(chunk)
            except FileNotFoundError:
                raise CorruptCheckpointError(f"The checkpoint of update {checkpoint.reached} is missing.") from None
            if digest.hexdigest() != checkpoint.sha256:
                raise CorruptCheckpointError(f"The checkpoint of update {checkpoint.reached} is damaged.")

    def delete_unlisted(self, run_id: str, keep: Iterable[Checkpoint], last_attempt: int | None = None) -> None:
        """Delete the trial's files that are not in `keep`, and its folder if nothing is kept.

        A caller whose list may be out of date passes `last_attempt`, the latest attempt that it knows of. Then only
        checkpoints of attempts up to that one are deleted. Errors are ignored, since a leftover file only takes space.
        """
        kept_names = {checkpoint.name for checkpoint in keep}
        with suppress(OSError, StoreError):
            for name in self.list(run_id):
                attempt = Checkpoint.attempt_in(name)
                is_known = last_attempt is None or (attempt is not None and attempt <= last_attempt)
                if is_known and name not in kept_names:
                    self.delete(run_id, name)
            if not kept_names:
                self._remove_empty_folder(run_id)

    def _remove_empty_folder(self, run_id: str) -> None:  # noqa: B027
        """Remove the trial's folder, in a store that has real folders. It may raise if the folder is not empty."""


class FolderStore(CheckpointStore):
    """Keeps checkpoints in `checkpoints/` in the state folder. Every path is made from a run id and numbers.

    Controllers of several databases may share a state folder. Each passes its `database`, and so gets a folder of its
    own for the uploads that are under way. A process that only reads leaves it out.
    """

    def __init__(self, state_dir: Path, database: str = "") -> None:
        self._state_dir = state_dir
        self._root = state_dir / "checkpoints"
        database_key = hashlib.sha256(database.encode()).hexdigest()[:8]
        self._incoming = self._root / f"incoming-{database_key}"

    def put(self, run_id: str, checkpoint: Checkpoint, source: Path) -> None:
        with self.receiving(checkpoint) as upload, source.open("rb") as file:
            for chunk in read_chunks(file):
                upload.write(chunk)
            upload.finish()
            self.commit(run_id, upload)

    def read(self, run_id: str, checkpoint: Checkpoint) -> Iterator[bytes]:
        with self.path(run_id, checkpoint).open("rb") as file:
            yield from read_chunks(file)

    def list(self, run_id: str) -> Sequence[str]:
        try:
            return sorted(path.name for path in (self._root / run_id).iterdir())
        except FileNotFoundError:
            return []

    def delete(self, run_id: str, name: str) -> None:
        (self._root / run_id / name).unlink(missing_ok=True)

    def path(self, run_id: str, checkpoint: Checkpoint) -> Path:
        """Return where the checkpoint's file belongs, whether or not it exists."""
        return self._root / run_id / checkpoint.name

    def folder(self, run_id: str) -> Path:
        """Return the folder of a trial's checkpoints, whether or not it exists."""
        return self._root / run_id

    def run_ids(self) -> set[str]:
        """Return the run ids that have a folder here."""
        return {path.name for path in self._root.glob("*") if not path.name.startswith("incoming-")}

    @contextmanager
    def receiving(self, checkpoint: Checkpoint) -> Iterator[PartialUpload]:
        """Start an upload, which is deleted at the end of the block unless `commit` has taken it.

        Raises `DiskFullError` at once if the checkpoint cannot fit, and in place of any `OSError` in the block.
        """
        with writing_in(self._state_dir):
            self._incoming.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._incoming).free < checkpoint.size + _RESERVED_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            upload = PartialUpload(self._incoming, checkpoint)
            try:
                yield upload
            finally:
                upload.discard()

    def commit(self, run_id: str, upload: PartialUpload) -> None:
        """Move a finished upload into the trial's folder, so that it survives a power cut.

        This step is apart from the writing, and quick, so that the controller can take it while it holds its lock.
        """
        path = self.path(run_id, upload.checkpoint)
        path.parent.mkdir(exist_ok=True)
        upload.path.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def delete_partial_uploads(self) -> None:
        """Delete the uploads that an earlier controller of this database left unfinished."""
        shutil.rmtree(self._incoming, ignore_errors=True)

    def _remove_empty_folder(self, run_id: str) -> None:
        (self._root / run_id).rmdir()


class PartialUpload:
    """Holds a checkpoint in a temporary file while it arrives, and checks it against its record."""

    def __init__(self, folder: Path, checkpoint: Checkpoint) -> None:
        descriptor, name = tempfile.mkstemp(dir=folder)
        self.checkpoint = checkpoint
        self.path = Path(name)
        self._file = os.fdopen(descriptor, "wb")
        self._digest = hashlib.sha256()

    def write(self, chunk: bytes) -> None:
        """Append a chunk. Raises `InputError` if the file would exceed the checkpoint's stated size."""
        if self._file.tell() + len(chunk) > self.checkpoint.size:
            raise InputError("The checkpoint is longer than its stated size.")
        self._digest.update(chunk)
        self._file.write(chunk)

    def finish(self) -> None:
        """Verify the checksum and sync the file to disk. Raises `InputError` if the checksum differs."""
        if self._digest.hexdigest() != self.checkpoint.sha256:
            raise InputError("The checkpoint was damaged on its way: its checksum differs.")
        self._file.flush()
        os.fsync(self._file.fileno())

    def discard(self) -> None:
        """Close the temporary file, and delete it unless it has been moved."""
        with suppress(OSError):
            self._file.close()
        self.path.unlink(missing_ok=True)


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the rest of an open file, one MiB at a time."""
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


@contextmanager
def writing_in(state_dir: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `DiskFullError` that names the state folder."""
    try:
        yield
    except OSError as error:
        raise DiskFullError(
            f"The controller cannot write in {state_dir}: {error.strerror}. Free some space there."
        ) from None
