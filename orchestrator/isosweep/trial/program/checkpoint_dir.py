"""Places, watches, packs and restores a program's SWEEP_CHECKPOINT_DIR, which passes between attempts as a zip file."""

import logging
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from isosweep.checkpoints import folder_archive
from isosweep.checkpoints.folder_archive import MANIFEST, Entry
from isosweep.host import host_id
from isosweep.trial.messages import Job
from isosweep.trial.program.open_files import OpenFiles, ReadWatch

log = logging.getLogger("isosweep")

_TAKEOVER_SECONDS = 5
_TRAINER_FOLDER = ".isobatch"
_IDLE_FACTOR = 20
"""The pause after a scan or a packing, as a multiple of the time that it took."""
_MAX_RESULT_TRIES = 20
_RETRY_SECONDS = 0.1

Listing = dict[str, Entry]
"""The folder's files and links, by their paths within it."""


class CheckpointDir:
    """Watches the folder, and packs it together with the score that the trial had when the folder last changed.

    Logs travel with the other files, but a new line in one is no change, unless the folder holds nothing else.
    """

    def __init__(self, path: Path, work_dir: Path, attempt: int) -> None:
        """Create the folder at `path`. Zip files are written to `work_dir`."""
        path.mkdir()
        self.path = path
        self.trainer_path = path / _TRAINER_FOLDER
        """Where the checkpoints of an `isobatch.Trainer` go."""
        self.first_attempt = attempt
        """The attempt in which the folder was last empty."""
        self.open_files = OpenFiles(path)
        self._work_dir = work_dir
        self._scanned: Listing = {}
        self._packed: Listing = {}
        self._score: dict[str, Any] = {}
        self._packed_contents: object = None
        """What the latest zip file held. A script that only writes the same files again has got no further."""
        self._read_watch: ReadWatch | None = None
        self._next_scan_at = 0.0
        self._next_pack_at = 0.0
        self._pack_count = 0

    def restore(self, zip_path: Path) -> dict[str, Any]:
        """Unpack and delete an earlier attempt's zip file, and return the score to go on from.

        The score is empty if the folder has our trainer's checkpoint, which restores its own when `fit` reaches it.
        """
        manifest = folder_archive.extract(zip_path, self.path)
        self._score = dict(manifest["score"])
        self._packed_contents = (folder_archive.checksums(zip_path), self._score)
        zip_path.unlink()
        self.first_attempt = manifest.get("first_attempt", 1)
        self._scanned = self._packed = self._list_files()
        if any(self.trainer_path.glob("fit*.ckpt")):
            return {}
        files = {name: entry for name, entry in self._state(self._scanned).items() if entry.target is None}
        if any(entry.size for entry in files.values()):  # Empty files say all that they have to say by their names.
            self._read_watch = ReadWatch([self.path / name for name in files])
        return self._score

    def was_ignored(self) -> bool:
        """Return True once, if the program was given files of its own and has read none of them by now."""
        watch = self._read_watch
        if watch is None:
            return False
        self._read_watch = None
        has_read = watch.has_read()
        watch.close()
        return not has_read

    def scan(self, score: dict[str, Any], now: bool = False) -> bool:
        """Scan the folder if that is due, pair any change with `score`, and return whether there was one.

        Call this before the score changes.
        """
        started_at = time.monotonic()
        if not now and started_at < self._next_scan_at:
            return False
        listing = self._list_files()
        has_changed = self._differ(listing, self._scanned)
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
        return max((entry.modified for entry in self._state(self._scanned).values()), default=0) / 1e9

    def pack_if_due(self) -> Path | None:
        """Return a new zip file if the folder has changed, a packing is due, and none of its files is half written."""
        started_at = time.monotonic()
        if not self._differ(self._scanned, self._packed) or started_at < self._next_pack_at:
            return None
        if self._read_watch is not None and not self._read_watch.has_read():
            return None  # Packing reads the files, and the program has not resumed from them.
        try:
            return None if self.open_files.is_saving() else self.pack()
        finally:
            self._next_pack_at = _next_due(started_at)

    def pack(self) -> Path | None:
        """Return a new zip file, or None if there is nothing new or the folder changed while it was being packed."""
        if not self._differ(self._scanned, self._packed):
            return None
        try:
            zip_path = self._write_zip(self._scanned)
        except OSError:
            self._packed = self._scanned  # After a full disk, the next try waits for the next change.
            raise
        if zip_path is None:
            return None
        self._packed = self._scanned
        contents = (folder_archive.checksums(zip_path), self._score)
        if contents == self._packed_contents:
            zip_path.unlink()
            return None
        self._packed_contents = contents
        return zip_path

    def pack_result(self, weights: Mapping[str, Any] | None) -> Path | None:
        """Return the zip file of a complete trial, or None if its folder is empty. `weights` goes into the manifest.

        It leaves out our trainer's checkpoints, which serve only to resume. A link to a file becomes a copy, which any
        tool can unpack. Raises `OSError` if it cannot be written.
        """
        shutil.rmtree(self.trainer_path, ignore_errors=True)
        for _ in range(_MAX_RESULT_TRIES):
            self._scanned = self._list_files()
            if not self._scanned:
                return None
            copies = {name: _entry_of(self.path / name) for name in self._scanned if (self.path / name).is_file()}
            if zip_path := self._write_zip(self._scanned | copies, weights=weights):
                return zip_path
            time.sleep(_RETRY_SECONDS)
        raise OSError("A process that the program has left behind keeps changing SWEEP_CHECKPOINT_DIR")

    def _write_zip(self, entries: Listing, **fields: Any) -> Path | None:
        """Return a new zip file of the folder, or None if that is no longer as it was scanned."""
        self._pack_count += 1
        zip_path = self._work_dir / f"folder{self._pack_count}.zip"
        fields |= {"score": self._score, "first_attempt": self.first_attempt}
        is_whole = False
        try:
            with suppress(FileNotFoundError):
                folder_archive.write(zip_path, self.path, entries, fields)
                is_whole = not self._differ(self._list_files(), self._scanned, with_lone_logs=False)
        finally:
            if not is_whole:
                zip_path.unlink(missing_ok=True)
        return zip_path if is_whole else None

    def _differ(self, first: Listing, second: Listing, with_lone_logs: bool = True) -> bool:
        return self._state(first, with_lone_logs) != self._state(second, with_lone_logs)

    def _state(self, listing: Listing, with_lone_logs: bool = True) -> Listing:
        """Return the entries that a program may resume from: all but its logs, or its logs if there is nothing else."""
        others = {name: entry for name, entry in listing.items() if not self.open_files.is_log(name)}
        return others if others or not with_lone_logs else listing

    def _list_files(self) -> Listing:
        listing = {}
        for folder, folder_names, file_names in os.walk(self.path):
            for name in folder_names + file_names:
                path = Path(folder, name)
                with suppress(OSError):
                    if name.isprintable() and name != MANIFEST and (entry := self._describe(path)):
                        listing[str(path.relative_to(self.path))] = entry
        return listing

    def _describe(self, path: Path) -> Entry | None:
        """Return the entry of a file or a link. A link to a file outside the folder stands for that file."""
        if not path.is_symlink():
            return _entry_of(path) if path.is_file() else None
        target = Path(os.path.normpath(path.parent / path.readlink()))
        for root in (self.path, self.path.resolve()):
            if target.is_relative_to(root):
                return Entry(0, 0, os.path.relpath(self.path / target.relative_to(root), path.parent))
        return _entry_of(path) if path.is_file() else Entry(0, 0, str(target))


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
        """The folder's path, not yet created. `script.checkpoint_dir` knows it by the run's id and its last name."""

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


def _entry_of(file: Path) -> Entry:
    status = file.stat()
    return Entry(status.st_size, status.st_mtime_ns)


def _next_due(started_at: float) -> float:
    now = time.monotonic()
    return now + _IDLE_FACTOR * (now - started_at)
