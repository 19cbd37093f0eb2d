"""Chooses the path of a program's SWEEP_CHECKPOINT_DIR on this machine."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from isosweep.host import host_id
from isosweep.trial.messages import Job

log = logging.getLogger("isosweep")

_TAKEOVER_SECONDS = 5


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
        """The folder's path, not yet created. `script.patches.lightning` knows it by the run's id and its last name."""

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
