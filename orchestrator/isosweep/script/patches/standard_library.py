"""Makes a path of weights that a script spells out, such as "out/best.ckpt", mean one file: the trial's own.

The file may lie in the trial's subfolder. So each function that reads, writes, lists, moves or deletes it is led there.
"""

from __future__ import annotations

import atexit
import builtins
import functools
import io
import itertools
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from isosweep import _compat
from isosweep.script.own_files import real_files, searches
from isosweep.script.own_files.owner import Owner
from isosweep.script.own_files.weights_files import may_be_weights
from isosweep.script.patches.replacing import is_relative_to_descriptor, patch, redirect

TRIALS_SUBFOLDER = re.compile(r"trial-\d+-[0-9a-f]{16}(-\d+)?")


def redirect_standard_library(owner: Owner, writes: bool = True) -> None:
    """Lead the standard library's functions to the trial's own files: those that read, and with `writes` the rest."""

    def look_for(path: Any) -> Any:
        if not may_be_weights(path):
            return path
        searches.note_check(path)
        return owner.file_to_read(path, only_looks=True)

    redirect(os.path, "exists", "isfile", "getsize", "getmtime", path=look_for)
    redirect(Path, "exists", "is_file", "stat", self=look_for)
    redirect(os, "stat", "lstat", "readlink", "chmod", path=owner.file_seen_at)
    _redirect_listings(owner)
    original_open = builtins.open

    @functools.wraps(original_open)
    def open_own(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "w" not in mode:
            file = owner.file_to_read(file)
        elif writes:
            file = owner.file_to_replace(file)
        return original_open(file, mode, *args, **kwargs)

    vars(builtins)["open"] = vars(io)["open"] = open_own
    if sys.version_info < (3, 11):  # Until then, `Path.open` does not go through `io.open` with the path.
        patch(Path, "open")(lambda original, path, *args, **kwargs: open_own(path, *args, **kwargs))
    _compat.replace_open_in_archives(open_own)
    if writes:
        _redirect_changes(owner)
        atexit.register(owner.file_claims.finish_all)


def _redirect_changes(owner: Owner) -> None:
    look_up = functools.partial(owner.file_to_read, only_looks=True)
    redirect(shutil, "copymode", "copystat", src=look_up, dst=look_up)

    @patch(os, "remove", "unlink")
    def remove(original: Callable[..., None], path: Any, *, dir_fd: int | None = None) -> None:
        if dir_fd is not None:
            original(path, dir_fd=dir_fd)
        elif not owner.give_up(path):
            original(look_up(path))

    @patch(os, "rename", "replace")
    def rename(original: Callable[..., None], src: Any, dst: Any, **descriptors: int | None) -> None:
        content = owner.content_of(src)
        if is_relative_to_descriptor(descriptors) or owner.model_folders.saved_folder(src):
            original(src, dst, **descriptors)
        elif real_files.is_folder(src) and not real_files.is_link(src):
            original(src, dst)
            owner.file_claims.move(src, dst)
        elif owner.give_up(src):
            shutil.copyfile(os.fsencode(src), dst)  # A path of bytes is not redirected.
        else:
            with owner.saving(dst, content) as target:
                original(look_up(src), target)

    @patch(os, "link")
    @patch(shutil, "copyfile")
    def copy(original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        if is_relative_to_descriptor(kwargs):
            return original(src, dst, *args, **kwargs)
        with owner.saving(dst, owner.content_of(src)) as target:
            return original(owner.file_to_read(src), target, *args, **kwargs)

    @patch(shutil, "copy", "copy2")
    def copy_to_file_or_folder(original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        if may_be_weights(src) and real_files.is_folder(dst):
            dst = os.path.join(dst, os.path.basename(src))
        return copy(original, src, dst, *args, **kwargs)

    @patch(shutil, "move")
    def move(original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        if owner.model_folders.saved_folder(src):  # `huggingface.folder_changes` moves only the trial's part.
            return original(src, dst, *args, **kwargs)
        if not real_files.is_folder(src):
            return copy_to_file_or_folder(original, src, dst, *args, **kwargs)
        # On its way to another file system a folder is copied and deleted, so the copy must have what is hidden too.
        return os.fsdecode(original(os.fsencode(src), os.fsencode(dst), *args, **kwargs))

    @patch(os, "utime")
    def utime(original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if is_relative_to_descriptor(kwargs):
            return original(path, *args, **kwargs)
        with owner.changing_time_of(path) as file:
            return original(file, *args, **kwargs)

    @patch(os, "symlink")
    def symlink(original: Callable[..., None], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        target = Path(os.fsdecode(dst)).parent / os.fsdecode(src)
        own_target, link = look_up(target), owner.link_to_make(dst)
        is_unchanged = own_target is target and link is dst
        original(src if is_unchanged else own_target.absolute(), link, *args, **kwargs)


def _redirect_listings(owner: Owner) -> None:
    """List a trial's own weights, and no other trial's. `glob`, `os.walk` and `pathlib` all list through these."""

    @patch(os, "listdir")
    def listdir(original: Any, path: Any = None) -> list[Any]:
        path = _folder_to_list(path, owner)
        names: list[Any] = original(path)
        view = _view_of(path, owner)
        if view is None:
            return names
        return [*filter(view.shows, names), *view.own_names]

    @patch(os, "scandir")
    def scandir(original: Any, path: Any = None) -> Any:
        path = _folder_to_list(path, owner)
        entries = original(path)
        view = _view_of(path, owner)
        if view is None:
            return entries
        own_entries = []
        if view.own_names:
            with original(view.own_folder) as in_subfolder:
                own_entries = [_OwnEntry(entry, view.folder) for entry in in_subfolder if entry.name in view.own_names]
        return _Entries(entries, view, own_entries)


def _folder_to_list(path: Any, owner: Owner) -> Any:
    """Return the trial's own version of a folder that only the trial has, such as that of one of its checkpoints."""
    own_folder = owner.model_folders.own_path(path)
    return path if own_folder is None or real_files.exists(path) or not real_files.exists(own_folder) else own_folder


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
        self.own_folder = owner.model_folders.own_path(folder) or os.path.join(folder, owner.name)
        self._owner = owner
        self._may_hide_files = owner.may_hide_files_in(folder)
        in_subfolder = real_files.names_in(self.own_folder)
        self.own_names = [name for name in in_subfolder if self._is_diverted(name)]
        self._has_more_in_subfolder = any(not may_be_weights(name) for name in {*in_subfolder} - {*self.own_names})

    def shows(self, name: str) -> bool:
        """Return whether the trial sees the entry that really has this name."""
        if name == self._owner.name:
            return self._has_more_in_subfolder
        if TRIALS_SUBFOLDER.fullmatch(name):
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


class _Entries(Iterator[Any], AbstractContextManager[Any]):
    """Stands for what `os.scandir` returns."""

    def __init__(self, entries: Any, view: _View, own_entries: list[_OwnEntry]) -> None:
        self.close = entries.close
        shown = (entry for entry in entries if view.shows(entry.name))
        self._entries: Iterator[Any] = itertools.chain(shown, own_entries)

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *exception: object) -> None:
        self.close()
