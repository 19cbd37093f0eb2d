"""Makes the deleting, copying and moving of a folder of models reach only the trial's own part of it.

Each public function gets the standard library's function of that name, and then the script's arguments.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from isosweep.script.huggingface.folders import own_folder
from isosweep.script.own_files import real_files
from isosweep.script.own_files.owner import program_owner
from isosweep.script.patches.replacing import is_relative_to_descriptor
from isosweep.script.patches.standard_library import TRIALS_SUBFOLDER

_cleared_folders: set[Path] = set()
"""The folders that the script has deleted, and that are still there for other runs."""


def rmtree(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    """Delete only the trial's own parts of a folder, if other trials may be saving in it or below it."""
    owner = program_owner()
    if is_relative_to_descriptor(kwargs) or isinstance(path, bytes) or owner.is_private(path):
        original(path, *args, **kwargs)
        return
    saved = _saved_folder(path)
    subfolders = list(_trials_subfolders(Path(path)))
    if saved is None and not subfolders:
        original(path, *args, **kwargs)
        return
    _cleared_folders.add(Path(os.path.abspath(path)))
    for own in [saved, *(each for each in subfolders if each.name == owner.name)]:
        if own is not None and real_files.is_folder(own):
            original(own, *args, **kwargs)
    if any(map(TRIALS_SUBFOLDER.fullmatch, real_files.names_in(path))):
        os.rmdir(owner.model_folders.add(path))  # Once it is added, the script sees none of the others' checkpoints.
    with suppress(OSError):
        os.rmdir(path)  # It goes only if nothing else is in it.


def mkdir(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    """Let the script make a folder again that it has deleted."""
    try:
        original(path, *args, **kwargs)
    except FileExistsError:
        folder = Path(os.path.abspath(os.fsdecode(path)))
        if _cleared_folders.isdisjoint([folder, *folder.parents]) or not real_files.is_folder(folder):
            raise


def copytree(original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
    """Copy a folder of the trial's models to the trial's own version of `dst`."""
    if _saved_folder(src) is None or (own := own_folder(dst)) is dst:
        return original(src, dst, *args, **kwargs)
    original(src, own, *args, **kwargs | {"dirs_exist_ok": True})  # `own_folder` has made it.
    return dst


def move(original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
    """Move a folder of the trial's models into `dst` if the script sees a folder there, and else to `dst`."""
    if _saved_folder(src) is None:
        return original(src, dst, *args, **kwargs)
    if _is_folder_for_script(dst):
        dst = os.path.join(dst, os.path.basename(os.path.abspath(src)))
    _copy_and_delete(src, dst)
    return dst


def rename(original: Any, src: Any, dst: Any, **descriptors: int | None) -> None:
    """Move a folder of the trial's models to the trial's own version of `dst`."""
    is_saved = not is_relative_to_descriptor(descriptors) and _saved_folder(src) is not None
    if is_saved and not all(map(program_owner().is_private, (src, dst))):
        _copy_and_delete(src, dst)
    else:
        original(src, dst, **descriptors)


def _copy_and_delete(source: Any, target: Any) -> None:
    """Copy what the script sees in a folder, and delete the trial's part. The rest may be in use by others."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    shutil.rmtree(source)


def _saved_folder(path: Any) -> str | None:
    return program_owner().model_folders.saved_folder(path)


def _is_folder_for_script(path: Any) -> bool:
    """Return False also for a folder that is there only because other trials have saved under that name."""
    names = real_files.names_in(path)
    is_only_others = bool(names) and all(map(TRIALS_SUBFOLDER.fullmatch, names)) and program_owner().name not in names
    return _saved_folder(path) is not None or (real_files.is_folder(path) and not is_only_others)


def _trials_subfolders(folder: Path) -> Iterator[Path]:
    """Yield the subfolders that any trials have in a folder, at any depth."""
    for parent, names, _ in os.walk(os.fsencode(folder)):  # A path of bytes is not redirected.
        for name in [name for name in names if TRIALS_SUBFOLDER.fullmatch(os.fsdecode(name))]:
            names.remove(name)
            yield Path(os.fsdecode(parent), os.fsdecode(name))
