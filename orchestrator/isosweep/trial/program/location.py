"""Where a program's checkpoint folder is: at one path for all of a trial's attempts on a machine.

Scripts store absolute paths in their checkpoints, so a resumed one must find its files where it left them.
"""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from isosweep.machine import host_id
from isosweep.trial.job import Job

log = logging.getLogger("isosweep")

_TAKEOVER_SECONDS = 5


class Location:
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
