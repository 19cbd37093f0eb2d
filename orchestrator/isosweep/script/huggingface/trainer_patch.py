"""Makes each Hugging Face `Trainer` of a program a part of the trial, under `training.replace_trainer`.

This module is loaded while transformers is still being imported, so it imports its users only in its functions.
"""

from __future__ import annotations

import functools
from typing import Any

from isosweep.script.huggingface.folders import own_folder
from isosweep.script.patches.replacing import patch, redirect


def patch_trainer(module: Any) -> None:
    """Patch the base class, which every subclass calls, whatever name the program has imported it under."""

    @patch(module.Trainer, "__init__")
    def init(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        from isosweep.script.huggingface.trial_trainer import TrialTrainer

        original(trainer, *args, **kwargs)
        trainer.args.output_dir = own_folder(trainer.args.output_dir)  # The script may have set it since.
        trainer.train_in_trial = TrialTrainer(trainer).train

    @patch(module.Trainer, "train")
    def train(original: Any, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        return trainer.train_in_trial(functools.partial(original, trainer), resume_from_checkpoint, *args, **kwargs)

    redirect(
        module.Trainer, "save_model", self=lambda trainer: trainer, output_dir=lambda path: path and own_folder(path)
    )
