"""Patches `isobatch.Trainer` inside a program, so that it keeps to the agent's limits and resumes by itself."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger

import isobatch
from isosweep.script import connection, model_checkpoint_patch, wandb_patch
from isosweep.script.lightning_callback import TrialCallback, TrialStopped
from isosweep.script.metric_reporter import FitMetricReporter

_STATE_KEY = "_Keeper"
"""The key of the session's state in a program's checkpoints. Lightning would silently skip a state under another."""

_fit_indices = itertools.count()


def patch(module: Any) -> None:
    """Patch the module that the program has just imported, which comes from the program's own environment."""
    if "LateAuditError" in isobatch.__all__:
        _patch_init(module.Trainer)
        _patch_fit(module.Trainer)
    else:
        _refuse_old_trainer(module.Trainer)


def _patch_init(trainer_class: Any) -> None:
    """Make the smaller of the program's limit and the agent's win, and the sweep file's way of splitting.

    The sweep's metric becomes the trainer's objective, where it is one of the values that the module logs.
    """
    original = trainer_class.__init__

    @functools.wraps(original)
    def init(trainer: Any, *args: Any, **kwargs: Any) -> None:
        info = connection.trial_info()
        original(trainer, *args, **{**kwargs, **info.get("split_options", {})})
        trainer.tighten_limits(
            memory_limit=info.get("memory_limit"),
            max_micro_batch=info.get("max_micro_batch"),
            equal_micro_batches=bool(info.get("equal_micro_batches")),
        )
        if info.get("logged_metric") and (info["replace_trainer"] or _has_wandb_logger(trainer)):
            trainer.check_logged_value(info["logged_metric"])

    trainer_class.__init__ = init


def _patch_fit(trainer_class: Any) -> None:
    """Give each call to `fit` that really trains the trial's callbacks, for as long as it runs."""
    original = trainer_class.fit

    @functools.wraps(original)
    def fit(trainer: Any, *args: Any, **kwargs: Any) -> None:
        is_tuning = any(isinstance(callback, (LearningRateFinder, BatchSizeFinder)) for callback in trainer.callbacks)
        if trainer.is_dry_run or is_tuning:
            original(trainer, *args, **kwargs)
            return
        session = RemoteSession(trainer, next(_fit_indices))
        if session.resume_from is not None:  # The trial's checkpoint is later than any that the program passes.
            args = args[:4]
            kwargs["ckpt_path"] = None
        added = _make_callbacks(trainer, session)
        trainer.callbacks[:0] = added
        trainer.enable_rollback(connection.trial_info()["failed_modes"])
        try:
            original(trainer, *args, **kwargs)
            if connection.trial_info().get("replace_trainer") and trainer.is_global_zero:
                _keep_weights(trainer)
        except isobatch.LateAuditError:
            raise TrialStopped(is_pruned=False) from None  # The program must not catch it and go on with these weights.
        finally:
            trainer.callbacks[:] = [callback for callback in trainer.callbacks if callback not in added]
            connection.call_trial("trained")

    trainer_class.fit = fit


def _keep_weights(trainer: Any) -> None:
    """Make the best file of an unedited script's `ModelCheckpoint` a part of the trial's result."""
    callbacks = [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]
    try:
        model_checkpoint_patch.keep_result_file(next(iter(callbacks), None))
    except OSError as error:
        connection.call_trial("note", line=f"Warning: ModelCheckpoint's best file is not kept with the trial. {error}")


def _refuse_old_trainer(trainer_class: Any) -> None:
    """Fail when the program makes a trainer. Without these patches, it would ignore the limits and never resume."""

    @functools.wraps(trainer_class.__init__)
    def init(trainer: Any, *args: Any, **kwargs: Any) -> None:
        raise isobatch.UsageError(
            f"The program's isobatch, in {Path(isobatch.__file__).parent}, is too old for this agent. Upgrade it by "
            f"installing the agent's version of isosweep for {sys.executable}."
        )

    trainer_class.__init__ = init


def _make_callbacks(trainer: Any, session: RemoteSession) -> list[Callback]:
    info = connection.trial_info()
    resume = isobatch.ExactResume(
        checkpoint=session.resume_from,
        max_loader_workers=info.get("loader_workers"),
        seed_offset=session.fit_index,
        handle_sigterm=True,
    )
    return [
        *([FitMetricReporter()] if info.get("replace_trainer") else []),
        _BestFileRestorer(session, resume),
        resume,
        TrialCallback(session, resume, info["checkpoint_every"], _STATE_KEY),
        isobatch.StatsMonitor(functools.partial(wandb_patch.log, commit=_has_wandb_logger(trainer)), _send_plan),
    ]


def _has_wandb_logger(trainer: Any) -> bool:
    return any(isinstance(logger, WandbLogger) for logger in trainer.loggers)


