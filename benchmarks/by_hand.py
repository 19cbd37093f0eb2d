"""One worker of the sweep that a person would write with Optuna, Lightning's finder and accumulate_grad_batches.

Usage: by_hand.py STORAGE MEMORY_LIMIT PRUNES. A CPU does not run out of memory as a GPU does, so the module counts its
tensors with the counter that limits our own trials, and raises CUDA's error past the limit.
"""

import logging
import math
import sys
import tempfile
import warnings

import lightning
import optuna
import torch
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from isobatch.memory import memory_of
from isobatch.units import parse_bytes
from launching import ROOT

sys.path.append(str(ROOT))

from sweeps.examples import seq2seq

UNITS, VALIDATIONS, REFERENCE = 8192, 4, 64
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Limited(seq2seq.Reverser):
    def __init__(self, width, lr, limit):
        super().__init__(width, lr)
        self.batch_size, self.memory = 2, memory_of(torch.device("cpu"), limit)
        self.words = seq2seq.words(4096, seed=0), seq2seq.words(256, seed=1)

    def train_dataloader(self):
        return DataLoader(self.words[0], self.batch_size, shuffle=True, drop_last=True, collate_fn=seq2seq.collate)

    def val_dataloader(self):
        return DataLoader(self.words[1], self.batch_size, collate_fn=seq2seq.collate)

    def loss(self, batch):
        return self.limited(super().loss, batch)

    def backward(self, loss):
        self.limited(loss.backward)

    def limited(self, call, *arguments):
        def resident():
            states = (state for optimizer in self.trainer.optimizers for state in optimizer.state.values())
            return [*self.parameters(), *(tensor for state in states for tensor in state.values())]

        try:
            with self.memory.watch(resident, measure=False):
                return call(*arguments)
        except torch.OutOfMemoryError:
            raise RuntimeError("CUDA out of memory.") from None


class Pruning(lightning.Callback):
    def __init__(self, trial):
        self.trial, self.step = trial, 0

    def on_validation_end(self, trainer, module):
        self.step += 1
        self.trial.report(float(trainer.callback_metrics["val_loss"]), self.step)
        if self.step < VALIDATIONS and self.trial.should_prune():
            raise optuna.TrialPruned


def objective(trial, limit):
    notional, width = trial.suggest_int("notional_batch", 32, 256), trial.suggest_int("width", 32, 128)
    lr, updates = trial.suggest_float("lr", 1e-3, 2e-2) * math.sqrt(notional / REFERENCE), math.ceil(UNITS / notional)
    lightning.seed_everything(0, verbose=False)
    module = Limited(width, lr, limit)
    with tempfile.TemporaryDirectory() as folder:
        finder = Tuner(lightning.Trainer(accelerator="cpu", max_steps=updates, default_root_dir=folder, **QUIET))
        finder.scale_batch_size(module, mode="binsearch", max_val=2 * notional)  # it takes a margin off what it finds
    steps = math.ceil(notional / module.batch_size)
    module.batch_size = round(notional / steps)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=updates,
        accumulate_grad_batches=steps,
        val_check_interval=updates // VALIDATIONS * steps,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        callbacks=[Pruning(trial)],
        **QUIET,
    )
    lightning.seed_everything(0, verbose=False)  # the finder has drawn more on one worker than on the other
    trainer.fit(module)
    return float(trainer.callback_metrics["val_loss"])


if __name__ == "__main__":
    storage, limit, prunes = sys.argv[1:]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    halving = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2)
    pruner = halving if prunes == "True" else optuna.pruners.NopPruner()
    study = optuna.load_study(study_name="peer", storage=storage, pruner=pruner)
    while study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.WAITING]):
        trial = study.ask()
        try:
            study.tell(trial, objective(trial, parse_bytes(limit)))
        except optuna.TrialPruned:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
