"""Makes Accelerate's `save_state`, `load_state` and `save_model` use folders of the trial's own."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from isosweep.script.huggingface.folders import is_unshared, note_temporary_folders, own_folder
from isosweep.script.own_files import real_files
from isosweep.script.own_files.model_folders import CHECKPOINT_FOLDER
from isosweep.script.own_files.owner import program_owner
from isosweep.script.own_files.searches import has_found, is_named_by_user, note_check
from isosweep.script.patches.replacing import patch, redirect


def patch_accelerator(module: Any) -> None:
    """Redirect the methods of `Accelerator` that save or load a folder."""
    note_temporary_folders()
    redirect(os.path, "exists", "isdir", path=_note_check)
    redirect(Path, "exists", "is_dir", self=_note_check)

    @patch(module.Accelerator, "save_state")
    def save_state(original: Any, accelerator: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        if accelerator.project_configuration.automatic_checkpoint_naming:
            with _own_project_folder(accelerator):
                return original(accelerator, output_dir, *args, **kwargs)
        return original(accelerator, output_dir and _state_to_write(output_dir), *args, **kwargs)

    @patch(module.Accelerator, "load_state")
    def load_state(original: Any, accelerator: Any, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        if input_dir is None:
            with _own_project_folder(accelerator):
                return original(accelerator, None, *args, **kwargs)
        return original(accelerator, _state_to_read(input_dir), *args, **kwargs)

    @patch(module.Accelerator, "save_model")
    def save_model(original: Any, accelerator: Any, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        return original(accelerator, model, own_folder(save_directory), *args, **kwargs)


def _note_check(path: Any) -> Any:
    if isinstance(path, (str, Path)):
        note_check(os.fspath(path))
    return path


@contextmanager
def _own_project_folder(accelerator: Any) -> Iterator[None]:
    """Have the checkpoints that Accelerate names itself be the trial's own, in the block."""
    configuration = accelerator.project_configuration
    shared = configuration.project_dir
    configuration.project_dir = shared and own_folder(shared)
    try:
        yield
    finally:
        configuration.project_dir = shared


def _state_to_write(folder: Any) -> Any:
    """Return the trial's version of a folder. Numbered ones share a parent, so listings show only the trial's."""
    parent, name = os.path.split(os.path.abspath(folder))
    if CHECKPOINT_FOLDER.fullmatch(name) and not is_unshared(folder):
        own_folder(parent)
    return own_folder(folder)


def _state_to_read(folder: Any) -> Any:
    """Return the trial's version of a folder. Raises `UsageError` if the script has found another run's."""
    from isobatch import UsageError  # Every program that imports Accelerate imports this module.

    owner = program_owner()
    absolute = os.path.abspath(os.path.expanduser(folder))
    own = owner.model_folders.own_path(absolute) or os.path.join(absolute, owner.name)
    if real_files.names_in(own):
        return own
    if has_found(absolute) and not is_named_by_user(absolute) and not is_unshared(absolute):
        raise UsageError(
            f"The script has found {absolute} and would resume from it, but another run has saved there. Keep the "
            "script's states in the folder that SWEEP_CHECKPOINT_DIR names. To start every trial from this state, "
            "name it in an argument."
        )
    return folder