def _send_plan(plan: str, fields: dict[str, Any]) -> None:
    connection.call_trial("plan", plan=plan, fields=fields)


class RemoteSession:
    """Stands in for the trial's session during one call to `fit`. See `lightning_callback.Session` for its methods.

    Checkpoints go inside SWEEP_CHECKPOINT_DIR, which the trial saves when it changes. Of a program's several calls to
    `fit`, the one that was cut short resumes, and the earlier ones run again.
    """

    def __init__(self, trainer: Any, fit_index: int) -> None:
        self._trainer = trainer
        self.fit_index = fit_index
        """How many calls to `fit` this process has made before."""
        is_rank_zero = connection.is_rank_zero() and trainer.is_global_zero  # Under srun, only the trainer knows yet.
        caller = {"pid": os.getpid(), "index": fit_index, "is_rank_zero": is_rank_zero}
        self._number: int = connection.call_trial_from_any_rank("fitting", **caller).get("number", fit_index)
        """How many the program has made, in this process and in earlier ones."""
        self._folder = Path(connection.trial_info()["trainer_folder"])
        self._file = connection.fit_checkpoint(self._folder, self._number)
        self.resume_from = self._file if self._file.exists() else None
        saved_numbers = [int(file.stem.removeprefix("fit")) for file in self._folder.glob("fit*.ckpt")]
        self._has_later_checkpoint = any(number > self._number for number in saved_numbers)
        self._trial_state: dict[str, Any] = {}
        self._is_saving = False
        self._is_audited = False

    @property
    def progress(self) -> int:
        updates: int = self._trainer.global_step
        return updates

    def set_audited(self, is_audited: bool) -> None:
        """Keep this for `stop_request` to send. An audit of this `fit` says nothing of a later one's checkpoint."""
        self._is_audited = is_audited and not self._has_later_checkpoint

    def roll_back(self, failed_modes: Sequence[str], cause: str, to_start: bool) -> None:
        connection.call_trial("audit_failed", failed_modes=list(failed_modes), cause=cause, to_start=to_start)

    def stop_request(self) -> str | None:
        reply = connection.call_trial("training", updates=self.progress, is_audited=self._is_audited)
        self._trial_state = reply.get("score", {})
        return reply.get("stop")

    def save_checkpoint(self, write: Callable[[Path], None]) -> None:
        if self._has_later_checkpoint:
            return
        connection.call_trial("saving")
        has_saved = False
        try:
            has_saved = self._write_files(write)
        finally:
            connection.call_trial("saved", has_failed=not has_saved)

    def end_training(self, write: Callable[[Path], None]) -> None:
        """Send the last number of updates. A program saves its final weights itself."""
        connection.call_trial("training", updates=self.progress, is_finished=True)

    def state_dict(self) -> dict[str, Any]:
        """Return nothing for the checkpoints that the program saves itself, so that they load outside a sweep."""
        return self._trial_state if self._is_saving else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        connection.call_trial("resumed", score=state)
        wandb_patch.resume_source(state.get("source"))

    def best_file_stores(self) -> list[tuple[ModelCheckpoint, Path]]:
        """Return each `ModelCheckpoint`, with the folder that carries its best files to the next attempt."""
        callbacks = [callback for callback in self._trainer.callbacks if isinstance(callback, ModelCheckpoint)]
        return [(callback, self._folder / f"best{self._number}-{index}") for index, callback in enumerate(callbacks)]

    def _write_files(self, write: Callable[[Path], None]) -> bool:
        """Replace the checkpoint and the best files that it names, and return whether the checkpoint was written."""
        self._is_saving = True
        try:
            self._folder.mkdir(exist_ok=True)
            write(self._file)
        except (OSError, isobatch.UsageError) as error:
            connection.call_trial("note", line=f"Warning: no checkpoint was saved, and training goes on. {error}")
            return False
        finally:
            self._is_saving = False
        if self._trainer.is_global_zero:
            self._keep_best_files()
            for earlier_number in range(self._number):
                connection.fit_checkpoint(self._folder, earlier_number).unlink(missing_ok=True)
        return True

    def _keep_best_files(self) -> None:
        try:
            for callback, store in self.best_file_stores():
                model_checkpoint_patch.keep_best_files(callback, store)
        except OSError as error:
            warning = f"Warning: a resumed trial may not find ModelCheckpoint's best file. {error}"
            connection.call_trial("note", line=warning)


class _BestFileRestorer(Callback):
    """Puts each `ModelCheckpoint`'s best files back, and mends their paths in its state before `resume` loads that."""

    def __init__(self, session: RemoteSession, resume: isobatch.ExactResume) -> None:
        self._session = session
        self._resume = resume

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        states = self._resume.saved_callback_states
        for callback, store in self._session.best_file_stores():
            key = callback.state_key
            if key in states:
                states[key] = model_checkpoint_patch.restore_best_files(callback, store, states[key])
