"""Holds the uses of Lightning's private or undocumented names. Each has a case in tests/trainer/test_compat*.py."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.utilities.combined_loader import _shutdown_workers_and_reset_iterator
from lightning.pytorch.utilities.model_helpers import is_overridden as is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from isobatch.patching import replaced

LIGHTNING_COLLECTIVE_HELPERS = frozenset({"_all_gather_ddp_if_available", "_sync_ddp_if_available", "_sync_ddp"})
"""The functions that stand between a strategy's collectives and `torch.distributed`."""

# Modules and loaders


def attached_trainer(module: LightningModule) -> Trainer | None:
    """Return the module's trainer, or None where `module.trainer` would raise an error."""
    return module._trainer


def clear_current_hook(module: LightningModule) -> None:
    """Make the module forget which hook is running, which Lightning does not do when a hook raises."""
    module._current_fx_name = None


def run_before_batch_transfer(module: LightningModule, batch: Any) -> Any:
    """Pass the batch through the `on_before_batch_transfer` of the data module or module, and return the result."""
    return module._on_before_batch_transfer(batch)


def takes_batch_idx(step: Callable[..., Any]) -> bool:
    """Return whether Lightning would pass `batch_idx` to this `training_step`."""
    return is_param_in_hook_signature(step, "batch_idx", min_args=2)


def takes_dataloader_iter(step: Callable[..., Any]) -> bool:
    """Return whether Lightning would pass this step the loader's iterator instead of a batch."""
    return is_param_in_hook_signature(step, "dataloader_iter", explicit=True)


def set_sampler_epoch(loader: object, epoch: int) -> None:
    """Call `set_epoch` on the samplers on which Lightning calls it when an epoch starts."""
    _set_sampler_epoch(loader, epoch)


class LoaderWrapper(ABC):
    """Lets Lightning stop the persistent workers of the loaders behind a wrapper.

    When a stage ends, Lightning stops the workers of a loader's `_iterator`, and then sets that to None.
    """

    @abstractmethod
    def wrapped_loaders(self) -> list[Any]:
        """Return the loaders that may have workers."""

    @property
    def _iterator(self) -> None:
        return None

    @_iterator.setter
    def _iterator(self, value: None) -> None:
        for loader in self.wrapped_loaders():
            _shutdown_workers_and_reset_iterator(loader)


def cycles_shorter_loaders(trainer: Any) -> bool:
    """Return whether a training loader that ends before the others starts again within the epoch."""
    return bool(trainer.fit_loop._combined_loader._mode == "max_size_cycle")


def epoch_length(trainer: Any) -> float:
    """Return the training loaders' own batches in an epoch, or infinity. It is known before their first pass begins."""
    combined = trainer.fit_loop._combined_loader
    if combined is None or not combined.limits:
        return math.inf
    length: float = min(combined.limits) if combined._mode == "min_size" else max(combined.limits)
    return length


# The trainer


def change_strategy_class(strategy: object, subclass: type) -> None:
    """Make a strategy an instance of a subclass in place, so that the trainer and its launcher go on using it."""
    strategy.__class__ = subclass


def disable_distributed_sampler(trainer: Trainer) -> None:
    """Stop a trainer that already exists from giving loaders a `DistributedSampler`."""
    trainer._accelerator_connector.use_distributed_sampler = False


def disable_signal_handlers(trainer: Any) -> None:
    """Stop this trainer from installing its handlers for SIGTERM and for Slurm's requeue signal."""
    trainer._signal_connector.register_signal_handlers = lambda: None


def batches_processed(trainer: Any) -> int:
    """Return the training batches of all epochs so far. In `on_train_batch_end`, the present one is counted."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def batches_completed(trainer: Trainer) -> int:
    """Return the training batches of all epochs whose `on_train_batch_end` has run."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.completed


def batches_completed_in_epoch(trainer: Trainer) -> int:
    """Return the training batches of this epoch whose `on_train_batch_end` has run."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.completed


def has_started_an_epoch(trainer: Any) -> bool:
    """Return whether the hooks that start an epoch have run, in this run or in the one that it continues."""
    return bool(trainer.fit_loop.epoch_progress.total.started > 0)


def accumulation_before_averaging(trainer: Any) -> int | None:
    """Return the `accumulate_grad_batches` that weight averaging has set aside for its last epoch, if this is that."""
    if trainer.fit_loop._skip_backward:
        for callback in trainer.callbacks:
            if isinstance(callback, StochasticWeightAveraging):
                return callback._accumulate_grad_batches
    return None


# Checkpoints


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return the dict that `trainer.save_checkpoint` would write."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def restore_module_and_callbacks(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Load the state of the data module, the module, the callbacks and the precision plugin, in that order."""
    connector = trainer._checkpoint_connector
    with replaced(connector, "_loaded_checkpoint", checkpoint):
        connector.restore_datamodule()
        connector.restore_model()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()


