"""Places, packs and restores a program's SWEEP_CHECKPOINT_DIR, which passes between attempts as a zip file."""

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
from isosweep.script.connection import RESULT_FILE
from isosweep.trial.messages import Job

log = logging.getLogger("isosweep")

VERSION = 1
MANIFEST = ".isosweep.json"
_TRAINER_FOLDER = ".isobatch"
_IDLE_FACTOR = 20
"""A scan or a packing is followed by this many times as long without one, so each costs a twentieth at most."""
_TAKEOVER_SECONDS = 5

Listing = dict[str, tuple[int, int]]
"""The size of each file, and the time of its last change in nanoseconds, by its path within the folder."""


class CheckpointDir:
    """Watches the folder, and packs it together with the score that the trial had when the folder last changed."""

    def __init__(self, path: Path, work_dir: Path) -> None:
        """Create the folder at `path`. Zip files are written to `work_dir`."""
        path.mkdir()
        self.path = path
        self.trainer_path = path / _TRAINER_FOLDER
        """Where the checkpoints of an `isobatch.Trainer` go."""
        self._work_dir = work_dir
        self._scanned: Listing = {}
        self._packed: Listing = {}
        self._score: dict[str, Any] = {}
        self._packed_contents: object = None
        """What the latest zip file held. A script that only writes the same files again has got no further."""
        self._next_scan_at = 0.0
        self._next_pack_at = 0.0
        self._pack_count = 0

    def restore(self, zip_path: Path, replace_trainer: bool) -> dict[str, Any]:
        """Unpack and delete an earlier attempt's zip file, and return the score to go on from.

        The score is empty if the folder has our trainer's checkpoint, which restores its own when `fit` reaches it.
        So it is if the folder has only the weights that `replace_trainer` has put there, which the script never reads.
        """
        with zipfile.ZipFile(zip_path) as zip_file:
            manifest = json.loads(zip_file.read(MANIFEST))
            if manifest["version"] > VERSION:
                raise SweepError("The trial's folder was saved by a newer isosweep. Upgrade this one.")
            for name, modified in manifest["modified"].items():
                os.utime(zip_file.extract(name, self.path), ns=(modified, modified))
            self._packed_contents = _contents(zip_file, manifest["score"])
        zip_path.unlink()
        self._scanned = self._packed = self._list_files()
        self._score = manifest["score"]
        has_only_our_weights = replace_trainer and list(self._scanned) == [RESULT_FILE]
        return {} if self.trainer_path.exists() or has_only_our_weights else self._score

    def scan(self, score: dict[str, Any], now: bool = False) -> bool:
        """Scan the folder if that is due, pair any change with `score`, and return whether there was one.

        Call this before the score changes.
        """
        started_at = time.monotonic()
        if not now and started_at < self._next_scan_at:
            return False
        listing = self._list_files()
        has_changed = listing != self._scanned
        if has_changed:
            self._score = score
        self._scanned = listing
        self._next_scan_at = _next_due(started_at)
        return has_changed

    def pair_with(self, score: dict[str, Any]) -> None:
        """Replace the score that goes with the folder as it now is, so that it is packed again."""
        self._score = score
        self._packed = {}

    @property
    def changed_at(self) -> float:
        """When the newest file of the latest scan was written, in seconds since 1970, or 0 if there was none."""
        return max((modified_at for _, modified_at in self._scanned.values()), default=0) / 1e9

    def is_being_written(self, files_being_written: Callable[[], list[str]]) -> bool:
        """Return whether any of those files is in the folder."""
        folder = self.path.resolve()
        return any(Path(file).is_relative_to(folder) for file in files_being_written())

    def pack_if_due(self, files_being_written: Callable[[], list[str]]) -> Path | None:
        """Return a new zip file if the folder has changed, a packing is due, and none of its files is half written."""
        started_at = time.monotonic()
        if self._scanned == self._packed or started_at < self._next_pack_at:
            return None
        try:
            return None if self.is_being_written(files_being_written) else self.pack()
        finally:
            self._next_pack_at = _next_due(started_at)

    def pack(self, is_result: bool = False) -> Path | None:
        """Return a new zip file, or None if there is nothing new or the folder changed while it was being packed.

        A trial's result leaves out our trainer's checkpoints, which serve only to resume.
        """
        if is_result:
            shutil.rmtree(self.trainer_path, ignore_errors=True)
            self._scanned = self._list_files()
            self._packed = {}
            self._packed_contents = None
        if self._scanned == self._packed:
            return None
        self._pack_count += 1
        zip_path = self._work_dir / f"folder{self._pack_count}.zip"
        is_new = False
        try:
            with suppress(FileNotFoundError):
                contents = self._write_zip(zip_path)
                if self._list_files() == self._scanned:
                    is_new = contents != self._packed_contents
                    self._packed = self._scanned
                    self._packed_contents = contents
        except OSError:
            self._packed = self._scanned  # After a full disk, the next try waits for the next change.
            raise
        finally:
            if not is_new:
                zip_path.unlink(missing_ok=True)
        return zip_path if is_new else None

    def _write_zip(self, zip_path: Path) -> object:
        modified = {name: modified_at for name, (_, modified_at) in self._scanned.items()}
        manifest = {"version": VERSION, "score": self._score, "modified": modified}
        with zipfile.ZipFile(zip_path, "w", strict_timestamps=False) as zip_file:
            for name in self._scanned:
                zip_file.write(self.path / name, name)
            zip_file.writestr(MANIFEST, json.dumps(manifest))
            return _contents(zip_file, self._score)

    def _list_files(self) -> Listing:
        listing = {}
        for folder, _, names in os.walk(self.path):
            for name in names:
                path = Path(folder, name)
                with suppress(OSError):
                    if path.is_file() and name.isprintable() and name != MANIFEST:
                        status = path.stat()
                        listing[str(path.relative_to(self.path))] = (status.st_size, status.st_mtime_ns)
        return listing


