"""Checkpoints at a sweep's own URL, and checking any checkpoint against its record."""

import hashlib
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from isosweep.errors import InputError, SweepError
from isosweep.protocol.records import Checkpoint, TrialCheckpoints
from isosweep.settings import redacted
from isosweep.sweepfile.command import expanded

CHUNK = 2**20


class CorruptCheckpointError(SweepError):
    """A checkpoint is missing, or is not what was saved."""


class StoreError(SweepError):
    """The URL cannot be used from this machine."""


class Misconfigured(StoreError):
    """Trying again will not help."""


class NoBucket(Misconfigured):
    """The store answered that the URL's bucket does not exist."""


def check_url(url: str) -> None:
    """Write, read and delete a small file at the URL. Raises `StoreError`, which says what to mend."""
    with _opened(url) as (system, root):
        path, content = f"{root}/.isosweep-check-{secrets.token_hex(8)}", b"isosweep"
        with _writing(system, url, path) as file:
            file.write(content)
        try:
            is_intact = system.cat_file(path) == content
        except FileNotFoundError:
            is_intact = False
        if not is_intact:
            raise OSError("a file that was written there could not be read back")
        system.rm_file(path)


class UrlStore:
    """One trial's folder. A file counts only once the controller has its checksum, so a torn one is never read."""

    def __init__(self, holdings: TrialCheckpoints) -> None:
        self._holdings = holdings

    def put(self, file: Path, name: str) -> None:
        with (
            self._opened() as (system, folder),
            file.open("rb") as source,
            _writing(system, self._holdings.url, f"{folder}/{name}") as target,
        ):
            shutil.copyfileobj(source, target, CHUNK)

    def read(self, name: str) -> Iterator[bytes]:
        with self._opened() as (system, folder), system.open(f"{folder}/{name}", "rb") as source:
            yield from iter(lambda: source.read(CHUNK), b"")

    def exists(self) -> bool:
        with self._opened() as (system, folder):
            return bool(system.exists(folder))

    def remove(self, name: str) -> None:
        with suppress(StoreError, FileNotFoundError), self._opened() as (system, folder):
            system.rm_file(f"{folder}/{name}")

    def tidy(self) -> None:
        """Delete the checkpoints that the trial's record does not list. A later attempt's are not known to it."""
        kept = {point.name for point in self._holdings.checkpoints}
        with suppress(StoreError, FileNotFoundError), self._opened() as (system, folder):
            for path in system.ls(folder, detail=False):
                attempt = Checkpoint.attempt_in(name := path.rpartition("/")[2])
                if attempt is not None and attempt <= self._holdings.attempts and name not in kept:
                    system.rm_file(path)
            if not kept and not _is_object_store(system):
                system.rmdir(folder)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, str]]:
        with _opened(self._holdings.url) as (system, root):
            yield system, f"{root}/{self._holdings.folder}"


@contextmanager
def _opened(url: str | None) -> Iterator[tuple[Any, str]]:
    """Give the URL's file system and path. Any error but `FileNotFoundError` becomes a `StoreError`."""
    import fsspec  # slow to import, and most sweeps do without it

    try:
        system, root = fsspec.url_to_fs(expanded(url))
        system.dircache.use_listings_cache = False  # other agents write there too
        yield system, root.rstrip("/")
    except (FileNotFoundError, StoreError):
        raise
    except Exception as error:  # each file system has errors of its own
        is_lasting = isinstance(error, ImportError | ValueError | InputError | PermissionError | NotADirectoryError)
        problem = f"Cannot use checkpoint_url {url}: {str(error).rstrip('.')}. Check the URL, and your access to it."
        raise (Misconfigured if is_lasting else StoreError)(redacted(problem)) from None


@contextmanager
def _writing(system: Any, url: str | None, path: str) -> Iterator[Any]:
    """Open a new file. In an object store no folder is made for it, since that would create a missing bucket."""
    try:
        if not _is_object_store(system):
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
        with system.open(path, "wb") as file:
            yield file
    except FileNotFoundError as error:
        if not _is_object_store(system):
            raise OSError(str(error)) from None
        bucket = path.partition("/")[0]
        problem = f"Cannot use checkpoint_url {url}: there is no bucket {bucket}. Create it, or mend the URL."
        raise NoBucket(redacted(problem)) from None


def _is_object_store(system: Any) -> bool:
    """fsspec's file systems for S3, Google Cloud Storage and Azure are its asynchronous ones."""
    return bool(getattr(system, "fs", system).async_impl)


def receive(chunks: Iterable[bytes], point: Checkpoint, target: Path) -> None:
    """Write `target` whole and checked, or not at all."""
    digest, draft = hashlib.sha256(), target.with_name(f"{target.name}.part")
    try:
        with draft.open("wb") as file:
            try:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
            except FileNotFoundError:
                raise CorruptCheckpointError(f"The checkpoint of update {point.reached} is missing.") from None
        if digest.hexdigest() != point.sha256:
            raise CorruptCheckpointError(f"The checkpoint of update {point.reached} is damaged.")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
