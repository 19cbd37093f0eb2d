"""Defines `ExactResume`, which saves a run between two updates and continues it as if it had never stopped."""

import copy
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from isobatch import rng
from isobatch.adapters.lightning import _compat, checkpoint_io, loaders, resume_state
from isobatch.adapters.lightning.accumulation import grouping_of
from isobatch.adapters.lightning.data_order import ResumePosition
from isobatch.adapters.lightning.resume_attributes import RunAttributes
from isobatch.adapters.lightning.resume_check import ResumeCheck
from isobatch.adapters.lightning.strategy import MicroBatchStrategy, strategy_of
from isobatch.attributes import optimizer_groups
from isobatch.errors import ResumeError
from isobatch.memory import is_out_of_memory

# These keep the seeds of epochs, updates and validations apart. Changing one changes every run's result.
_EPOCH = 2
_UPDATE = 3
_VALIDATION = 4

_LOAD_ERRORS = (RuntimeError, ValueError, KeyError)


class ExactResume(Callback):
    """Makes every random number follow from a seed and the place in the run, so that a checkpoint resumes exactly.

    A checkpoint is taken as a batch starts, when the last update's validation, schedules and epoch hooks are all done.
    A run that resumes starts as the first did, and loads the checkpoint in `on_train_start`. Lightning is then led to
    the start of the same batch as if the epoch began there, so that the module's own hooks set up whatever cannot be
    saved. The state is then loaded once more, which undoes whatever else they did. This callback must come before any
    that changes state in `on_train_start` or `on_train_batch_start`.

    It switches off the trainer's own signal handlers for good. Lightning's handler for SIGTERM ends the run in
    mid-update, where there is nothing to save, and on several ranks it calls a collective that can hang.

    Args:
        seed: The run's seed. The default is the checkpoint's, or else rank 0's `torch.initial_seed()` as `fit` starts.
        checkpoint: A file that `save` wrote, from which `fit` continues.
        max_loader_workers: The most workers for each loader that draws indices. The batches do not depend on it.
        seed_offset: What to add to torch's seed when that is used, so that a program's several fits differ.
        handle_sigterm: Whether SIGTERM during `fit` only sets `received_sigterm`, so that the caller can save and stop.
        verify: Whether to sample the data and evaluate a few validation rows, for each checkpoint and after loading
            one. If they plainly differ, `refuse` raises `ResumeError`, and `note` only adds to `inexact_because`.
        relocate: Gives what a text or a path among the saved attributes becomes, if the run's folder has moved.
    """

    def __init__(
        self,
        seed: int | None = None,
        checkpoint: str | Path | None = None,
        max_loader_workers: int | None = None,
        *,
        seed_offset: int = 0,
        handle_sigterm: bool = False,
        verify: Literal["off", "note", "refuse"] = "off",
        relocate: Callable[[str], str] = str,
    ) -> None:
        self._relocate = relocate
        self._verify = verify
        self._seed = seed
        self._seed_offset = seed_offset
        self._max_loader_workers = max_loader_workers
        self._handle_sigterm = handle_sigterm
        self._previous_sigterm_handler: Any = None
        self.received_sigterm = False
        """Whether this process has had SIGTERM during `fit`. It is only ever set with `handle_sigterm`."""
        self._saved = None if checkpoint is None else checkpoint_io.read(Path(checkpoint))
        """The checkpoint, until it has been loaded for the last time."""
        self._pending_epoch_totals: dict[str, Any] = {}
        """The checkpoint's totals of values logged with `on_epoch=True` that this epoch has not logged again yet."""
        self._attributes: RunAttributes | None = None
        self._check: ResumeCheck | None = None
        self._batch: Any = None
        """The batch that is about to run."""
        self.unsaved: list[str] = []
        """What training has changed, but the latest checkpoint could not hold."""
        self.inexact_because: list[str] = []
        """The reasons why the run may not be the one that was saved. All are known once the first batch starts."""

    @property
    def seed(self) -> int | None:
        """Return the run's seed. If none was given, it is None until `fit` starts."""
        return self._seed

    @property
    def has_checkpoint(self) -> bool:
        """Return whether there is a checkpoint that is still to be loaded."""
        return self._saved is not None

    @property
    def saved_callback_states(self) -> dict[str, Any]:
        """Return the checkpoint's state of each callback by `state_key`, or an empty dict if none is left to load.

        Changes to the dict are loaded if they are made before this callback's `on_fit_start`.
        """
        return {} if self._saved is None else self._saved["callbacks"]

    def save(self, trainer: Trainer, path: str | Path) -> None:
        """Write a checkpoint. Call it on all ranks, in `on_train_batch_start`.

        A checkpoint from `on_train_end` is good only for its weights. Rank 0 raises `OSError` if the disk refuses the
        file, and `UsageError` if the state holds an object that only pickle could store.
        """
        engine = strategy_of(trainer).require_engine()
        module = trainer.lightning_module
        assert self._attributes is not None, "it is called during training"
        checkpoint = _compat.dump_checkpoint(trainer)
        attributes = self._attributes.state_dict()
        self.unsaved = attributes["unsaved"]
        checkpoint[checkpoint_io.SECTION] = {
            "seed": self._seed,
            "batch": _compat.batches_completed_in_epoch(trainer),
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "units_seen": engine.units_seen,
            "skipped": (engine.guard.skipped, engine.guard.skipped_in_a_row),
            "unaudited": engine.planner.unaudited_updates(),
            "logged": dict(trainer.callback_metrics),
            "epoch_totals": _compat.epoch_totals(trainer),
            "module": resume_state.module_state(module, engine.state_ranks),
            "groups": [optimizer_groups.parameter_group_names(module, optimizer) for optimizer in trainer.optimizers],
            "optimizers": [type(optimizer).__name__ for optimizer in trainer.optimizers],
            "gradients": resume_state.lasting_gradients(module),
            "attributes": attributes,
            "should_stop": trainer.should_stop,
        }
        if (manual := strategy_of(trainer).manual) is not None:
            checkpoint[checkpoint_io.SECTION]["unaudited_calls"] = manual.state_dict()
        if self._check is not None and self._batch is not None and not self.unsaved:
            checkpoint[checkpoint_io.SECTION]["check"] = self._check.state_dict(self._batch)
        if trainer.is_global_zero:
            checkpoint_io.write(checkpoint, Path(path))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _compat.disable_signal_handlers(trainer)
        may_set_handlers = threading.current_thread() is threading.main_thread()
        if self._handle_sigterm and stage == "fit" and may_set_handlers:
            self.received_sigterm = False
            self._previous_sigterm_handler = signal.signal(signal.SIGTERM, self._on_sigterm)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._clean_up(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._clean_up(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        strategy = strategy_of(trainer)
        if self._seed is None:
            self._seed = self._default_seed(trainer)
        strategy.require_engine().use_seed(self._seed)
        position = ResumePosition(self._seed, self._max_loader_workers)
        strategy.resume_position = position
        # `estimated_stepping_batches` may have opened the loader already, when it had neither seed nor position.
        _compat.forget_training_loader(trainer, loaders.unwrap_loader)
        self._attributes = RunAttributes(trainer, position, self._relocate)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._attributes is not None
        if self._verify != "off":
            self._check = ResumeCheck(trainer)
        self._attributes.start_tracking()
        if self._saved is None:
            return
        extras = self._saved[checkpoint_io.SECTION]
        if self._check is not None and "check" in extras:
            self._refuse_or_note(self._check.why_data_differs(extras["check"]))
        try:
            self._resume(trainer, self._saved)
        except _LOAD_ERRORS as error:
            self._raise_load_error(error)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._attributes is not None
        self._attributes.note_epoch_start()
        self._reseed(pl_module, _EPOCH, trainer.current_epoch)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, *index: Any) -> None:
        self._batch = batch
        if self._saved is not None:
            self._finish_resuming(trainer, self._saved)
            self._saved = None
        is_grouped = grouping_of(trainer).size > 1
        self._reseed(pl_module, _UPDATE, trainer.global_step if is_grouped else _compat.batches_completed(trainer))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *step: Any) -> None:
        self._batch = None
        if self._pending_epoch_totals:
            _compat.add_epoch_totals(trainer, self._pending_epoch_totals)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pending_epoch_totals = {}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reseed(pl_module, _VALIDATION, 0)

    def _resume(self, trainer: Trainer, saved: dict[str, Any]) -> None:
        """Load the checkpoint for the first time, with its loaders, and lead Lightning to its batch."""
        attributes = self._attributes
        assert attributes is not None
        extras = saved[checkpoint_io.SECTION]
        attributes.load_state_dict(extras.get("attributes"))
        attributes.request_saved_loaders()
        attributes.restore()
        _load_checkpoint(trainer, saved, is_strict=False)  # A hook that is still to run may add layers.
        for optimizer in trainer.optimizers:
            optimizer_groups.ignore_repeated_groups(optimizer)
        _compat.restore_fit_progress(trainer, saved["loops"]["fit_loop"])

        def before_loading() -> None:
            # A hook of an earlier epoch may have set it.
            trainer.accumulate_grad_batches = extras.get("accumulate_grad_batches", trainer.accumulate_grad_batches)
            attributes.prepare_first_pass(extras["batch"])

        _compat.start_epoch_at(trainer, extras["batch"], before_loading)

    def _finish_resuming(self, trainer: Trainer, saved: dict[str, Any]) -> None:
        """Load the checkpoint for the last time, and find out whether this is the run that was saved."""
        assert self._attributes is not None
        extras = saved[checkpoint_io.SECTION]
        for optimizer in trainer.optimizers:
            optimizer_groups.stop_ignoring_repeated_groups(optimizer)
        self.inexact_because += self._attributes.restore(has_begun_pass=True)
        try:
            _load_checkpoint(trainer, saved, is_strict=not extras.get("attributes", {}).get("unsaved"))
        except _LOAD_ERRORS as error:
            self._raise_load_error(error)
        resume_state.restore_gradients(trainer.lightning_module, extras.get("gradients", {}))
        if "unaudited_calls" in extras:
            strategy_of(trainer).require_manual().load_state_dict(extras["unaudited_calls"])
        trainer.should_stop = extras.get("should_stop", False)
        self._pending_epoch_totals = extras["epoch_totals"]
        if self._check is not None and "check" in extras:
            self._refuse_or_note(self._check.why_results_differ(extras["check"]))
            if self._check.is_other_batch(extras["check"], self._batch):
                self.inexact_because.append("its next batch is not the one that was due")

    def _raise_load_error(self, error: Exception) -> NoReturn:
        if self._verify == "off" or is_out_of_memory(error):
            raise error
        raise ResumeError(f"its checkpoint does not load ({type(error).__name__}: {error})") from error

    def _refuse_or_note(self, difference: str | None) -> None:
        if difference is not None and self._verify == "refuse":
            raise ResumeError(difference)
        if difference is not None:
            self.inexact_because.append(difference)

    def _default_seed(self, trainer: Trainer) -> int:
        """Return the seed for a run that was given none. All ranks must call it."""
        from_torch = trainer.strategy.broadcast((torch.initial_seed() + self._seed_offset) % 2**32)
        seed: int = from_torch if self._saved is None else self._saved[checkpoint_io.SECTION]["seed"]
        return seed

    def _reseed(self, module: LightningModule, kind: int, number: int) -> None:
        """Seed the global generators for the epoch, update or validation with this number."""
        if self._seed is None:  # `validate` was called before any `fit`.
            return
        key = rng.key_of(self._seed, kind, number)
        rng.seed(key)
        if module.device.type == "cuda":
            torch.cuda.manual_seed(key)

    def _on_sigterm(self, signal_number: int, frame: object) -> None:
        self.received_sigterm = True

    def _clean_up(self, trainer: Trainer) -> None:
        """Put back the earlier SIGTERM handler, and let the trainer's later runs use their loaders as they are."""
        if self._previous_sigterm_handler is not None:
            signal.signal(signal.SIGTERM, self._previous_sigterm_handler)
            self._previous_sigterm_handler = None
        if self._attributes is not None:
            self._attributes.close()
        self._attributes = self._check = self._batch = None
        if isinstance(trainer.strategy, MicroBatchStrategy):
            trainer.strategy.resume_position = None


