"""An agent's own folder, for files on their way to the controller. Its date shows that the agent is alive."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from isosweep.home import Home
from isosweep.machine import host_id

_STALE_SECONDS = 60


@contextmanager
def scratch_folder(home: Home, agent_id: str) -> Iterator[Path]:
    """Those of this machine's agents that were killed are cleared away."""
    clear_abandoned(home)
    folder = home.folder("work") / f"{host_id()}-{agent_id}"
    with FileLock(folder.with_suffix(".lock")):
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            folder.with_suffix(".lock").unlink(missing_ok=True)


def clear_abandoned(home: Home) -> None:
    """Delete the folders of this machine's agents and programs that were killed."""
    for lock in _locks(home, "*"):
        with suppress(Timeout, OSError), FileLock(lock, blocking=False):
            if lock.with_suffix("").is_dir():
                shutil.rmtree(lock.with_suffix(""))
                lock.unlink()


def show_life(folder: Path) -> None:
    with suppress(OSError):
        os.utime(folder)


def has_live_agent(home: Home) -> bool:
    for lock in _locks(home):
        with suppress(OSError):
            if time.time() - lock.with_suffix("").stat().st_mtime < _STALE_SECONDS:
                return True
    return False


def _locks(home: Home, prefix: str = "") -> Iterator[Path]:
    """A cluster's nodes share the state folder, and on some file systems a lock holds only within one node."""
    return (home.home / "work").glob(f"{prefix}{host_id()}-*.lock")
