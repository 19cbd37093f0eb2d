"""Leads torch's `save` and `load` to the trial's own files, and stops a trial that would resume somebody else's run.

torch opens its files in compiled code, so the standard library's redirections do not reach them.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from isosweep.script.own_files import searches
from isosweep.script.own_files.owner import program_owner
from isosweep.script.own_files.weights_files import Content, holds_weights, may_be_weights, optimizer_states_in
from isosweep.script.patches.replacing import patch
from isosweep.script.patches.standard_library import redirect_standard_library

_groups_found_by_search: list[tuple[Any, str]] = []
"""The `param_groups` of each optimizer's state in a file of the user's that the script has searched for, by file."""
_has_made_optimizer = False


def patch_serialization(module: Any) -> None:
    """Redirect `torch.save` and `torch.load`, and with them the standard library's functions for files."""
    redirect_standard_library(program_owner())
    _redirect_load(module)
    _redirect_save(module)
    vars(sys.modules["torch"]).update(save=module.save, load=module.load)


def patch_jit(module: Any) -> None:
    """Redirect `torch.jit.load`, and the `save` of a scripted module."""
    if hasattr(module, "load"):  # torch 2.16 has dropped it.
        _redirect_load(module)
    _redirect_save(module.ScriptModule)
    _redirect_save(module.RecursiveScriptModule)


def patch_optimizer(module: Any) -> None:
    """Notice when the script makes an optimizer, and refuse the state of a run that the script has found by itself.

    That state would put the other run's learning rate in place of the trial's. The file cannot be hidden instead,
    because a script looks for its pretrained weights in the same way.
    """

    @patch(module.Optimizer, "add_param_group")
    def add_param_group(original: Any, *args: Any, **kwargs: Any) -> Any:
        global _has_made_optimizer
        _has_made_optimizer = True
        return original(*args, **kwargs)

    @patch(module.Optimizer, "load_state_dict")
    def load_state_dict(original: Any, optimizer: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        for groups, file in _groups_found_by_search:
            if state_dict.get("param_groups") is groups:
                raise FileExistsError(
                    f"The script has found {file}, which no trial has saved, and would resume that run with its "
                    "learning rate. Move the file away, and launch again. To start each trial from it, name it in an "
                    "argument or an environment variable."
                )
        return original(optimizer, state_dict, *args, **kwargs)


def _redirect_load(module: Any) -> None:
    owner = program_owner()

    @patch(module, "load")
    def load(original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = original(owner.file_to_read(f), *args, **kwargs)
        path = _path_of(f)
        states = optimizer_states_in(loaded) if may_be_weights(path) else []
        if states:
            file = os.path.abspath(path)
            if searches.has_found(file) and owner.gets_others_file(path) and not searches.is_named_by_user(file):
                _groups_found_by_search.extend((state["param_groups"], file) for state in states)
        return loaded


def _redirect_save(holder: Any) -> None:
    owner = program_owner()

    @patch(holder, "save")
    def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        path = _path_of(f)
        is_open_file = path is not f  # `open` has chosen its place, and it has only to be claimed.
        if is_open_file and may_be_weights(path) and f.tell() > 0:
            return original(obj, f, *args, **kwargs)
        with owner.saving(path, _content_of(obj)) as target:
            return original(obj, f if is_open_file else target, *args, **kwargs)


def _content_of(saved: Any) -> Content:
    if not holds_weights(saved):
        return Content.OTHER
    return Content.TRAINED_MODEL if _has_made_optimizer else Content.PREPARED_MODEL


def _path_of(file: Any) -> Any:
    """Return the path itself, or that of an open file if it has one."""
    return file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
