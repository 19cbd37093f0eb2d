"""Makes a folder's listing show the weights that a trial gets by their paths: its own, and none of another trial's.

`glob`, `os.walk`, `shutil.copytree` and `pathlib` all list through `os.scandir` or `os.listdir`.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

from isosweep.script.own_files import real_files, searches
from isosweep.script.own_files.owner import Owner
from isosweep.script.own_files.weights_files import may_be_weights
from isosweep.script.patches.replacing import patch

_TRIALS_SUBFOLDER = re.compile(r"trial-\d+-[0-9a-f]{16}(-\d+)?")


def redirect_listings(owner: Owner) -> None:
    """Replace `os.listdir` and `os.scandir`."""

    @patch(os, "listdir")
    def listdir(original: Any, path: Any = None) -> list[Any]:
        names: list[Any] = original(path)
        view = _view_of(path, owner)
        if view is None:
            return names
        return [*filter(view.shows, names), *view.own_names]

    @patch(os, "scandir")
    def scandir(original: Any, path: Any = None) -> Any:
        entries = original(path)
        view = _view_of(path, owner)
        if view is None:
            return entries
        own_entries = []
        if view.own_names:
            with original(view.own_folder) as in_subfolder:
                own_entries = [_OwnEntry(entry, view.folder) for entry in in_subfolder if entry.name in view.own_names]
        return _Entries(entries, view, own_entries)


def _view_of(path: Any, owner: Owner) -> _View | None:
    """Return None for a folder that is listed as it is: the trial's own, or one given as a descriptor or bytes."""
    if isinstance(path, int):
        return None
    folder = "." if path is None else os.fspath(path)
    try:
        if isinstance(folder, bytes) or owner.is_private(folder):
            return None
        searches.note_listing(folder)
        return _View(folder, owner)
    except FileNotFoundError:  # The working folder has been deleted.
        return None


class _View:
    """Says which of a shared folder's entries the trial sees, and which files of its subfolder it sees there too."""

    def __init__(self, folder: str, owner: Owner) -> None:
        self.folder = folder
        self.own_folder = os.path.join(folder, owner.name)
        self._owner = owner
        self._may_hide_files = owner.may_hide_files_in(folder)
        in_subfolder = real_files.names_in(self.own_folder)
        self.own_names = [name for name in in_subfolder if self._is_diverted(name)]
        self._has_more_in_subfolder = not all(map(may_be_weights, in_subfolder))

    def shows(self, name: str) -> bool:
        """Return whether the trial sees the entry that really has this name."""
        if name == self._owner.name:
            return self._has_more_in_subfolder
        if _TRIALS_SUBFOLDER.fullmatch(name):
            return False
        return not (self._may_hide_files and self._is_diverted(name))

    def _is_diverted(self, name: str) -> bool:
        path = os.path.join(self.folder, name)
        return self._owner.file_seen_at(path, only_looks=True) is not path


class _OwnEntry:
    """Stands for an `os.DirEntry` of the trial's subfolder, under the path by which the script has saved it."""

    def __init__(self, entry: os.DirEntry[str], folder: str) -> None:
        self._entry = entry
        self.path = os.path.join(folder, entry.name)

    def __fspath__(self) -> str:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)


class _Entries:
    """Stands for what `os.scandir` returns."""

    def __init__(self, entries: Any, view: _View, own_entries: list[_OwnEntry]) -> None:
        self.close = entries.close
        shown = (entry for entry in entries if view.shows(entry.name))
        self._entries: Iterator[Any] = itertools.chain(shown, own_entries)

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
