"""Giving a program's `isobatch.Trainer` the agent's limits, and checkpoints to resume from."""

from __future__ import annotations

import functools
import itertools
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger

from isobatch import UsageError, checkpoint_io
from isobatch.resume import ExactResume
from isobatch.stats import StatsMonitor
from isobatch.trainer import DryRun
from isosweep.script import connection, model_checkpoint_patch, wandb_patch

_fits = itertools.count()


def patch(module: Any) -> None:
    kind = module.Trainer
    kind.__init__ = functools.wraps(kind.__init__)(_limited(kind.__init__))
    kind.fit = functools.wraps(kind.fit)(_kept(kind.fit))


def _limited(init: Callable[..., None]) -> Callable[..., None]:
    def limited(trainer: Any, *args: Any, **kwargs: Any) -> None:
        """The smaller of the program's limit and the agent's wins."""
        init(trainer, *args, **kwargs)
        settings, facts = trainer._splitting.settings, connection.trial_info()
        for name in ("memory_limit", "max_micro_batch"):
            limits = [limit for limit in (getattr(settings, name), facts.get(name)) if limit is not None]
            setattr(settings, name, min(limits, default=None))
        settings.equal_micro_batches |= bool(facts.get("equal_micro_batches"))

    return limited


def _kept(fit: Callable[..., None]) -> Callable[..., None]:
    def kept(trainer: Any, *args: Any, **kwargs: Any) -> None:
        if any(isinstance(each, (DryRun, LearningRateFinder, BatchSizeFinder)) for each in trainer.callbacks):
            return fit(trainer, *args, **kwargs)
        keeper = _Keeper(next(_fits), connection.trial_info())
        if keeper.resumes:
            args, kwargs = args[:4], {**kwargs, "ckpt_path": None}  # ours is the later
        commit = any(isinstance(logger, WandbLogger) for logger in trainer.loggers)
        ours = [keeper, StatsMonitor(functools.partial(wandb_patch.log, commit=commit), _tell_plan)]
        trainer.callbacks[:0] = ours
        try:
            return fit(trainer, *args, **kwargs)
        finally:
            trainer.callbacks[:] = [each for each in trainer.callbacks if each not in ours]
            trainer._splitting.start = None
            keeper.release()

    return kept


def _tell_plan(plan: str, fields: dict[str, Any]) -> None:
    connection.call_trial("plan", plan=plan, fields=fields)


class _Keeper(ExactResume):
    """Of a program's several calls to `fit`, the one that was cut short resumes, and earlier ones run again."""

    def __init__(self, index: int, facts: dict[str, Any]) -> None:
        self._index, self._folder, self._every = index, Path(facts["trainer_folder"]), facts["checkpoint_every"]
        self._file = self._folder / f"fit{index}.ckpt"
        self.resumes = self._file.exists()
        self._is_behind = any(int(file.stem[3:]) > index for file in self._folder.glob("fit*.ckpt"))
        super().__init__(0, self._file if self.resumes else None, facts.get("loader_workers"))
        self._score: dict[str, Any] = {}
        self._saved_at, self._saved_step = 0.0, 0
        self._has_validated = self._is_signalled = False
        self._handler: Any = None

    def state_dict(self) -> dict[str, Any]:
        """Empty but in our own checkpoints, so that the program's load without us."""
        return self._score

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        connection.call_trial("resumed", score=state_dict)

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        # Lightning's own SIGTERM handler would end the run in mid-update, where there is nothing to save.
        trainer._signal_connector.register_signal_handlers = lambda: None
        if threading.current_thread() is threading.main_thread():
            self._handler = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_signalled", True))

    def release(self) -> None:
        connection.call_trial("trained")
        if self._handler is not None:
            signal.signal(signal.SIGTERM, self._handler)

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        own = trainer.strategy.broadcast((torch.initial_seed() + self._index) % 2**32)
        self._seed = own if self._saved is None else self._saved[checkpoint_io.OURS]["seed"]
        states = {} if self._saved is None else self._saved["callbacks"]
        for callback, store in self._best_file_stores(trainer):
            if callback.state_key in states:
                state = states[callback.state_key]
                states[callback.state_key] = model_checkpoint_patch.restore_best_files(callback, store, state)
        super().on_fit_start(trainer, pl_module)
        self._saved_at, self._saved_step = time.monotonic(), trainer.global_step

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        self._has_validated = not trainer.sanity_checking

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, *batch: Any) -> None:
        super().on_train_batch_start(trainer, pl_module, *batch)
        answer = connection.call_trial("training", updates=trainer.global_step)
        is_due = self._has_validated or time.monotonic() - self._saved_at >= self._every
        votes = trainer._engine.ranks.gather((is_due, self._is_signalled or bool(answer.get("stop"))))
        is_due, must_stop = map(any, zip(*votes))
        if (is_due or must_stop) and trainer.global_step > self._saved_step and not self._is_behind:
            self._keep(trainer, answer.get("score", {}))
        if must_stop:
            raise SystemExit(connection.STOPPED)

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        connection.call_trial("training", updates=trainer.global_step)

    def _best_file_stores(self, trainer: Any) -> list[tuple[ModelCheckpoint, Path]]:
        callbacks = [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]
        return [(callback, self._folder / f"best{self._index}-{place}") for place, callback in enumerate(callbacks)]

    def _keep(self, trainer: Any, score: dict[str, Any]) -> None:
        self._score = score
        try:
            self._folder.mkdir(exist_ok=True)
            self.save(trainer, self._file)
        except (OSError, UsageError) as error:
            connection.call_trial("note", line=f"Warning: no checkpoint was saved, and training goes on. {error}")
        else:
            if trainer.is_global_zero:
                self._keep_best_files(trainer)
            for earlier in range(self._index):
                (self._folder / f"fit{earlier}.ckpt").unlink(missing_ok=True)
        self._score, self._has_validated = {}, False
        self._saved_at, self._saved_step = time.monotonic(), trainer.global_step

    def _keep_best_files(self, trainer: Any) -> None:
        try:
            for callback, store in self._best_file_stores(trainer):
                model_checkpoint_patch.keep_best_files(callback, store)
        except OSError as error:
            connection.call_trial(
                "note", line=f"Warning: a resumed trial may not find ModelCheckpoint's best file. {error}"
            )
