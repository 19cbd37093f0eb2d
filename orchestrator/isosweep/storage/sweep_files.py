"""Lists and measures what a sweep has in the state folder."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from isosweep.checkpoint_store import FolderStore
from isosweep.protocol.records import MAX_LOG_BYTES
from isosweep.storage.code_store import CodeStore
from isosweep.storage.tables import TrialRow
from isosweep.storage.trial_logs import log_path


def trial_paths(state_dir: Path, trials: Iterable[TrialRow]) -> list[Path]:
    """Return the trials' checkpoint folders and log files, whether or not they exist."""
    store = FolderStore(state_dir)
    paths = []
    for trial in trials:
        paths += [store.folder(trial.run_id), *log_paths(state_dir, trial)]
    return paths


def log_paths(state_dir: Path, trial: TrialRow) -> list[Path]:
    """Return the files for the output and the W&B history of each of a trial's attempts."""
    attempts = range(1, trial.attempts + 1)
    return [log_path(state_dir, trial, kind, attempt) for kind in MAX_LOG_BYTES for attempt in attempts]


def code_paths(state_dir: Path, digests: Iterable[str]) -> list[Path]:
    """Return those archives, and the folders in which this machine's agents have run them."""
    store = CodeStore(state_dir)
    return [path for digest in digests for path in (store.path(digest), *store.copy_dirs(digest))]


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
