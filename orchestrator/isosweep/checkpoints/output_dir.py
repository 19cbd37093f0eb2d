"""Keeps the checkpoints, the final weights and the record of a run of `sweep train --output`, so that it can go on."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from isosweep.checkpoints import folder_archive
from isosweep.checkpoints.saved import Saved
from isosweep.errors import InputError, SweepError, describe_changes
from isosweep.files import atomic_write, link_or_copy
from isosweep.protocol.agent_api import Rollback
from isosweep.protocol.records import AuditMark, TrialRecord, new_run_id
from isosweep.sweepfile.schema import Params, Sweep
from isosweep.sweepfile.sections import Training
from isosweep.tracking import history

VERSION = 2
_CHECKPOINTS_KEPT = 2


class _RunFile(BaseModel):
    """Holds the contents of `run.json`."""

    version: int = VERSION
    settings: dict[str, Any]
    """All that decides the run's result."""
    run_id: str
    attempts: int = 0
    result: TrialRecord | None = None
    """The run's record, or None until the run is complete."""
    weights: str | None = None
    """What a program's final folder holds, in words."""
    audit_mark: AuditMark | None = None
    """How much of the run is known to be exact. None stands for all of it."""
    best_checkpoint: int = -1
    """The number of the latest checkpoint that `best.ckpt` may be."""
    failed_modes: list[str] = []
    """The ways of running a batch that have failed an audit."""
    has_restarted: bool = False
    """Whether the run has had to start again, because a checkpoint turned out to be of another run."""
    facts: dict[str, Any] = {}
    """What earlier attempts have put in the record, and later ones must not undo, such as an inexact resume."""


