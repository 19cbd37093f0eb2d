"""Remembers where the user's own code has looked for files, as a script does that resumes from whatever it finds.

A library's searches do not count: it lists folders for its own ends, and checks each path that it is given.
"""

from __future__ import annotations

import inspect
import os
import sysconfig
from collections import deque

_PASSING_MODULES = ("isosweep", "glob", "pathlib", "genericpath", "posixpath", "os")
"""These only pass a search on, for whoever has called them."""
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen ")

_listed_folders: set[str] = set()
_checked_files: deque[str] = deque(maxlen=1000)
"""Only the latest are kept, since a data set may check millions."""


def note_listing(folder: str) -> None:
    """Take note that a folder is being listed."""
    if _is_users_call():
        _listed_folders.add(os.path.abspath(folder))


def note_check(path: str) -> None:
    """Take note that something asks whether a file exists."""
    if _is_users_call():
        _checked_files.append(os.path.abspath(path))


def has_found(file: str) -> bool:
    """Return whether the user's code has asked whether this absolute path exists, or has listed its folder."""
    return file in _checked_files or os.path.dirname(file) in _listed_folders


def _is_users_call() -> bool:
    frame = inspect.currentframe()
    while frame is not None and _only_passes_on(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    if frame is None:
        return False
    source = frame.f_code.co_filename
    return "-packages/" not in source and not source.startswith(_STANDARD_LIBRARY)


def _only_passes_on(module: str) -> bool:
    return module.partition(".")[0] in _PASSING_MODULES
