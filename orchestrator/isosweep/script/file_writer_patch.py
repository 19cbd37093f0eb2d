"""Gives Lightning's file loggers and its checkpoint plugin folders of the trial's own, inside a program."""

from __future__ import annotations

from typing import Any

from isosweep.script import own_folders


def patch(module: Any) -> None:
    """Patch the module that defines `CSVLogger`, `TensorBoardLogger` or `TorchCheckpointIO`."""
    owner = own_folders.program_owner()
    if hasattr(module, "TorchCheckpointIO"):
        own_folders.redirect_checkpoint_io(module.TorchCheckpointIO, owner)
    else:
        own_folders.redirect_logs(getattr(module, "CSVLogger", None) or module.TensorBoardLogger, owner)
