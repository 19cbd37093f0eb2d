"""Tells whether the user has named a file, or their script has searched for it in order to resume from what it finds.

A library's searches do not count: it lists folders for its own ends, and checks each path that it is given.
"""

from __future__ import annotations

import inspect
import os
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator

_PASSING_MODULES = ("isosweep", "glob", "pathlib", "genericpath", "posixpath", "os")
"""The modules that only pass a search on, for whoever has called them."""
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen ")
_OPTION_FOR_INPUT = re.compile(r"resume|restore|init|(?<!down)load|from|start|pretrain|teacher", re.IGNORECASE)
"""Matches an option that names an input. Any other may name the output folder, where a script looks for a run."""
_ITEM = re.compile(r"""[^\s"',\[\]{}]+""")
"""Matches one item of a list or of JSON."""

_listed_folders: set[str] = set()
_checked_files: deque[str] = deque(maxlen=1000)
"""The latest files that the script has asked about. Not all are kept, since a data set may check millions."""


def is_named_by_user(file: str) -> bool:
    """Return whether some option gives this absolute path, or the end of it, or gives its folder as an input."""
    for option, value in _options():
        if _names(value, file) or (_OPTION_FOR_INPUT.search(option) and _names(value, os.path.dirname(file))):
            return True
    return False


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
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _PASSING_MODULES:
        frame = frame.f_back
    if frame is None:
        return False
    source = frame.f_code.co_filename
    return "-packages/" not in source and not source.startswith(_STANDARD_LIBRARY)


def _options() -> Iterator[tuple[str, str]]:
    """Yield each name with its value, in each way that the command can be read. A file's name may have a `=` too."""
    for value in os.environ.values():
        yield "", value
    for previous, word in zip(["", *sys.argv], sys.argv):
        yield (previous if previous.startswith("-") and "=" not in previous else ""), word
        option, _, value = word.partition("=")
        yield option, value


def _names(value: str, path: str) -> bool:
    if os.path.basename(path) not in value:
        return False
    spellings = [os.path.normpath(os.path.expanduser(text)) for text in (value, *_ITEM.findall(value))]
    return any(path == os.path.abspath(spelling) or path.endswith(os.sep + spelling) for spelling in spellings)
