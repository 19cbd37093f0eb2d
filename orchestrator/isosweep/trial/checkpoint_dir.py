"""The folder that a program keeps checkpoints in. It travels from one attempt to the next as a zip file.

Where a program's checkpoint folder is: at one path for all of a trial's attempts on a machine.

Scripts store absolute paths in their checkpoints, so a resumed one must find its files where it left them.
"""

import json
import logging
import os
import shutil
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from isosweep.errors import SweepError
from isosweep.host import host_id
from isosweep.trial.messages import Job

VERSION = 1
_MANIFEST = ".isosweep.json"
_TRAINER = ".isobatch"
_REST = 20
"""Looking and packing are each followed by this many times as long without, so they cost a twentieth at most."""

Listing = dict[str, tuple[int, int]]
log = logging.getLogger("isosweep")

_TAKEOVER_SECONDS = 5


class CheckpointDir:
    def __init__(self, path: Path, scratch: Path) -> None:
        self.path, self.trainer_path, self._scratch = path, path / _TRAINER, scratch
        path.mkdir()
        self._seen: Listing = {}
        self._packed: Listing = {}
        self._score: dict[str, Any] = {}
        self._contents: object = None
        """What the latest zip file held. A script that only writes the same files again has got no further."""
        self._look_at = self._pack_at = 0.0
        self._count = 0

    def restore(self, archive: Path) -> dict[str, Any]:
        """Returns the score to go on from. Our trainer restores its own, once the program has got back to it."""
        with zipfile.ZipFile(archive) as file:
            manifest = json.loads(file.read(_MANIFEST))
            if manifest["version"] > VERSION:
                raise SweepError("The trial's folder was saved by a newer isosweep. Upgrade this one.")
            for name, modified in manifest["modified"].items():
                os.utime(file.extract(name, self.path), ns=(modified, modified))
            self._contents = _contents(file, manifest["score"])
        archive.unlink()
        self._seen = self._packed = self._listing()
        self._score = manifest["score"]
        return {} if self.trainer_path.exists() else self._score

    def look(self, score: dict[str, Any], now: bool = False) -> None:
        """Call it before the score changes, so that what has been saved is paired with the score that it had."""
        if now or time.monotonic() >= self._look_at:
            began, before, self._seen = time.monotonic(), self._seen, self._listing()
            self._score = self._score if self._seen == before else score
            self._look_at = _rested(began)

    def pack_if_due(self, writers: Callable[[], list[str]]) -> Path | None:
        """`writers` lists the files that are open for writing. None is packed half written."""
        if self._seen == self._packed or (began := time.monotonic()) < self._pack_at:
            return None
        try:
            is_busy = any(Path(file).is_relative_to(self.path.resolve()) for file in writers())
            return None if is_busy else self.pack()
        finally:
            self._pack_at = _rested(began)

    def pack(self, is_result: bool = False) -> Path | None:
        """None if there is nothing new, or it changed meanwhile."""
        if is_result:
            shutil.rmtree(self.trainer_path, ignore_errors=True)
            self._seen, self._packed, self._contents = self._listing(), {}, None
        if self._seen == self._packed:
            return None
        self._count += 1
        archive, is_new = self._scratch / f"folder{self._count}.zip", False
        try:
            with suppress(FileNotFoundError):
                contents = self._write(archive)
                if self._listing() == self._seen:
                    is_new = contents != self._contents
                    self._packed, self._contents = self._seen, contents
        except OSError:
            self._packed = self._seen  # a full disk is tried again at the next change
            raise
        finally:
            if not is_new:
                archive.unlink(missing_ok=True)
        return archive if is_new else None

    def _write(self, archive: Path) -> object:
        modified = {name: when for name, (_, when) in self._seen.items()}
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as file:
            for name in self._seen:
                file.write(self.path / name, name)
            file.writestr(_MANIFEST, json.dumps({"version": VERSION, "score": self._score, "modified": modified}))
            return _contents(file, self._score)

    def _listing(self) -> Listing:
        found = {}
        for folder, _, names in os.walk(self.path):
            for path in (Path(folder, name) for name in names):
                with suppress(OSError):
                    if path.is_file() and path.name.isprintable() and path.name != _MANIFEST:
                        found[str(path.relative_to(self.path))] = (status := path.stat()).st_size, status.st_mtime_ns
        return found


def _contents(archive: zipfile.ZipFile, score: dict[str, Any]) -> object:
    files = {
        entry.filename: (entry.file_size, entry.CRC) for entry in archive.infolist() if entry.filename != _MANIFEST
    }
    return files, score


def _rested(began: float) -> float:
    return (now := time.monotonic()) + _REST * (now - began)


class CheckpointDirLocation:
    """An earlier attempt may still be running here, if its agent is frozen or cut off. It is asked to leave."""

    def __init__(self, job: Job, scratch: Path) -> None:
        assert job.tracking is not None
        self._attempt = job.tracking.attempt
        self._place = job.folder / "work" / f"trial-{host_id()}-{job.tracking.run_id}"
        self._claim = self._place / "claimed-by"
        self._lock = FileLock(self._place.with_suffix(".lock"))
        is_ours = job.checkpoints is not None and self._take()
        self.path = (self._place if is_ours else scratch) / "folder"
        """It does not exist yet. `script.model_checkpoints` knows any attempt's by the run's id and this last name."""

    def is_wanted_by_later_attempt(self) -> bool:
        with suppress(OSError, ValueError):
            return self._lock.is_locked and int(self._claim.read_text()) > self._attempt
        return False

    def release(self) -> None:
        if self._lock.is_locked:
            shutil.rmtree(self._place, ignore_errors=True)
            Path(self._lock.lock_file).unlink(missing_ok=True)
            self._lock.release()

    def _take(self) -> bool:
        with suppress(OSError):
            self._claim.write_text(str(self._attempt))
        try:
            self._lock.acquire(timeout=_TAKEOVER_SECONDS)
        except Timeout:
            log.warning("Warning: a frozen attempt still has SWEEP_CHECKPOINT_DIR here, so this one gets another path.")
            return False
        shutil.rmtree(self._place, ignore_errors=True)
        self._place.mkdir(exist_ok=True)
        return True
