"""Patches Lightning inside a program: its files go to folders of the trial's own.

Each `patch_*` function gets a module of Lightning's that has just been imported. This module imports none itself.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import Any

from isosweep import _compat
from isosweep.script import connection
from isosweep.script.checkpoint_dir import relocate
from isosweep.script.own_files.owner import Owner, program_owner
from isosweep.script.patches.replacing import patch
from isosweep.script.patches.tensorboard import leave_to_trainer

_PATH_KEYS = ("dirpath", "best_model_path", "kth_best_model_path", "last_model_path")

# Folders


def patch_model_checkpoint(module: Any) -> None:
    """Redirect the files of `ModelCheckpoint`, and make a state from another machine point at this one's folder.

    Lightning stores absolute paths, and forgets their scores when the callback's folder has changed.
    """
    redirect_checkpoints(module.ModelCheckpoint, program_owner())

    @patch(module.ModelCheckpoint, "load_state_dict")
    def load_state_dict(original: Any, callback: Any, state_dict: dict[str, Any]) -> None:
        original(callback, with_paths_moved(state_dict, relocate))


def redirect_checkpoints(callback_class: Any, owner: Owner) -> None:
    """Make each `ModelCheckpoint` write in a folder of the trial's."""

    def own_folder(trainer: Any, folder: Any) -> str:
        return owner.folder_in(os.fspath(folder), "checkpoints", may_claim=trainer.is_global_zero)

    _compat.wrap_checkpoint_folder(callback_class, own_folder)
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")  # It holds the claim.


def patch_checkpoint_io(module: Any) -> None:
    """Make `trainer.save_checkpoint` write in a folder of the trial's, and `ckpt_path` find the file there."""

    @patch(module.TorchCheckpointIO, "save_checkpoint")
    def save_checkpoint(original: Any, plugin: Any, checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        original(plugin, checkpoint, program_owner().file_to_write(path), *args, **kwargs)

    @patch(module.TorchCheckpointIO, "load_checkpoint")
    def load_checkpoint(original: Any, plugin: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(plugin, program_owner().file_to_read(path), *args, **kwargs)


def patch_file_logger(module: Any) -> None:
    """Make `CSVLogger` or `TensorBoardLogger` write in a folder of the trial's."""
    owner = program_owner()
    is_csv = hasattr(module, "CSVLogger")
    logger_class = module.CSVLogger if is_csv else module.TensorBoardLogger
    original = logger_class.log_dir.fget

    def log_dir(logger: Any) -> str:
        return owner.folder_in(original(logger), "logs", may_claim=_compat.is_lightning_rank_zero(logger))

    logger_class.log_dir = property(log_dir, doc=original.__doc__)
    warnings.filterwarnings("ignore", "Experiment logs directory .* exists and is not empty")  # It holds the claim.
    if is_csv:
        _compat.continue_csv_logs(module.ExperimentWriter, owner.is_of_earlier_attempt)
    else:
        leave_to_trainer(logger_class, "log_metrics")


def with_paths_moved(state: dict[str, Any], move: Callable[[str], str]) -> dict[str, Any]:
    """Return a copy of a `ModelCheckpoint`'s state, with `move` applied to each of its paths."""
    moved = dict(state)
    for key in _PATH_KEYS:
        if isinstance(state.get(key), str):
            moved[key] = move(state[key])
    if "best_k_models" in state:
        moved["best_k_models"] = {move(str(path)): score for path, score in state["best_k_models"].items()}
    return moved


# Under `training.replace_trainer`


def patch_cli(module: Any) -> None:
    """Save LightningCLI's config under the trial's own name if the usual file exists, which would end the program."""

    @patch(module.SaveConfigCallback, "setup")
    def setup(original: Any, callback: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(callback, *args, **kwargs)
        except RuntimeError as error:
            if "to NOT exist" not in str(error):
                raise
            callback.config_filename = f"config-{connection.trial_info()['run_id']}.yaml"
            callback.overwrite = True
            callback.multifile = False  # Its other files would have the names of the user's own.
            original(callback, *args, **kwargs)
