"""Records which trial has claimed a folder for Lightning's checkpoints or logs, and which has saved a file of weights.

A folder's claim is a hidden file in it. A file's is in the state folder, since beside the weights it would confuse a
script that lists its checkpoints.
"""

from __future__ import annotations

import fcntl
import fnmatch
import functools
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from isosweep.script.own_files import real_files
from isosweep.script.own_files.weights_files import CHECKPOINT_SUFFIX

_FILES_BY_KIND = {"checkpoints": (f"*{CHECKPOINT_SUFFIX}",), "logs": ("metrics.csv", "hparams.yaml")}
"""The files that a second run would replace in a folder of each kind."""
_VERSION = 1
_CREATION_SECONDS = 2
"""How long a claim holds for a file that its trial has not yet created."""


class FileClaims:
    """Takes and reads claims for one trial. `claimant` has that trial's `name`, `sweep` and `program`.

    A claim lapses when its file is deleted, or changed by anything but its trial.
    """

    def __init__(self, folder: Path, claimant: dict[str, Any]) -> None:
        self._folder = folder / f"v{_VERSION}"
        self._claimant = claimant
        self._unfinished: set[str] = set()
        """The files that this process has claimed, and may still be writing."""

    def holder(self, file: str) -> dict[str, Any]:
        """Return the `name`, `sweep` and `program` of the trial that has saved the file, if one has."""
        claim = _read_claim(self._record_of(file))
        if not claim:
            return {}
        stamp = _stamp_of(file)
        if claim["stamp"] is not None:
            holds = claim["stamp"] == stamp
        else:  # The trial is saving it, or was killed while it did.
            holds = stamp is not None or time.time() - claim["taken_at"] < _CREATION_SECONDS
        return claim if holds else {}

    def is_own(self, file: str) -> bool:
        """Return whether this trial has saved the file, in any of its processes."""
        return bool(self.holder(file).get("name") == self._claimant["name"])

    def take(self, file: str) -> bool:
        """Claim a file that is about to be saved. Return False if another trial has been quicker."""
        with self._locked():
            holder = self.holder(file)
            if holder and holder["name"] != self._claimant["name"]:
                return False
            self._write(file, stamp=None)
        self._unfinished.add(file)
        return True

    def finish(self, file: str) -> None:
        """Tie this trial's claim, if it has one, to the file as it has just been saved."""
        self._unfinished.discard(file)
        if _read_claim(self._record_of(file)).get("name") == self._claimant["name"]:
            self._write(file, _stamp_of(file))

    def finish_all(self) -> None:
        """Complete the claims on files that the script has written through `open`, now that it has ended."""
        for file in list(self._unfinished):
            self.finish(file)

    def release(self, file: str) -> None:
        """Drop this trial's claim, if it has one, on a file that is about to be deleted or moved."""
        if self.is_own(file):
            self._record_of(file).unlink(missing_ok=True)

    def has_any_in(self, folder: str) -> bool:
        """Return whether any trial has claimed a file in the folder, whose path is absolute."""
        status = real_files.status(folder)
        return status is not None and real_files.exists(_cached_records_of(self._folder, folder, status.st_ino))

    def move(self, old_folder: Any, new_folder: Any) -> None:
        """Let the claims on a folder's files follow it to its new name."""
        old, new = (_records_of(self._folder, real_files.resolve(folder)) for folder in (old_folder, new_folder))
        if old != new and real_files.exists(old):
            with self._locked():
                shutil.rmtree(new, ignore_errors=True)
                old.rename(new)

    def _record_of(self, file: str) -> Path:
        folder, name = os.path.split(real_files.resolve(file))
        return _records_of(self._folder, folder) / hashlib.sha256(name).hexdigest()

    def _write(self, file: str, stamp: list[int] | None) -> None:
        record = self._record_of(file)
        record.parent.mkdir(exist_ok=True)
        draft = record.with_suffix(f".{os.urandom(8).hex()}")
        draft.write_text(json.dumps({**self._claimant, "stamp": stamp, "taken_at": time.time()}), encoding="utf-8")
        draft.replace(record)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other processes out. Unlike `flock`, this lock passes to no fork, and blocks no signal's handler."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "lock").open("a") as lock:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.lockf(lock, fcntl.LOCK_EX)
            yield


def claim_folder(folder: Path, kind: str, claimant: dict[str, Any]) -> None:
    """Claim the folder for files of that kind, unless it holds some already or another trial has claimed it."""
    marker = folder / f".isosweep-{kind}"
    with suppress(OSError):  # Another trial has been quicker, or the file system has no hard links.
        if marker.exists() or any(fnmatch.filter(real_files.names_in(folder), name) for name in _FILES_BY_KIND[kind]):
            return
        folder.mkdir(parents=True, exist_ok=True)
        draft = marker.with_suffix(f".{os.urandom(8).hex()}")
        try:
            draft.write_text(json.dumps(claimant))
            os.link(draft, marker)
        finally:
            draft.unlink(missing_ok=True)


def folder_holder(folder: Path, kind: str = "checkpoints") -> dict[str, Any]:
    """Return the `name`, `sweep` and `program` of the trial that has claimed the folder, if one has."""
    return _read_claim(folder / f".isosweep-{kind}")


def _read_claim(record: Path) -> dict[str, Any]:
    """Return what the record of a claim holds, which is nothing if it is missing or unreadable."""
    try:
        return dict(json.loads(record.read_bytes()))
    except (OSError, ValueError):
        return {}


def _records_of(all_records: Path, real_folder: bytes) -> Path:
    """Return where the claims on one folder's files are recorded."""
    return all_records / hashlib.sha256(real_folder).hexdigest()


@functools.lru_cache(maxsize=1024)
def _cached_records_of(all_records: Path, folder: str, inode: int) -> Path:
    """Follow a folder's links once, since a data set may open millions of files. A changed link gives another inode."""
    return _records_of(all_records, real_files.resolve(folder))


def _stamp_of(file: str) -> list[int] | None:
    """Return the file's size and the time of its last change, or None if there is no such file."""
    status = real_files.status(file)
    return None if status is None else [status.st_size, status.st_mtime_ns]
