"""Looks at files as they really are, in a process whose standard library shows only the trial's own.

Each function passes its path as bytes, which are never redirected.
"""

from __future__ import annotations

import os
from typing import Any


def exists(path: Any) -> bool:
    """Return whether there is a file, a folder or a link at the path."""
    return os.path.lexists(os.fsencode(path))


def is_folder(path: Any) -> bool:
    """Return whether the path leads to a folder."""
    return os.path.isdir(os.fsencode(path))


def is_link(path: Any) -> bool:
    """Return whether the path is that of a symbolic link."""
    return os.path.islink(os.fsencode(path))


def status(path: Any) -> os.stat_result | None:
    """Return the status of the file to which the path leads, or None if there is none."""
    try:
        return os.stat(os.fsencode(path))
    except OSError:
        return None


def has_content(path: Any) -> bool:
    """Return whether the path leads to a file that is not empty."""
    found = status(path)
    return found is not None and found.st_size > 0


def resolve(path: Any) -> bytes:
    """Return the absolute path with all its links followed."""
    return os.path.realpath(os.fsencode(path))


def names_in(folder: Any) -> list[str]:
    """Return the names in a folder, or none if there is no such folder."""
    return [os.fsdecode(name) for name in os.listdir(os.fsencode(folder))] if is_folder(folder) else []