class OutputDir:
    """Reads the folder. Only the process that holds it through `claimed` may write to it.

    Raises `InputError` if the folder belongs to a run with other settings, or holds files that would be replaced.
    """

    def __init__(self, path: Path, sweep: Sweep, params: Params) -> None:
        self.path = path.absolute()
        self._saves_folders = sweep.saves_folders
        self._suffix = ".zip" if self._saves_folders else ".ckpt"
        self._checkpoints = self.path / "checkpoints"
        self.final = self.path / ("final" if self._saves_folders else "final.ckpt")
        """A recipe's last weights, or the folder that a program has left in SWEEP_CHECKPOINT_DIR."""
        self._best = self.path / "best.ckpt"
        self._audited_best = self._checkpoints / "audited-best.ckpt"
        """What `best.ckpt` was at the last audit that passed, while it is a later checkpoint."""
        self._work_dir = self.path / ".work"
        self._run_file = self.path / "run.json"
        self._settings = sweep.keys_that_decide_results | {f"parameters.{name}": params[name] for name in params}
        self.run = self._read_run()

    @contextmanager
    def claimed(self) -> Iterator[Path]:
        """Hold the folder for a new attempt, and yield an empty folder for that attempt's own files."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self._checkpoints.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another `sweep train` is writing to {self.path}. Stop it, or wait for it.") from None
        except OSError as error:
            raise InputError(f"Cannot write in {self.path}: {error.strerror}. Give --output another folder.") from None
        try:
            self.run = self._read_run()
            self.run.version = VERSION
            self.run.attempts += 1
            self._write_run()
            yield self._new_attempt_dir()
        finally:
            lock.release()

    def latest_checkpoint(self, target: Path, warn: Callable[[str], None]) -> tuple[Path, int] | None:
        """Link the latest intact checkpoint to `target`, and return that with its number. A trial may delete it."""
        for number, file in sorted(self._list_checkpoints().items(), reverse=True):
            if _is_intact(file):
                link_or_copy(file, target)
                return target, number
            warn(f"{file} is damaged, so the run goes on from an earlier point.")
        return None

    def keep(self, saved: Saved) -> None:
        """Move a checkpoint that the trial has written to its place, and delete those that it replaces.

        Raises `OSError` if the disk refuses it. The earlier ones then stay.
        """
        if not saved.resumable:
            self._keep_final(saved.file)
            if saved.is_result:
                self._best.unlink(missing_ok=True)
            return
        self.run.audit_mark = saved.audit_mark
        last_audited = saved.audit_mark.checkpoint if saved.audit_mark else saved.updates
        if saved.is_result and not self._saves_folders:
            self._keep_best(saved, last_audited)
        if self.run.best_checkpoint <= last_audited:
            self._audited_best.unlink(missing_ok=True)
        self._write_run()  # This comes first, so that no checkpoint is ever taken for more audited than it is.
        saved.file.replace(self._checkpoints / f"update{saved.updates}{self._suffix}")
        existing = self._list_checkpoints()
        kept = sorted(number for number in existing if number <= saved.updates)[-_CHECKPOINTS_KEPT:]
        kept += sorted(number for number in existing if number <= last_audited)[-1:]
        for number in existing.keys() - set(kept):
            existing[number].unlink()

    def roll_back(self, rollback: Rollback) -> None:
        """Delete the weights that no audit has covered, and record the modes that later attempts must not use."""
        last_audited = rollback.audit_mark.checkpoint
        for number, file in self._list_checkpoints().items():
            if number > last_audited:
                file.unlink()
        if self.run.best_checkpoint > last_audited:
            self._best.unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                self._audited_best.replace(self._best)
            self.run.best_checkpoint = last_audited
        self.run.audit_mark = rollback.audit_mark
        self.run.failed_modes = rollback.failed_modes
        if rollback.is_restart:
            self.run.has_restarted = True
            self.run.facts = {}
        self._write_run()

    def remember(self, facts: dict[str, Any]) -> None:
        """Store fields of the record that later attempts must keep."""
        if facts != self.run.facts:
            self.run.facts = facts
            self._write_run()

    def finish(self, result: TrialRecord) -> None:
        """Record that the run is complete. Raises `SweepError` if a recipe's last weights were not saved."""
        if not self._saves_folders and not self.final.exists():
            raise SweepError(f"Training ended, but {self.final} was not written. Mend the cause, and run this again.")
        self._audited_best.unlink(missing_ok=True)
        self.run.result = result
        self._write_run()

    @property
    def is_complete(self) -> bool:
        """Whether the run has ended well. If a recipe's final weights have been removed, it makes them again."""
        return self.run.result is not None and (self.final.exists() or self._saves_folders)

    def _read_run(self) -> _RunFile:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --output a folder.")
        if not self._run_file.exists():
            if self.final.exists() or self._best.exists() or self._list_checkpoints():
                raise InputError(f"{self.path} has weights, but no run.json of ours. Give --output another folder.")
            return _RunFile(settings=self._settings, run_id=new_run_id())
        try:
            run = _RunFile.model_validate_json(self._run_file.read_bytes())
            stored_settings = _with_defaults(run.settings) if run.version <= VERSION else {}
        except (ValidationError, OSError):
            raise InputError(
                f"{self._run_file} cannot be read as the record of a `sweep train`. Restore it, or give --output "
                "another folder."
            ) from None
        if run.version > VERSION:
            raise InputError(f"{self.path} was written by a newer isosweep. Upgrade this one.")
        if differences := describe_changes(stored_settings, _with_defaults(self._settings)):
            raise InputError(
                f"{self.path} holds a run with other settings: {differences}. Make them the same to go on with it, "
                "or give --output another folder."
            )
        return run

    def _write_run(self) -> None:
        with atomic_write(self._run_file) as file:
            file.write(self.run.model_dump_json(indent=2).encode())

    def _new_attempt_dir(self) -> Path:
        """Replace earlier attempts' own files with a new folder, which has the W&B rows of the previous one."""
        self._work_dir.mkdir(exist_ok=True)
        earlier = list(self._work_dir.iterdir())
        folder = Path(tempfile.mkdtemp(prefix=f"{self.run.attempts}-", dir=self._work_dir))
        for previous in self._work_dir.glob(f"{self.run.attempts - 1}-*/{history.FILE}"):
            previous.replace(folder / history.PREVIOUS_FILE)
        for old_folder in earlier:
            shutil.rmtree(old_folder, ignore_errors=True)
        return folder

    def _list_checkpoints(self) -> dict[int, Path]:
        files = {file.stem.removeprefix("update"): file for file in self._checkpoints.glob(f"update*{self._suffix}")}
        return {int(number): file for number, file in files.items() if number.isdecimal()}

    def _keep_best(self, saved: Saved, last_audited: int) -> None:
        """Make the checkpoint `best.ckpt`. If only the one that it replaces is audited, that is set aside."""
        if self._best.exists() and self.run.best_checkpoint <= last_audited < saved.updates:
            self._audited_best.unlink(missing_ok=True)
            link_or_copy(self._best, self._audited_best)
        self.run.best_checkpoint = saved.updates
        self._write_run()
        new_best = saved.file.with_name(self._best.name)
        link_or_copy(saved.file, new_best)
        new_best.replace(self._best)

    def _keep_final(self, file: Path) -> None:
        if not self._saves_folders:
            file.replace(self.final)
            return
        unpacked = file.with_name(self.final.name)
        try:
            unpacked.mkdir()
            folder_archive.extract(file, unpacked)
            with suppress(FileNotFoundError):  # An earlier attempt may have been killed before it could finish.
                self.final.rename(unpacked.with_suffix(".old"))
            unpacked.rename(self.final)
        except OSError:
            shutil.rmtree(unpacked, ignore_errors=True)
            raise
        self.run.weights = folder_archive.describe_result(file)
        file.unlink()


def _is_intact(file: Path) -> bool:
    """Return whether a checkpoint's checksums hold. torch's files are zip files, as a program's folders are."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False


def _with_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a run's settings with every default under `training`, since a stored run lacks the keys added since."""
    prefix = "training."
    given = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
    complete = Training.model_validate(given).model_dump(mode="json")
    return settings | {prefix + key: value for key, value in complete.items()}
