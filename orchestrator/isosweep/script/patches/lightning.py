"""Patches Lightning inside a program: its files go to folders of the trial's own, and its trainer may be replaced.

Each `patch_*` function gets a module of Lightning's that has just been imported. This module imports none itself.
"""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from isosweep import _compat
from isosweep.script import connection
from isosweep.script.own_files.owner import Owner, program_owner
from isosweep.script.patches.replacing import patch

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


def checkpoint_dir() -> Path:
    """Return this attempt's SWEEP_CHECKPOINT_DIR, with its links followed."""
    return Path(connection.trial_info()["trainer_folder"]).parent.resolve()


def relocate(text: str) -> str:
    """Return a path in any attempt's SWEEP_CHECKPOINT_DIR as the same path in this one's. Other texts stay."""
    if not text.startswith("/"):
        return text
    any_attempts_dir = rf"^.*{connection.trial_info()['run_id']}[^/]*/folder(?=/|$)"
    return re.sub(any_attempts_dir, lambda _: str(checkpoint_dir()), text)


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


def patch_trainer(module: Any) -> None:
    """Turn each `lightning.Trainer` into an `isobatch.Trainer`, by changing the object's class as it is made.

    So it does not matter under which name the program has imported Lightning's class, whether it has subclassed it,
    or that LightningCLI reads its signature.
    """
    lightning_class = module.Trainer

    @patch(lightning_class, "__init__")
    def init(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if find_spec("isobatch") is None:
            raise ImportError(
                f"replace_trainer needs isosweep in the program's Python. Install it for {sys.executable}."
            )
        import isobatch  # It cannot be imported earlier, while Lightning itself is being imported.

        if args or isinstance(trainer, isobatch.Trainer):  # Lightning takes no positional argument, and says so.
            original(trainer, *args, **kwargs)
        else:
            _become_our_trainer(trainer, lightning_class, kwargs)


def _become_our_trainer(trainer: Any, lightning_class: type, arguments: dict[str, Any]) -> None:
    """Initialise the object as an `isobatch.Trainer` that reports its evaluations, and looks like one device."""
    import isobatch
    from isosweep.script.lightning import metric_reporter

    steps = arguments.get("accumulate_grad_batches")
    if steps not in (1, None):
        raise isobatch.UsageError(
            f"The program sets accumulate_grad_batches={steps}, but under replace_trainer each machine chooses that "
            f"itself. Write accumulate_grad_batches=1 or leave it out, and multiply the loader's batch_size by "
            f"{steps}. If the program takes both as arguments, set them under `parameters` in the sweep file."
        )
    own_class = type(trainer)
    if own_class is lightning_class:
        trainer.__class__ = isobatch.Trainer
    else:  # Ours comes between the program's subclass and Lightning's class.
        trainer.__class__ = type(
            own_class.__name__, (own_class, isobatch.Trainer), {"__module__": own_class.__module__}
        )
    isobatch.Trainer.__init__(trainer, **arguments)
    metric_reporter.register(trainer)
    trainer.hide_ranks()
    if trainer.world_size > 1:
        connection.warn(
            "Under replace_trainer, the program sees one device: world_size is 1, and the loader's batch_size is that "
            "of all devices together."
        )
