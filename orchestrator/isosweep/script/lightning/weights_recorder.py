"""Holds the callback that copies the weights of each evaluation, for `value_weights`."""

from __future__ import annotations

import functools
import pickle
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch import Callback, LightningModule

from isosweep import _compat
from isosweep.script import connection, value_weights
from isosweep.script.weight_copies import move_to_host, sum_sample, updates_by_fingerprint

_WATCHED_LAYERS = 16
_ESSENTIAL_KEYS = frozenset({"state_dict", "epoch", "global_step", "pytorch-lightning_version"})

_swap_hooks: list[Any] = []


class WeightsRecorder(Callback):
    """Copies the weights in each validation and test, after each epoch if there are no validations, and at the end.

    It must come after the callback that reports what a module has logged, and before the script's own.
    """

    _earlier_metrics: tuple[Any, ...] = ()
    """What had been logged before the present evaluation, and so is not known to come from its weights."""

    def on_validation_batch_start(
        self, trainer: Any, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == dataloader_idx == 0 and not trainer.sanity_checking:
            self._earlier_metrics = tuple(trainer.callback_metrics.values())
            _record(trainer)
            _watch_for_swap(trainer, pl_module)

    def on_validation_batch_end(self, trainer: Any, pl_module: LightningModule, *batch: Any, **named: Any) -> None:
        while _swap_hooks:
            _swap_hooks.pop().remove()

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_exception = on_validation_batch_end

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        weights = value_weights.latest
        if weights is not None and not trainer.sanity_checking:
            earlier = set(map(id, self._earlier_metrics))
            logged = {name: value for name, value in trainer.callback_metrics.items() if id(value) not in earlier}
            weights.logged_values = {value for _, value in connection.numbers(connection.plain(logged))}

    on_test_end = on_validation_end

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, *batch: Any) -> None:
        value_weights.latest = None

    def on_train_epoch_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            _record(trainer)

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        """Keep the last weights if none are known to have given the value, as when that is a training loss."""
        if not trainer.all_gather_object(value_weights.latest is not None)[0]:
            _record(trainer)
        weights = value_weights.latest
        if weights is not None and connection.call_trial("lacks_weights").get("answer"):
            value_weights.save(weights, value=None, gave_value=False)

    def teardown(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        if value_weights.latest is not None:
            value_weights.latest.is_current = False


def _record(trainer: Any) -> None:
    """Copy the weights as they are now. All ranks call the hooks that make a checkpoint, as they do in Lightning."""
    value_weights.latest = None
    try:
        checkpoint = _compat.weights_checkpoint(trainer)
    except Exception:  # The module's `on_save_checkpoint` may expect the optimizers' state.
        checkpoint = {"state_dict": trainer.lightning_module.state_dict(), "epoch": trainer.current_epoch}
        checkpoint |= {"global_step": trainer.global_step, "pytorch-lightning_version": lightning.__version__}
    if not trainer.is_global_zero:
        return
    fingerprint = move_to_host(checkpoint.get("state_dict", {}))
    if trainer.state.fn == "fit":
        updates_by_fingerprint[fingerprint] = trainer.global_step
    update = updates_by_fingerprint.get(fingerprint)
    if update is not None:
        checkpoint["global_step"] = update
    value_weights.latest = value_weights.Weights(functools.partial(_write, checkpoint), update)


def _watch_for_swap(trainer: Any, module: LightningModule) -> None:
    """Copy the weights again if they have changed by the time a layer runs. A step may swap in an average itself."""
    layers = [layer for layer in module.modules() if next(layer.parameters(recurse=False), None) is not None]
    layers = [layer for layer in layers if not isinstance(layer, torch.jit.ScriptModule)]
    watched = layers[:: len(layers) // _WATCHED_LAYERS + 1]
    sums_before = _sum_first_weights(watched)
    has_looked = False

    def look(*_: Any) -> None:
        nonlocal has_looked
        if not has_looked:
            has_looked = True
            with _compat.unobserved():
                if _sum_first_weights(watched) != sums_before:
                    _record(trainer)

    uncompiled_look = torch.compiler.disable(look)
    _swap_hooks.extend(layer.register_forward_pre_hook(uncompiled_look) for layer in layers)


def _sum_first_weights(layers: list[torch.nn.Module]) -> list[str]:
    """Return the sum of a sample of each layer's first weight, as text, in which a NaN equals itself."""
    weights = [next(layer.parameters(recurse=False)) for layer in layers]
    return [f"{sum_sample(weight):.6e}" for weight in weights if not torch.nn.parameter.is_lazy(weight)]


def _write(checkpoint: dict[str, Any], path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(checkpoint, file)
    except RuntimeError as error:  # torch reports a failed write as a wrong position in its archive.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    except (pickle.PicklingError, AttributeError, TypeError):  # A hyperparameter may be a function or a lock.
        if checkpoint.keys() <= _ESSENTIAL_KEYS:
            raise
        _write({key: value for key, value in checkpoint.items() if key in _ESSENTIAL_KEYS}, path)
