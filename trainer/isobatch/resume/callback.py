"""Seeding a run by position, saving it between two updates, and entering it there again."""

import copy
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule

from isobatch import streams
from isobatch.resume import extras, files, parameter_groups
from isobatch.wiring.course import Start

_EPOCH, _UPDATE, _VALIDATION = 2, 3, 4


class Resumable(Callback):
    """Makes every random number follow from `seed` and the place in the run, so those two are all its random state.

    A checkpoint is taken as a batch starts, when the last update's validation, schedules and epoch hooks are all done.
    To resume, Lightning is led to the start of the same batch as if the epoch began there, so that the module's own
    hooks set up whatever they do not save. The state is then loaded once more, which undoes whatever else they did.
    It must come before any callback that changes state in `on_train_batch_start`.
    """

    def __init__(self, seed: int, checkpoint: Path | None = None, most_workers: int | None = None) -> None:
        self._seed, self._most_workers = seed, most_workers
        self._saved = None if checkpoint is None else files.read(checkpoint)
        self._totals: dict[str, Any] = {}

    def save(self, trainer: Any, path: Path) -> None:
        """Call it on all ranks, in `on_train_batch_start`. One from `on_train_end` is good only for its weights."""
        engine, checkpoint = trainer._engine, trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        checkpoint[files.OURS] = {
            "seed": self._seed,
            "batch": trainer.fit_loop.epoch_loop.batch_progress.current.completed,
            "units_seen": engine.units_seen,
            "skipped": (engine.guard.skipped, engine.guard.in_a_row),
            "logged": dict(trainer.callback_metrics),
            "epoch_totals": extras.epoch_totals(trainer),
            "module": extras.module_state(trainer.lightning_module, engine.ranks),
            "groups": [parameter_groups.layout(trainer.lightning_module, each) for each in trainer.optimizers],
        }
        if trainer.is_global_zero:
            files.write(checkpoint, path)

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        start = trainer._splitting.start = Start(self._seed, self._most_workers)
        if self._saved is not None:
            start.batch = self._saved[files.OURS]["batch"]
            self._load(trainer, self._saved)
            for optimizer in trainer.optimizers:
                parameter_groups.ignore_repeats(optimizer)
            _enter(trainer.fit_loop, self._saved["loops"]["fit_loop"], start.batch)

    def on_train_epoch_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._reseed(pl_module, _EPOCH, trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, *batch: Any) -> None:
        if self._saved is not None:
            for optimizer in trainer.optimizers:
                parameter_groups.stop_ignoring_repeats(optimizer)
            self._load(trainer, self._saved)
            self._totals, self._saved = self._saved[files.OURS]["epoch_totals"], None
        self._reseed(pl_module, _UPDATE, trainer.fit_loop.epoch_loop.batch_progress.total.completed)

    def on_train_batch_end(self, trainer: Any, pl_module: LightningModule, *step: Any) -> None:
        if self._totals:
            extras.add_epoch_totals(trainer, self._totals)

    def on_train_epoch_end(self, trainer: Any, pl_module: LightningModule) -> None:
        self._totals = {}

    def on_validation_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._reseed(pl_module, _VALIDATION, 0)

    def _reseed(self, module: LightningModule, *place: int) -> None:
        streams.seed(key := streams.key_of(self._seed, *place))
        if module.device.type == "cuda":
            torch.cuda.manual_seed(key)

    def _load(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        connector, engine, ours = trainer._checkpoint_connector, trainer._engine, checkpoint[files.OURS]
        connector._loaded_checkpoint = checkpoint
        try:
            connector.restore_datamodule()
            connector.restore_model()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
            for optimizer, groups in zip(trainer.optimizers, ours.get("groups", ()), strict=False):
                parameter_groups.restore(trainer.lightning_module, optimizer, groups)
            for config, state in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
                parameter_groups.restore_schedule(config.scheduler, state)
            # A scheduler takes what it needs out of the dict that it is given, and keeps the lists in it.
            connector._loaded_checkpoint = checkpoint | {"lr_schedulers": copy.deepcopy(checkpoint["lr_schedulers"])}
            connector.restore_optimizers_and_schedulers()
        finally:
            connector._loaded_checkpoint = {}
        extras.restore_module(trainer.lightning_module, engine.ranks, ours["module"])
        engine.units_seen, (engine.guard.skipped, engine.guard.in_a_row) = ours["units_seen"], ours["skipped"]
        trainer._logger_connector._callback_metrics.update(ours["logged"])


def _enter(loop: Any, saved: dict[str, Any], batch: int) -> None:
    """Set Lightning's counters to where they were before the batch. Its own restart logic would skip hooks."""
    loop.load_state_dict(saved)
    loop.restarting = False
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    for tracker in (epochs.total, epochs.current, batches.total):
        tracker.ready = tracker.started = tracker.processed = tracker.completed

    def reset() -> None:
        del loop.epoch_loop.reset
        loop.epoch_loop.reset()
        batches.current.ready = batches.current.started = batches.current.processed = batches.current.completed = batch

    loop.epoch_loop.reset = reset
