"""Gives torch's `save`, Lightning's checkpoint plugin and its file loggers files of the trial's own, in a program."""

from __future__ import annotations

import sys
from typing import Any

from isosweep import _compat
from isosweep.script import lightning_folders, own_files, own_folders, own_torch_files


def patch(module: Any) -> None:
    """Patch `torch.serialization`, `torch.jit`, or the module of `Optimizer`, `TorchCheckpointIO` or a logger."""
    owner = own_folders.program_owner()
    if module.__name__ == "torch.serialization":
        own_files.redirect_standard_library(owner)
        own_torch_files.redirect_torch(module, owner)
        vars(sys.modules["torch"]).update(save=module.save, load=module.load)
    elif module.__name__ == "torch.jit":
        own_torch_files.redirect_torch(module, owner)
    elif module.__name__ == "torch.optim.optimizer":
        own_torch_files.watch_optimizers(module.Optimizer)
    elif hasattr(module, "TorchCheckpointIO"):
        lightning_folders.redirect_checkpoint_io(module.TorchCheckpointIO, owner)
    elif hasattr(module, "CSVLogger"):
        lightning_folders.redirect_logs(module.CSVLogger, owner)
        _compat.continue_csv_logs(module.ExperimentWriter, owner.is_of_earlier_attempt)
    else:
        lightning_folders.redirect_logs(module.TensorBoardLogger, owner)
