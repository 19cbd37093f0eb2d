"""Folders that are made once, however many processes ask for them at the same moment."""

import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from isobatch.errors import UsageError

log = logging.getLogger("isobatch")


def cache_root(chosen: str | None) -> Path:
    return Path(chosen or os.environ.get("ISOBATCH_CACHE") or platformdirs.user_cache_dir("isobatch")).expanduser()


def made_once(folder: Path, make: Callable[[Path], None], what: str) -> Path:
    """`folder`, filled by `make` unless it exists. It appears whole or not at all, even if the maker is killed."""
    if folder.is_dir():
        return folder
    lock = FileLock(f"{folder}.lock")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process, which is making %s.", what)
        lock.acquire()
    except OSError as error:
        raise UsageError(f"Cannot keep {what} in {folder.parent}: {error.strerror}. Set data.cache.") from None
    try:
        if not folder.is_dir():
            draft = Path(f"{folder}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            make(draft)
            draft.rename(folder)
    finally:
        lock.release()
    return folder
