"""Runs all the scripts of `hidden_rank_scripts` on some number of ranks, and saves what each rank saw."""

import gc
import multiprocessing
import os
import socket
import sys
from functools import partial
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import isobatch
from support.hidden_rank_scripts import (
    CONTROLS,
    SCRIPTS,
    Collecting,
    Coordinating,
    GatheringByEnvironment,
    ManualAndSimple,
    Measuring,
    SlicingByLocalRank,
)
from support.ranks import avoid_preemption
from support.training import ours


class Modes(lightning.Callback):
    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx == 0 and isinstance(trainer, isobatch.Trainer):
            self.first = trainer.batch_plan.mode


class Saver(lightning.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == 4:
            (resume,) = (each for each in trainer.callbacks if isinstance(each, isobatch.ExactResume))
            resume.save(trainer, self.path)


def outcome(script, make_trainer, *callbacks, **arguments):
    """Train the script, and return all that it could see."""
    torch.manual_seed(0)
    module, modes = script(), Modes()
    trainer = make_trainer(callbacks=[modes, *callbacks], num_sanity_val_steps=0, **arguments)
    trainer.fit(module)
    seen = {"weights": module.state_dict(), "logged": dict(trainer.callback_metrics), "seen": module.seen}
    return seen | {"updates": trainer.global_step}, getattr(modes, "first", None)


def hiding(**arguments):
    trainer = ours(**arguments)
    trainer.hide_ranks()
    return trainer


def refusal(*arguments, **options):
    try:
        outcome(*arguments, **options)
    except isobatch.UsageError as error:
        return str(error)
    return "no error"


def cases(devices, folder):
    """Run each case on this rank, and yield its name and result."""
    make_trainer = partial(hiding, devices=devices)
    limit = {"max_micro_batch": 3} if devices == 2 else {}
    for script in SCRIPTS:
        yield script.__name__, outcome(script, make_trainer, **limit)
    callbacks = (EarlyStopping("val_loss", patience=1), ModelCheckpoint(folder / "checkpoints", monitor="val_loss"))
    yield "coordinating", outcome(Coordinating, make_trainer, *callbacks, enable_checkpointing=True, max_epochs=9)[0]
    outcome(Measuring, make_trainer, isobatch.ExactResume(0), Saver(folder / "saved.ckpt"))
    if devices == 3:
        yield "resumed", outcome(Measuring, make_trainer, isobatch.ExactResume(0, folder.parent / "2/saved.ckpt"))[0]
    trainer = make_trainer()
    yield "script level", (12 // trainer.world_size, list(range(4))[trainer.global_rank :: trainer.world_size])
    yield "local rank", refusal(SlicingByLocalRank, make_trainer)
    yield "environment", refusal(GatheringByEnvironment, make_trainer)
    yield "manual", refusal(ManualAndSimple, partial(ours, devices=devices))
    yield "forced", refusal(Collecting, make_trainer, split="step")
    for script in CONTROLS if devices == 2 else ():
        yield f"control {script.__name__}", outcome(script, partial(ours, devices=devices), **limit)


def run_rank(own_rank, devices, port, folder):
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "LOCAL_RANK": str(own_rank)}
    torch.save(dict(cases(devices, folder)), folder / f"{own_rank}.pt")


def run_ranks(devices, folder):
    """Fork the ranks, which is much quicker than to import torch in each."""
    folder.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    make_process = partial(multiprocessing.get_context("fork").Process, target=run_rank)
    ranks = [make_process(args=(own_rank, devices, port, folder)) for own_rank in range(devices)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()


if __name__ == "__main__":
    avoid_preemption()
    gc.freeze()  # A rank's collections then neither scan nor copy what was imported.
    for count in (2, 3):
        run_ranks(count, Path(sys.argv[1]) / str(count))
