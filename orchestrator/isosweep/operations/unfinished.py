"""Finishes the deletions, and clears up the backups, that killed processes have left in a state folder."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from pydantic import ValidationError

from isosweep.errors import SweepError
from isosweep.operations import backup_folder, url_deletion
from isosweep.protocol.records import SweepSummary
from isosweep.settings import Settings
from isosweep.state_dir import notes_dir
from isosweep.storage.job_folders import JobFolder, abandoned_jobs

_SLOW_FAILURE_SECONDS = 4
_RETRY_SECONDS = 3600
"""How long other commands skip a job that was slow to fail, as one is at a host that does not answer."""

_Finisher = Callable[[JobFolder, Settings], SweepSummary | None]


def finish_abandoned_jobs(
    on_warning: Callable[[str], None], *, may_open_urls: bool = True, retries_all: bool = False
) -> list[SweepSummary]:
    """Finish each job whose process has gone, and return the sweeps whose deletion has now been finished.

    A job that cannot be finished gives a warning, and stays. With `retries_all`, even one that was slow to fail is
    tried again. In a read-only state folder nothing is done.
    """
    settings = Settings.load()
    if not os.access(notes_dir(settings.home), os.W_OK):
        return []
    finishers: dict[str, _Finisher] = {"delete": _finish_deletion, "backup": backup_folder.clear_abandoned}
    if may_open_urls:
        finishers["url"] = url_deletion.finish_abandoned

    deleted = []
    for kind, finish in finishers.items():
        for job in abandoned_jobs(notes_dir(settings.home), kind):
            if not job.has_note:
                job.remove()
            elif retries_all or not _is_postponed(job):
                deleted.append(_try_to_finish(job, finish, settings, on_warning))
    return [sweep for sweep in deleted if sweep is not None]


def describe_unfinished(job: JobFolder, error: Exception) -> str:
    """Return the warning for a job that has failed, and whose note stays."""
    reason = "Its note is damaged, or a newer isosweep wrote it." if isinstance(error, ValidationError) else error
    return f"some files are still to be deleted. {reason} Later commands try again, unless you remove {job.path}."


def _try_to_finish(
    job: JobFolder, finish: _Finisher, settings: Settings, on_warning: Callable[[str], None]
) -> SweepSummary | None:
    started_at = time.monotonic()
    try:
        return finish(job, settings)
    except (SweepError, OSError, ValidationError) as error:
        on_warning(describe_unfinished(job, error))
        if time.monotonic() - started_at > _SLOW_FAILURE_SECONDS:
            _postpone(job)
        return None


def _is_postponed(job: JobFolder) -> bool:
    try:
        return time.time() - (job.path / "failed").stat().st_mtime < _RETRY_SECONDS
    except OSError:
        return False


def _postpone(job: JobFolder) -> None:
    with suppress(OSError):
        (job.path / "failed").touch()


def _finish_deletion(job: JobFolder, settings: Settings) -> SweepSummary | None:
    from isosweep.controller import deletion  # Slow to import, and needless with no such job.

    return deletion.finish_abandoned(job, settings.home)
