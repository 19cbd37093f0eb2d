"""Holds the checkpoint stores that agents and commands use: at a sweep's own URL, or through the controller.

The controller must never import this module, because it opens nothing that a sweep file names.
"""

import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from isosweep.checkpoints.store import CheckpointStore, read_chunks
from isosweep.checkpoints.store import CorruptCheckpointError as CorruptCheckpointError
from isosweep.checkpoints.store import StoreError as StoreError
from isosweep.errors import InputError
from isosweep.protocol.records import Checkpoint, TrialCheckpoints
from isosweep.settings import redacted
from isosweep.sweepfile.command import expanded

Download = Callable[[str], Iterator[bytes]]
"""Fetches one trial's checkpoint from the controller, by its name."""
Upload = Callable[[Checkpoint, Iterable[bytes]], object]
"""Sends one trial's checkpoint to the controller."""

_PERMANENT_ERRORS = (ImportError, ValueError, InputError, PermissionError, NotADirectoryError)


class MisconfiguredStoreError(StoreError):
    """The URL or this machine's access to it is wrong, so trying again will not help."""


class NoBucket(MisconfiguredStoreError):
    """The object store answered that the URL's bucket does not exist."""


def open_store(url: str | None, download: Download, upload: Upload | None = None) -> CheckpointStore:
    """Return the store at the sweep's `checkpoint_url`, or the controller's store if the sweep has no URL.

    `download` and `upload` are the caller's requests to the controller. One who only reads needs no `upload`.
    """
    if url is None:
        return ControllerStore(download, upload)
    return FsspecStore(url)


def delete_unlisted_at_urls(trials: Iterable[TrialCheckpoints]) -> None:
    """Delete the checkpoints that these trials no longer keep, on behalf of the controller, which opens no URL."""
    for trial in trials:
        if trial.url is not None:
            FsspecStore(trial.url).delete_unlisted(trial.folder, trial.checkpoints, last_attempt=trial.attempts)


def copy_checkpoints(source: TrialCheckpoints, target: TrialCheckpoints) -> None:
    """Copy a trial's checkpoints from its folder at one URL to another trial's, by way of this machine's disk."""
    assert source.url is not None and target.url is not None, "the controller copies its own files"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "checkpoint")
        for checkpoint in target.checkpoints:
            FsspecStore(source.url).download(source.folder, checkpoint, file)
            FsspecStore(target.url).put(target.folder, checkpoint, file)


def check_url(url: str) -> None:
    """Write, read and delete a small file at the URL. Raises `StoreError`, which says what to fix."""
    content = b"isosweep"
    with _open_filesystem(url) as (filesystem, root):
        path = f"{root}/.isosweep-check-{secrets.token_hex(8)}"
        with _create_file(filesystem, url, path) as file:
            file.write(content)
        try:
            is_intact = filesystem.cat_file(path) == content
        except FileNotFoundError:
            is_intact = False
        if not is_intact:
            raise OSError("a file that was written there could not be read back")
        filesystem.rm_file(path)


class FsspecStore(CheckpointStore):
    """Keeps checkpoints at a URL that fsspec can open. Any method raises `StoreError` if the URL cannot be used."""

    def __init__(self, url: str) -> None:
        self._url = url

    def put(self, run_id: str, checkpoint: Checkpoint, source: Path) -> None:
        with (
            self._open_folder(run_id) as (filesystem, folder),
            source.open("rb") as file,
            _create_file(filesystem, self._url, f"{folder}/{checkpoint.name}") as target,
        ):
            for chunk in read_chunks(file):
                target.write(chunk)

    def read(self, run_id: str, checkpoint: Checkpoint) -> Iterator[bytes]:
        with (
            self._open_folder(run_id) as (filesystem, folder),
            filesystem.open(f"{folder}/{checkpoint.name}", "rb") as file,
        ):
            yield from read_chunks(file)

    def list(self, run_id: str) -> Sequence[str]:
        try:
            with self._open_folder(run_id) as (filesystem, folder):
                paths = filesystem.ls(folder, detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rpartition("/")[2] for path in paths)

    def delete(self, run_id: str, name: str) -> None:
        with suppress(FileNotFoundError), self._open_folder(run_id) as (filesystem, folder):
            filesystem.rm_file(f"{folder}/{name}")

    def has_folder(self, run_id: str) -> bool:
        """Return whether the trial's folder can be seen from this machine."""
        with self._open_folder(run_id) as (filesystem, folder):
            return bool(filesystem.exists(folder))

    def _remove_empty_folder(self, run_id: str) -> None:
        with self._open_folder(run_id) as (filesystem, folder):
            if not _is_object_store(filesystem):
                filesystem.rmdir(folder)

    @contextmanager
    def _open_folder(self, run_id: str) -> Iterator[tuple[Any, str]]:
        """Yield the file system, and the path of the trial's folder in it."""
        with _open_filesystem(self._url) as (filesystem, root):
            yield filesystem, f"{root}/{run_id}"


class ControllerStore(CheckpointStore):
    """Reaches one trial's checkpoints in the controller's `FolderStore`, through requests that name that trial.

    The controller records a checkpoint as it receives it. It also deletes the ones that it no longer keeps, and lets
    nobody else do so. So from here there is nothing to list or to delete.
    """

    def __init__(self, download: Download, upload: Upload | None = None) -> None:
        self._download = download
        self._upload = upload

    def put(self, run_id: str, checkpoint: Checkpoint, source: Path) -> None:
        if self._upload is None:
            raise StoreError("Only the agent that runs a trial can send its checkpoints to the controller.")
        with source.open("rb") as file:
            self._upload(checkpoint, read_chunks(file))

    def read(self, run_id: str, checkpoint: Checkpoint) -> Iterator[bytes]:
        return self._download(checkpoint.name)

    def list(self, run_id: str) -> Sequence[str]:
        return []

    def delete(self, run_id: str, name: str) -> None:
        pass


@contextmanager
def _open_filesystem(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the URL's file system and path. In the block, any error but `FileNotFoundError` becomes a `StoreError`."""
    import fsspec  # It is slow to import, and most sweeps do without it.

    try:
        filesystem, root = fsspec.url_to_fs(expanded(url))
        filesystem.dircache.use_listings_cache = False  # Other agents write there too.
        yield filesystem, root.rstrip("/")
    except (FileNotFoundError, StoreError):
        raise
    except Exception as error:  # Each file system has errors of its own.
        problem = f"Cannot use checkpoint_url {url}: {str(error).rstrip('.')}. Check the URL, and your access to it."
        error_class = MisconfiguredStoreError if isinstance(error, _PERMANENT_ERRORS) else StoreError
        raise error_class(redacted(problem)) from None


@contextmanager
def _create_file(filesystem: Any, url: str, path: str) -> Iterator[Any]:
    """Open a new file. In an object store no folder is made for it, since that would create a missing bucket."""
    try:
        if not _is_object_store(filesystem):
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        with filesystem.open(path, "wb") as file:
            yield file
    except FileNotFoundError as error:
        if not _is_object_store(filesystem):
            raise OSError(str(error)) from None
        bucket = path.partition("/")[0]
        problem = f"Cannot use checkpoint_url {url}: there is no bucket {bucket}. Create it, or mend the URL."
        raise NoBucket(redacted(problem)) from None


def _is_object_store(filesystem: Any) -> bool:
    """Return whether this is S3, Google Cloud Storage or Azure, which are fsspec's asynchronous file systems."""
    unwrapped = getattr(filesystem, "fs", filesystem)  # A cache keeps the file system that it wraps in `fs`.
    return bool(unwrapped.async_impl)
