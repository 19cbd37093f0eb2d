"""Lists and measures what a sweep has in the state folder."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from isosweep.checkpoints.store import FolderStore
from isosweep.protocol.records import MAX_LOG_BYTES
from isosweep.storage.code_store import CodeStore
from isosweep.storage.tables import StoredSweep, TrialRow
from isosweep.storage.trial_logs import log_path


def own_paths(state_dir: Path, sweep: StoredSweep, trials: Iterable[TrialRow]) -> list[Path]:
    """Return what only this sweep has, whether or not it exists: checkpoint folders, logs and copies of its code."""
    store = FolderStore(state_dir)
    paths = CodeStore(state_dir).copy_dirs(sweep.key)
    for trial in trials:
        paths += [store.folder(trial.run_id), *log_paths(state_dir, trial)]
    return paths


def log_paths(state_dir: Path, trial: TrialRow) -> list[Path]:
    """Return the files for the output and the W&B history of each of a trial's attempts."""
    attempts = range(1, trial.attempts + 1)
    return [log_path(state_dir, trial, kind, attempt) for kind in MAX_LOG_BYTES for attempt in attempts]


def shared_paths(state_dir: Path, digests: Iterable[str]) -> list[Path]:
    """Return what all sweeps with those archives have in common: the archives, and any shared copies."""
    store = CodeStore(state_dir)
    return [path for digest in digests for path in (store.path(digest), *store.shared_copy_dirs(digest))]


def size_on_disk(paths: Iterable[Path]) -> int:
    """Return the bytes in those files and folders. Links are not followed, and what has vanished counts as nothing."""
    total = 0
    for path in paths:
        with suppress(OSError):
            if path.is_dir() and not path.is_symlink():
                total += size_on_disk(path.iterdir())
            else:
                total += path.lstat().st_size
    return total
