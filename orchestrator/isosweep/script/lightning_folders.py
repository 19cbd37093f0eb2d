"""Makes Lightning's checkpoint callback, checkpoint plugin and file loggers use the folders of a trial's own."""

from __future__ import annotations

import functools
import os
import warnings
from typing import Any

from isosweep import _compat
from isosweep.script.own_folders import Owner


def redirect_checkpoints(callback_class: Any, owner: Owner) -> None:
    """Make each `ModelCheckpoint` write in a folder of the trial's."""

    def own_folder(trainer: Any, folder: Any) -> str:
        return owner.folder_in(os.fspath(folder), "checkpoints", may_claim=trainer.is_global_zero)

    _compat.wrap_checkpoint_folder(callback_class, own_folder)
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")  # It holds the claim.


def redirect_checkpoint_io(io_class: Any, owner: Owner) -> None:
    """Make `trainer.save_checkpoint` write in a folder of the trial's, and `ckpt_path` find the file there."""
    original_save = io_class.save_checkpoint
    original_load = io_class.load_checkpoint

    @functools.wraps(original_save)
    def save_checkpoint(plugin: Any, checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        original_save(plugin, checkpoint, owner.file_to_write(path), *args, **kwargs)

    @functools.wraps(original_load)
    def load_checkpoint(plugin: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original_load(plugin, owner.file_to_read(path), *args, **kwargs)

    io_class.save_checkpoint = save_checkpoint
    io_class.load_checkpoint = load_checkpoint


def redirect_logs(logger_class: Any, owner: Owner) -> None:
    """Make a `CSVLogger` or a `TensorBoardLogger` write in a folder of the trial's."""
    original = logger_class.log_dir.fget

    @functools.wraps(original)
    def log_dir(logger: Any) -> str:
        return owner.folder_in(original(logger), "logs", may_claim=_compat.is_lightning_rank_zero(logger))

    logger_class.log_dir = property(log_dir)
    warnings.filterwarnings("ignore", "Experiment logs directory .* exists and is not empty")  # It holds the claim.