def _load_checkpoint(trainer: Trainer, checkpoint: dict[str, Any], is_strict: bool) -> None:
    """Load all of the checkpoint but the loops' counters. It is left unchanged, so it can be loaded again.

    Unless it `is_strict`, weights that the module has no place for are left out.
    """
    engine = strategy_of(trainer).require_engine()
    module = trainer.lightning_module
    extras = checkpoint[checkpoint_io.SECTION]

    try:
        _compat.restore_module_and_callbacks(trainer, checkpoint)
    except RuntimeError:
        if is_strict:
            raise
        fitting = resume_state.weights_that_fit(module, checkpoint["state_dict"])
        _compat.restore_module_and_callbacks(trainer, checkpoint | {"state_dict": fitting})
    optimizer_names = [type(optimizer).__name__ for optimizer in trainer.optimizers]
    if extras.get("optimizers", optimizer_names) == optimizer_names:
        _load_optimizers(trainer, checkpoint)

    resume_state.restore_module_state(module, engine.state_ranks, extras["module"])
    engine.units_seen = extras["units_seen"]
    engine.guard.skipped, engine.guard.skipped_in_a_row = extras["skipped"]
    engine.planner.restore_unaudited_updates(extras.get("unaudited", {}))
    _compat.restore_callback_metrics(trainer, extras["logged"])


def _load_optimizers(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    module = trainer.lightning_module
    extras = checkpoint[checkpoint_io.SECTION]
    for optimizer, groups in zip(trainer.optimizers, extras.get("groups", ()), strict=False):
        optimizer_groups.restore_parameter_groups(module, optimizer, groups)
    for config, state in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
        optimizer_groups.restore_schedule_functions(config.scheduler, state)
    # A scheduler removes entries from the dict that it is given, and goes on using the lists in it.
    scheduler_states = copy.deepcopy(checkpoint["lr_schedulers"])
    _compat.restore_optimizers_and_schedulers(trainer, checkpoint | {"lr_schedulers": scheduler_states})
