"""Patches `isobatch.Trainer` inside a program, so that it keeps to the agent's limits and resumes by itself."""

from __future__ import annotations

import functools
import itertools
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loggers import WandbLogger

import isobatch
from isosweep import _compat
from isosweep.script import connection, model_checkpoint_patch, wandb_patch
from isosweep.script.lightning_callback import TrialCallback, TrialStopped
from isosweep.script.metric_reporter import FitMetricReporter
from isosweep.script.remote_session import RemoteSession
from isosweep.script.weights_recorder import WeightsRecorder

_STATE_KEY = "_Keeper"
"""The key of the session's state in a program's checkpoints. Lightning would silently skip a state under another."""

_fit_indices = itertools.count()


def patch(module: Any) -> None:
    """Patch the module that the program has just imported, which comes from the program's own environment."""
    if getattr(isobatch, "PROTOCOL", None) != connection.trial_info()["protocol"]:
        raise isobatch.UsageError(
            f"The program's isobatch, in {Path(isobatch.__file__).parent}, is of another version than this agent. "
            f"Upgrade it by installing the agent's version of isosweep for {sys.executable}."
        )
    _patch_init(module.Trainer)
    _patch_fit(module.Trainer)


def _patch_init(trainer_class: Any) -> None:
    """Make the smaller of the program's limit and the agent's win, and the sweep file's way of splitting.

    The sweep's metric becomes the trainer's objective, where it is one of the values that the module logs. The
    weights of each evaluation are copied, in case they give the trial's value.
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
        trainer.callbacks.insert(0, WeightsRecorder())

    trainer_class.__init__ = init


def _patch_fit(trainer_class: Any) -> None:
    """Give each call to `fit` that really trains the trial's callbacks, for as long as it runs."""
    original = trainer_class.fit

    @functools.wraps(original)
    def fit(trainer: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.is_dry_run:
            trainer.callbacks[:] = [each for each in trainer.callbacks if not isinstance(each, WeightsRecorder)]
        if trainer.is_dry_run or any(map(_compat.only_tunes, trainer.callbacks)):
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
        except (isobatch.LateAuditError, isobatch.ResumeError):
            raise TrialStopped(is_pruned=False) from None  # The program must not catch it and go on with these weights.
        finally:
            trainer.callbacks[:] = [callback for callback in trainer.callbacks if callback not in added]
            connection.call_trial("trained")

    trainer_class.fit = fit


def _make_callbacks(trainer: Any, session: RemoteSession) -> list[Callback]:
    info = connection.trial_info()
    resume = isobatch.ExactResume(
        checkpoint=session.resume_from,
        max_loader_workers=info.get("loader_workers"),
        seed_offset=session.fit_index,
        handle_sigterm=True,
        verify=info["verify"],
        relocate=model_checkpoint_patch.relocate,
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