class CheckpointDirLocation:
    """Reserves one path for all of a trial's attempts on a machine, since scripts store absolute paths.

    An earlier attempt may still be running here, if its agent is frozen or cut off. It is asked to leave.
    """

    def __init__(self, job: Job, work_dir: Path) -> None:
        assert job.tracking is not None
        self._attempt = job.tracking.attempt
        self._parent = job.folder / "work" / f"trial-{host_id()}-{job.tracking.run_id}"
        self._claim_file = self._parent / "claimed-by"
        self._lock = FileLock(self._parent.with_suffix(".lock"))
        is_reserved = job.checkpoints is not None and self._reserve()
        self.path = (self._parent if is_reserved else work_dir) / "folder"
        """It does not exist yet. `script.model_checkpoint_patch` knows it by the run's id and this last name."""

    def is_wanted_by_later_attempt(self) -> bool:
        """Return whether a later attempt is waiting for the path, which shows that this one's lease has ended."""
        with suppress(OSError, ValueError):
            return self._lock.is_locked and int(self._claim_file.read_text()) > self._attempt
        return False

    def release(self) -> None:
        """Delete the folder, and free its path."""
        if self._lock.is_locked:
            shutil.rmtree(self._parent, ignore_errors=True)
            Path(self._lock.lock_file).unlink(missing_ok=True)
            self._lock.release()

    def _reserve(self) -> bool:
        with suppress(OSError):
            self._claim_file.write_text(str(self._attempt))
        try:
            self._lock.acquire(timeout=_TAKEOVER_SECONDS)
        except Timeout:
            log.warning("Warning: a frozen attempt still has SWEEP_CHECKPOINT_DIR here, so this one gets another path.")
            return False
        shutil.rmtree(self._parent, ignore_errors=True)
        self._parent.mkdir(exist_ok=True)
        return True


def _contents(zip_file: zipfile.ZipFile, score: dict[str, Any]) -> object:
    """Return a value that is equal for two zip files with the same files and score, whenever they were written."""
    entries = [entry for entry in zip_file.infolist() if entry.filename != MANIFEST]
    checksums = {entry.filename: (entry.file_size, entry.CRC) for entry in entries}
    return checksums, score


def _next_due(started_at: float) -> float:
    now = time.monotonic()
    return now + _IDLE_FACTOR * (now - started_at)