def restore_optimizers_and_schedulers(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Load the state of the optimizers and of their schedulers."""
    connector = trainer._checkpoint_connector
    with replaced(connector, "_loaded_checkpoint", checkpoint):
        connector.restore_optimizers_and_schedulers()


def restore_callback_metrics(trainer: Trainer, metrics: dict[str, Tensor]) -> None:
    """Add the values to `trainer.callback_metrics`."""
    trainer._logger_connector._callback_metrics.update(metrics)


def forget_training_loader(trainer: Any, unwrap: Callable[[Any], Any]) -> None:
    """Make `fit` ask for its training loader again, if it has done so already.

    Lightning has put the strategy's loaders into a user's `CombinedLoader`, so `unwrap` gives back each original.
    """
    loop = trainer.fit_loop
    combined = loop._combined_loader
    if combined is None:
        return
    if loop._data_fetcher is not None:
        loop._data_fetcher.teardown()
    combined.flattened = [unwrap(loader) for loader in combined.flattened]
    loop._combined_loader = loop._data_fetcher = None


def current_loaders(trainer: Any, training: bool) -> list[Any]:
    """Return the training or the validation loaders of `fit`, or none if it has not asked for them yet."""
    combined = _loop_of(trainer, training)._combined_loader
    return [] if combined is None else list(combined.flattened)


def intercept_loader_requests(trainer: Any, request: Callable[[bool, Callable[[], None]], None]) -> Callable[[], None]:
    """Have `fit` call `request(training, proceed)` when it asks for new loaders, and return what undoes that."""

    def intercept(training: bool) -> None:
        loop = _loop_of(trainer, training)
        setup_data = loop.setup_data

        def intercepted() -> None:
            is_due = loop._should_reload_train_dl if training else loop._should_reload_val_dl
            if is_due or loop._combined_loader is None:
                request(training, setup_data)

        loop.setup_data = intercepted

    def undo() -> None:
        for training in (True, False):
            vars(_loop_of(trainer, training)).pop("setup_data", None)

    intercept(training=True)
    intercept(training=False)
    return undo


def request_loaders(trainer: Any, training: bool) -> None:
    """Have `fit` ask for its training or its validation loaders now."""
    loop = _loop_of(trainer, training)
    loop._combined_loader = None
    if not training:
        trainer.validating = True
    loop.setup_data()
    trainer.training = True


def _loop_of(trainer: Any, training: bool) -> Any:
    return trainer.fit_loop if training else trainer.fit_loop.epoch_loop.val_loop


def restore_fit_progress(trainer: Any, state: dict[str, Any]) -> None:
    """Set the counters of epochs and updates to what `trainer.fit_loop.state_dict()` gave.

    Lightning's own way to restart in mid-epoch would skip the hooks that start an epoch.
    """
    loop = trainer.fit_loop
    loop.load_state_dict(state)
    # The fit loop's own setter would keep it true under `max_steps`, and then an epoch's last batch could be skipped.
    _Loop.restarting.fset(loop, False)  # type: ignore[attr-defined]
    for tracker in (loop.epoch_progress.total, loop.epoch_progress.current, loop.epoch_loop.batch_progress.total):
        _set_progress(tracker, tracker.completed)


def start_epoch_at(trainer: Any, batch: int, before_loading: Callable[[], None]) -> None:
    """Make the next epoch count its batches from `batch`, and begin a new pass over its loaders.

    `before_loading` is called between the hooks that start the epoch and that pass.
    """
    loop = trainer.fit_loop
    callbacks = trainer.callbacks
    reset = loop.epoch_loop.reset

    def reset_once() -> None:
        reset()
        if trainer.callbacks is callbacks:  # A learning-rate finder runs epochs of its own, with other callbacks.
            del loop.epoch_loop.reset
            _set_progress(loop.epoch_loop.batch_progress.current, batch)
            before_loading()
            if not will_begin_pass(trainer):
                iter(loop._data_fetcher)

    loop.epoch_loop.reset = reset_once


def will_begin_pass(trainer: Any) -> bool:
    """Return whether the epoch that is starting begins a pass by itself. Before 2.5.3, a resumed one does too."""
    loop = trainer.fit_loop
    return trainer.current_epoch > 0 and not loop.epoch_loop.restarting and not getattr(loop, "is_resuming", False)


def _set_progress(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count


def epoch_totals(trainer: Any) -> dict[str, tuple[Tensor, Tensor | None]]:
    """Return the running total of each `self.log(..., on_epoch=True)` in training, and its weight if it is a mean."""
    totals = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        if result.is_tensor and result.meta.on_epoch and not result.has_reset:
            totals[key] = (result.value, getattr(result, "cumulated_batch_size", None))
    return totals


def add_epoch_totals(trainer: Any, saved: dict[str, Any]) -> None:
    """Add what `epoch_totals` returned to the running totals, and remove from `saved` the entries that were added.

    Lightning makes a running total when its name is first logged, so the other entries must wait for a later call.
    """
    results = trainer.fit_loop.epoch_loop._results
    for key in saved.keys() & results.keys():
        result = results[key]
        value, weight = saved.pop(key)
        value = value.to(result.value.device)
        if result.meta.is_mean_reduction:
            result.value = result.value + value
            result.cumulated_batch_size = result.cumulated_batch_size + weight.to(value.device)
        elif not result.meta.is_sum_reduction:
            result.value = result.meta.reduce_fx(result.value, value)
        elif trainer.is_global_zero:
            result.value = result.value + value
