"""Makes `output_dir` and `save_pretrained` lead to folders of the trial's own, and `from_pretrained` find them there.

Each `patch_*` function gets a module that has just been imported. This module imports none of them itself.
"""

from __future__ import annotations

import functools
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from isosweep.script import connection
from isosweep.script.own_files import real_files
from isosweep.script.own_files.model_folders import CHECKPOINT_FOLDER
from isosweep.script.own_files.owner import program_owner
from isosweep.script.own_files.searches import has_found, is_named_by_user
from isosweep.script.patches.replacing import patch, redirect

WEIGHTS_PATTERNS = ("*.safetensors", "*_model*.bin")
"""The names of the files in which a model's weights are saved."""
partial_checkpoints: set[str] = set()
"""The checkpoints that have come from an earlier attempt without their optimizers."""
_found_checkpoints: set[str] = set()
"""What `get_last_checkpoint` has returned."""
_temporary_folders: set[Path] = set()
"""The folders that `tempfile` has made for this process, which no other trial uses."""


def own_folder(folder: Any) -> Any:
    """Return where the trial saves what the script saves in that folder."""
    if is_unshared(folder):
        return folder
    own = program_owner().model_folders.add(folder)
    _tell_once(f"What the script saves in {os.path.abspath(folder)} is in {own}, since other runs use that folder.")
    return own


def is_unshared(folder: Any) -> bool:
    """Return whether no other run uses the folder, because it is the trial's own or a temporary one."""
    is_temporary = not _temporary_folders.isdisjoint([Path(folder), *Path(folder).parents])
    return is_temporary or program_owner().is_private(folder)


def checkpoint_to_resume(given: Any, output_dir: str, has_trials_checkpoint: bool) -> Any:
    """Return what to make of the script's `resume_from_checkpoint`, so that every attempt on any machine starts alike.

    A checkpoint that the user has named is an input, and so is one that this attempt has saved. Any other, which
    the script has found in its `output_dir`, is left out. Raises `ResumeError` if the trial must start again.
    """
    from isobatch import ResumeError  # Every program that imports transformers imports this module.

    owner = program_owner()
    if given is True:
        given = max(checkpoints_in(output_dir).items(), default=(0, None))[1]
    if not given:
        return None
    folder = os.path.abspath(owner.file_seen_at(given))
    if owner.is_private(folder):
        if folder in partial_checkpoints and not has_trials_checkpoint:
            raise ResumeError(f"the script resumes from {folder}, whose optimizer has stayed with an earlier attempt")
        return None if has_trials_checkpoint or is_from_earlier_attempt(folder) else folder
    is_in_output_dir = owner.model_folders.own_path(os.path.dirname(folder)) == os.path.abspath(output_dir)
    was_searched_for = folder in _found_checkpoints or has_found(folder)
    if is_in_output_dir and was_searched_for and not is_named_by_user(folder):
        _tell_once(f"{folder} is another run's, so the trial does not resume it. To do so, name it in an argument.")
        return None
    return folder


def is_from_earlier_attempt(checkpoint: Any) -> bool:
    """Return whether the folder's checkpoint was finished before this attempt began, on any machine."""
    status = real_files.status(os.path.join(checkpoint, "trainer_state.json"))
    return status is not None and status.st_mtime < program_owner().started_at


def checkpoints_in(output_dir: str) -> dict[int, Path]:
    """Return the folders of the checkpoints that a `Trainer` has saved, by their number of updates."""
    matches = filter(None, map(CHECKPOINT_FOLDER.fullmatch, real_files.names_in(output_dir)))
    return {int(match[1]): Path(output_dir, match[0]) for match in matches}


def patch_training_arguments(module: Any) -> None:
    """Replace `output_dir` as the arguments are made, so that the script's own uses of it lead there too."""

    @patch(module.TrainingArguments, "__post_init__")
    def post_init(original: Any, arguments: Any) -> None:
        original(arguments)
        arguments.output_dir = own_folder(arguments.output_dir)


def patch_trainer_utils(module: Any) -> None:
    """Take note of the checkpoints that the script finds with `get_last_checkpoint`."""

    @patch(module, "get_last_checkpoint")
    def get_last_checkpoint(original: Any, folder: Any) -> Any:
        found = original(folder)
        if found is not None:
            _found_checkpoints.add(os.path.abspath(found))
        return found


def patch_saving(module: Any) -> None:
    """Redirect the `save_pretrained` of each class that the module defines. It may read back with plain `open`."""
    for value in list(vars(module).values()):
        if isinstance(value, type) and value.__module__ == module.__name__ and "save_pretrained" in vars(value):
            redirect(value, "save_pretrained", self=_unchanged, save_directory=own_folder)


def patch_configuration(module: Any) -> None:
    """Redirect the saving of configs. Every use of transformers imports this module."""
    patch_saving(module)
    note_temporary_folders()


@functools.cache
def note_temporary_folders() -> None:
    """Take note of the folders that `tempfile` makes from now on."""

    @patch(tempfile, "mkdtemp")
    def mkdtemp(original: Any, *args: Any, **kwargs: Any) -> Any:
        folder = original(*args, **kwargs)
        _temporary_folders.add(Path(os.fsdecode(folder)))
        return folder


def patch_models(module: Any) -> None:
    """Redirect the saving and the loading of models."""
    patch_saving(module)
    _redirect_loading(module.PreTrainedModel, WEIGHTS_PATTERNS)


def patch_tokenizers(module: Any) -> None:
    """Redirect the saving and the loading of tokenizers."""
    patch_saving(module)
    _redirect_loading(module.PreTrainedTokenizerBase, ("tokenizer_config.json",))


def patch_safetensors(module: Any) -> None:
    """Redirect the opening of a file of weights, in a way that leaves `safe_open` a class."""
    original = module.safe_open

    def open_own(cls: type, filename: Any, *args: Any, **kwargs: Any) -> Any:
        return original(program_owner().file_to_read(filename), *args, **kwargs)

    module.safe_open = type(original.__name__, (), {"__new__": open_own, "__doc__": original.__doc__})


def patch_safetensors_for_torch(module: Any) -> None:
    """Redirect the saving and loading of single files of weights, which is also how PEFT loads an adapter."""

    def own_file(file: Any) -> Any:
        return os.path.join(own_folder(os.path.dirname(file) or os.curdir), os.path.basename(file))

    redirect(module, "save_file", tensors=_unchanged, filename=own_file)
    redirect(module, "load_file", filename=program_owner().file_to_read)


def _redirect_loading(loaded_class: Any, patterns: tuple[str, ...]) -> None:
    """Have `from_pretrained` read the trial's version of a folder, if that has a file which matches a pattern."""

    def folder_to_read(folder: Any) -> Any:
        own = program_owner().model_folders.own_path(folder)
        return own if own and any(next(Path(own).glob(pattern), None) for pattern in patterns) else folder

    loaded_class.from_pretrained = loaded_class.from_pretrained.__func__
    redirect(loaded_class, "from_pretrained", cls=_unchanged, pretrained_model_name_or_path=folder_to_read)
    loaded_class.from_pretrained = classmethod(loaded_class.from_pretrained)


def _unchanged(value: Any) -> Any:
    return value


@functools.cache
def _tell_once(message: str) -> None:
    if connection.is_rank_zero():
        print(f"[sweep] {message}", file=sys.stderr)
