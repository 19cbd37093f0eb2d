"""Checkpoints at a sweep's own URL, and checking any checkpoint against its record."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from isosweep.errors import SweepError
from isosweep.protocol.records import Checkpoint, Holdings
from isosweep.redaction import redacted
from isosweep.sweepfile.variables import expanded

CHUNK = 2**20


class Damaged(SweepError):
    """A checkpoint is missing, or is not what was saved."""


class ShelfError(SweepError):
    """The URL cannot be used from this machine."""


class Shelf:
    """One trial's folder. A file counts only once the controller has its checksum, so a torn one is never read."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings

    def put(self, file: Path, name: str) -> None:
        with self._opened() as (system, folder), file.open("rb") as source:
            system.makedirs(folder, exist_ok=True)
            with system.open(f"{folder}/{name}", "wb") as target:
                shutil.copyfileobj(source, target, CHUNK)

    def read(self, name: str) -> Iterator[bytes]:
        with self._opened() as (system, folder), system.open(f"{folder}/{name}", "rb") as source:
            yield from iter(lambda: source.read(CHUNK), b"")

    def exists(self) -> bool:
        with self._opened() as (system, folder):
            return bool(system.exists(folder))

    def remove(self, name: str) -> None:
        with suppress(ShelfError, FileNotFoundError), self._opened() as (system, folder):
            system.rm_file(f"{folder}/{name}")

    def tidy(self) -> None:
        """Delete the checkpoints that the trial's record does not list. A later attempt's are not known to it."""
        kept = {point.name for point in self._holdings.checkpoints}
        with suppress(ShelfError, FileNotFoundError), self._opened() as (system, folder):
            system.invalidate_cache(folder)
            for path in system.ls(folder, detail=False):
                attempt = Checkpoint.attempt_in(name := path.rpartition("/")[2])
                if attempt is not None and attempt <= self._holdings.attempts and name not in kept:
                    system.rm_file(path)
            if not kept:
                system.rmdir(folder)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, str]]:
        import fsspec  # slow to import, and most sweeps do without it

        try:
            system, root = fsspec.url_to_fs(expanded(self._holdings.url))
            yield system, f"{root.rstrip('/')}/{self._holdings.folder}"
        except FileNotFoundError:
            raise
        except Exception as error:  # each file system has errors of its own
            raise ShelfError(redacted(f"Cannot use checkpoint_url {self._holdings.url}: {error}")) from None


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
                raise Damaged(f"The checkpoint of update {point.updates} is missing.") from None
        if digest.hexdigest() != point.sha256:
            raise Damaged(f"The checkpoint of update {point.updates} is damaged.")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
