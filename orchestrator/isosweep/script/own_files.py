"""Makes a path of weights that a script spells out, such as "out/best.ckpt", mean one file: the trial's own.

The file may lie in the trial's subfolder. So each function that reads, writes, moves or deletes it must be led there.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from isosweep.script.own_folders import Owner

Resolver = Callable[[Any], Any]
"""Gives the path to use in place of one that the script has named."""


def redirect_standard_library(owner: Owner, writes: bool = True) -> None:
    """Lead the standard library's functions to the trial's own files: those that read, and with `writes` the rest."""
    look_up = functools.partial(owner.file_to_read, only_looks=True)
    for name in ("exists", "isfile", "getsize", "getmtime"):
        _redirect(os.path, name, path=look_up)
    for name in ("exists", "is_file", "stat"):
        _redirect(Path, name, self=look_up)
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


def _redirect_changes(owner: Owner, look_up: Resolver) -> None:
    for name in ("remove", "unlink"):
        _redirect(os, name, path=look_up)
    for name in ("rename", "replace"):
        _redirect(os, name, src=look_up, dst=owner.file_to_replace)
    for name in ("copy", "copy2", "copyfile", "move"):
        _redirect(shutil, name, src=owner.file_to_read, dst=owner.file_to_replace)
    for name in ("copymode", "copystat"):
        _redirect(shutil, name, src=look_up, dst=look_up)
    _redirect(os, "link", src=look_up)
    original_symlink = os.symlink

    @functools.wraps(original_symlink)
    def symlink(src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        target = Path(os.fsdecode(dst)).parent / os.fsdecode(src)
        own_target = look_up(target)
        original_symlink(src if own_target is target else own_target.absolute(), dst, *args, **kwargs)

    os.symlink = symlink


def redirect_torch(holder: Any, owner: Owner) -> None:
    """Lead the `save` and `load` of this module of torch's, which open some files in compiled code."""
    _redirect(holder, "save", obj=None, f=owner.file_to_replace)
    _redirect(holder, "load", f=owner.file_to_read)


def _redirect(holder: Any, name: str, /, **resolvers: Resolver | None) -> None:
    """Pass the function's first arguments, which are named here in their order, through their resolvers."""
    original = getattr(holder, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = list(args)
        is_relative_to_descriptor = any(key.endswith("dir_fd") and kwargs[key] is not None for key in kwargs)
        for index, (parameter, resolve) in enumerate(resolvers.items()):
            if resolve is None or is_relative_to_descriptor:
                continue
            if index < len(arguments):
                arguments[index] = resolve(arguments[index])
            elif parameter in kwargs:
                kwargs[parameter] = resolve(kwargs[parameter])
        return original(*arguments, **kwargs)

    if not isinstance(holder, type):
        call.__module__ = holder.__name__  # Pickle finds a function by its module, as for `pool.map(os.remove, paths)`.
    setattr(holder, name, call)
