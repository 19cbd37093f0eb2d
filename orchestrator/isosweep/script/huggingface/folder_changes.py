"""Makes the deleting, copying and moving of a folder of models reach only the trial's own part of it.

Each public function gets the standard library's function of that name, and then the script's arguments.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from isosweep.script.huggingface.folders import WEIGHTS_PATTERNS, is_unshared, own_folder
from isosweep.script.own_files import real_files
from isosweep.script.own_files.model_folders import CHECKPOINT_FOLDER
from isosweep.script.own_files.owner import program_owner
from isosweep.script.patches.replacing import is_relative_to_descriptor
from isosweep.script.patches.standard_library import TRIALS_SUBFOLDER

_cleared_folders: set[Path] = set()
"""The folders that the script has deleted, and that are still there for other runs."""
_remade_folders: set[Path] = set()
"""Those of them that the script has made again since."""


def rmtree(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    """Delete only the trial's own parts of a folder, if other runs save in it or below it."""
    owner = program_owner()
    if is_relative_to_descriptor(kwargs) or isinstance(path, bytes) or is_unshared(path):
        original(path, *args, **kwargs)
        return
    saved = _saved_folder(path)
    subfolders = list(_trials_subfolders(Path(path)))
    has_earlier_model = _has_earlier_model(path)
    if saved is None and not subfolders and not has_earlier_model:
        original(path, *args, **kwargs)
        return
    for own in [saved, *(each for each in subfolders if each.name == owner.name)]:
        if own is not None and real_files.is_folder(own):
            original(own, *args, **kwargs)
    if has_earlier_model or any(map(TRIALS_SUBFOLDER.fullmatch, real_files.names_in(path))):
        os.rmdir(owner.model_folders.add(path))  # Once it is added, the script sees none of the others' checkpoints.
    with suppress(OSError):
        os.rmdir(path)  # It goes only if nothing else is in it.
    _cleared_folders.add(Path(os.path.abspath(path)))
    _remade_folders.discard(Path(os.path.abspath(path)))


def mkdir(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    """Let the script make a folder again that it has deleted."""
    try:
        original(path, *args, **kwargs)
    except FileExistsError:
        folder = Path(os.path.abspath(os.fsdecode(path)))
        if _cleared_folders.isdisjoint([folder, *folder.parents]) or not real_files.is_folder(folder):
            raise
        _remade_folders.add(folder)


def copytree(original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
    """Copy a folder of the trial's models to the trial's own version of `dst`."""
    if not _has_own_model(src) or (own := own_folder(dst)) is dst:
        return original(src, dst, *args, **kwargs)
    # `own_folder` has made it. In its calls of itself, `copytree` passes `dirs_exist_ok` as the fifth option.
    original(src, own, *args[:4], **kwargs | {"dirs_exist_ok": True})
    return dst


def move(original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
    """Move a folder of the trial's models into `dst` if the script sees a folder there, and else to `dst`."""
    if not _must_be_copied(os.fsdecode(src), os.fsdecode(dst)):
        return original(src, dst, *args, **kwargs)
    src, dst = os.fsdecode(src), os.fsdecode(dst)  # `patches.standard_library` passes folders on as bytes.
    if _is_folder_for_script(dst):
        dst = os.path.join(dst, os.path.basename(os.path.abspath(src)))
    _copy_and_delete(src, dst)
    return dst


def rename(original: Any, src: Any, dst: Any, **descriptors: int | None) -> None:
    """Move a folder of the trial's models to the trial's own version of `dst`."""
    if not is_relative_to_descriptor(descriptors) and _must_be_copied(src, dst):
        _copy_and_delete(src, dst)
    else:
        original(src, dst, **descriptors)


def _must_be_copied(source: Any, target: Any) -> bool:
    """Return whether a plain move would take other trials' models along, or put the trial's where they read."""
    if isinstance(source, bytes) or isinstance(target, bytes) or real_files.is_link(source):
        return False
    below = (parent for each in _trials_subfolders(Path(source)) for parent, _, _ in os.walk(each))
    has_models = _has_own_model(source) or any(map(_weights_in, below))
    return has_models and not all(map(is_unshared, (source, target)))


def _copy_and_delete(source: Any, target: Any) -> None:
    """Copy what the script sees in a folder, and delete the trial's part. The rest may be in use by others."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    shutil.rmtree(source)


def _saved_folder(path: Any) -> str | None:
    return program_owner().model_folders.saved_folder(path)


def _has_own_model(folder: Any) -> bool:
    if _saved_folder(folder) is not None:
        return True
    return not isinstance(folder, bytes) and bool(_weights_in(folder)) and is_unshared(folder)


def _has_earlier_model(folder: Any) -> bool:
    """Return whether a model was saved in the folder, or in a checkpoint there, before this attempt began."""
    checkpoints = [os.path.join(folder, name) for name in real_files.names_in(folder) if CHECKPOINT_FOLDER.match(name)]
    files = [file for each in (folder, *checkpoints) for file in _weights_in(each)]
    return any(map(program_owner().is_of_earlier_attempt, files))


def _weights_in(folder: Any) -> list[str]:
    names = real_files.names_in(folder)
    return [os.path.join(folder, name) for name in names if any(fnmatch(name, each) for each in WEIGHTS_PATTERNS)]


def _is_folder_for_script(path: Any) -> bool:
    """Return False also for a folder that is there only because other runs have saved under that name."""
    if Path(os.path.abspath(path)) in _cleared_folders - _remade_folders:
        return _saved_folder(path) is not None
    names = real_files.names_in(path)
    is_only_others = bool(names) and all(map(TRIALS_SUBFOLDER.fullmatch, names)) and program_owner().name not in names
    return _saved_folder(path) is not None or (real_files.is_folder(path) and not is_only_others)


def _trials_subfolders(folder: Path) -> Iterator[Path]:
    """Yield the subfolders that any trials have in a folder, at any depth."""
    for parent, names, _ in os.walk(os.fsencode(folder)):  # A path of bytes is not redirected.
        for name in [name for name in names if TRIALS_SUBFOLDER.fullmatch(os.fsdecode(name))]:
            names.remove(name)
            yield Path(os.fsdecode(parent), os.fsdecode(name))
