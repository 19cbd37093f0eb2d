"""Makes a path of weights that a script spells out, such as "out/best.ckpt", mean one file: the trial's own.

The file may lie in the trial's subfolder. So each function that reads, writes, moves or deletes it must be led there.
"""

from __future__ import annotations

import builtins
import functools
import glob
import io
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from isosweep.script.own_folders import Owner
from isosweep.script.weights_files import holds_weights, may_be_weights

Resolver = Callable[[Any], Any]
"""Gives the path to use in place of one that the script has named."""


def redirect_standard_library(owner: Owner, writes: bool = True) -> None:
    """Lead the standard library's functions to the trial's own files: those that read, and with `writes` the rest."""
    look_up = functools.partial(owner.file_to_read, only_looks=True)
    for name in ("exists", "isfile", "getsize", "getmtime"):
        _redirect(os.path, name, path=look_up)
    for name in ("exists", "is_file", "stat"):
        _redirect(Path, name, self=look_up)
    _redirect_patterns(owner)
    original_open = builtins.open

    @functools.wraps(original_open)
    def open_own(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "w" not in mode:
            file = owner.file_to_read(file)
        elif writes:
            file = owner.file_to_replace(file)
        return original_open(file, mode, *args, **kwargs)

    vars(builtins)["open"] = vars(io)["open"] = open_own
    if writes:
        _redirect_changes(owner, look_up)


def redirect_torch(module: Any, owner: Owner) -> None:
    """Lead `torch.serialization` or `torch.jit` to the trial's own files, which they open in compiled code."""
    _redirect(module, "load", f=owner.file_to_read)
    if hasattr(module, "RecursiveScriptModule"):
        for layer_class in (module.ScriptModule, module.RecursiveScriptModule):
            _redirect_save(layer_class, owner)
    else:
        _redirect_save(module, owner)


def _redirect_save(holder: Any, owner: Owner) -> None:
    original = holder.save

    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        is_open_file = hasattr(f, "write")  # `open` has chosen its place, and it has only to be claimed.
        path = getattr(f, "name", None) if is_open_file else f
        if is_open_file and may_be_weights(path) and f.tell() > 0:
            return original(obj, f, *args, **kwargs)
        with owner.saving(path, holds_weights(obj)) as target:
            return original(obj, f if is_open_file else target, *args, **kwargs)

    _replace(holder, "save", save)


def _redirect_patterns(owner: Owner) -> None:
    original_glob: Callable[..., Any] = glob.glob
    original_path_glob: Callable[..., Any] = Path.glob

    def glob_own(pathname: Any, **options: Any) -> Any:
        find = functools.partial(original_glob, **options)
        found = None if options.keys() & {"root_dir", "dir_fd"} else owner.files_matching(pathname, find)
        return find(pathname) if found is None else list(map(str, found))

    def path_glob_own(folder: Path, pattern: Any, **options: Any) -> Any:
        find = functools.partial(original_path_glob, folder, **options)
        found = owner.files_matching(pattern, find)
        return find(pattern) if found is None else iter(found)

    _replace(glob, "glob", glob_own)
    _replace(Path, "glob", path_glob_own)


def _redirect_changes(owner: Owner, look_up: Resolver) -> None:
    def remove(original: Callable[..., None], path: Any, *, dir_fd: int | None = None) -> None:
        if dir_fd is not None:
            original(path, dir_fd=dir_fd)
        elif not owner.give_up(path):
            original(look_up(path))

    def rename(original: Callable[..., None], src: Any, dst: Any, **descriptors: int | None) -> None:
        if any(descriptor is not None for descriptor in descriptors.values()):
            original(src, dst, **descriptors)
        elif owner.give_up(src):
            shutil.copyfile(os.fsencode(src), dst)  # A path of bytes is not redirected.
        else:
            with owner.saving(dst, owner.has_saved_model_at(src)) as target:
                original(look_up(src), target)

    def copy(original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        with owner.saving(dst, owner.has_saved_model_at(src)) as target:
            return original(owner.file_to_read(src), target, *args, **kwargs)

    def symlink(original: Callable[..., None], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        target = Path(os.fsdecode(dst)).parent / os.fsdecode(src)
        own_target, link = look_up(target), owner.link_to_make(dst)
        is_unchanged = own_target is target and link is dst
        original(src if is_unchanged else own_target.absolute(), link, *args, **kwargs)

    changes: dict[str, Any] = {"remove": remove, "unlink": remove, "rename": rename, "replace": rename}
    for name, change in {**changes, "symlink": symlink}.items():
        _replace(os, name, functools.partial(change, getattr(os, name)))
    _redirect(os, "link", src=look_up)
    for name in ("copy", "copy2", "copyfile", "move"):
        _replace(shutil, name, functools.partial(copy, getattr(shutil, name)))
    for name in ("copymode", "copystat"):
        _redirect(shutil, name, src=look_up, dst=look_up)


def _redirect(holder: Any, name: str, /, **resolvers: Resolver) -> None:
    """Pass the function's first arguments, which are named here in their order, through their resolvers."""
    original = getattr(holder, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = list(args)
        is_relative_to_descriptor = any(key.endswith("dir_fd") and kwargs[key] is not None for key in kwargs)
        for index, (parameter, resolve) in enumerate(resolvers.items()):
            if is_relative_to_descriptor:
                continue
            if index < len(arguments):
                arguments[index] = resolve(arguments[index])
            elif parameter in kwargs:
                kwargs[parameter] = resolve(kwargs[parameter])
        return original(*arguments, **kwargs)

    _replace(holder, name, call)


def _replace(holder: Any, name: str, replacement: Callable[..., Any]) -> None:
    @functools.wraps(getattr(holder, name))
    def function(*args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    if not isinstance(holder, type):
        function.__module__ = holder.__name__  # Pickle finds it by its module, as for `pool.map(os.remove, paths)`.
    setattr(holder, name, function)
