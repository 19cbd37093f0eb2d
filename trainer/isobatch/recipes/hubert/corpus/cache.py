"""Folders that are made once, however many processes ask for them at the same moment."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from isobatch.errors import UsageError

log = logging.getLogger("isobatch")

_REMINDER_SECONDS = 120


def cache_root(chosen: str | None) -> Path:
    return Path(chosen or os.environ.get("ISOBATCH_CACHE") or platformdirs.user_cache_dir("isobatch")).expanduser()


def made_once(folder: Path, make: Callable[[Path], None], what: str) -> Path:
    """`folder`, filled by `make` unless it exists. It appears whole or not at all.

    If `make` fails or is killed, the next gets what it had written.
    """
    if folder.is_dir():
        return folder
    lock, draft = FileLock(f"{folder}.lock"), Path(f"{folder}.draft")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        _acquire(lock, what)
        if not folder.is_dir():
            draft.mkdir(exist_ok=True)
            make(draft)
            draft.rename(folder)
    except OSError as error:
        raise UsageError(
            f"Cannot keep {what} in {folder.parent}: {error.strerror}. Make room, or set data.cache."
        ) from None
    finally:
        lock.release()
    return folder


def _acquire(lock: FileLock, what: str) -> None:
    """It keeps saying that it waits, since a trial that is silent for long is taken to have hung."""
    seconds = 0
    while not lock.is_locked:
        try:
            lock.acquire(seconds)
        except Timeout:
            log.info("Waiting for another process, which is making %s.", what)
            seconds = _REMINDER_SECONDS
