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

_SUMMED_ELEMENTS = 1024
_ESSENTIAL_KEYS = frozenset({"state_dict", "epoch", "global_step", "pytorch-lightning_version"})

_updates_by_fingerprint: dict[object, int] = {}
"""By this, weights that a script loads for its test are known again."""


class WeightsRecorder(Callback):
    """Copies the weights in each validation and test, after each epoch if there are no validations, and at the end.

    It must come after the callback that reports what a module has logged, and before the script's own.
    """

    def on_validation_batch_start(
        self, trainer: Any, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == dataloader_idx == 0 and not trainer.sanity_checking:
            _record(trainer)

    on_test_batch_start = on_validation_batch_start

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        weights = value_weights.latest()
        if weights is not None and not trainer.sanity_checking:
            weights.logged_values = {
                value for _, value in connection.numbers(connection.plain(trainer.callback_metrics))
            }

    on_test_end = on_validation_end

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, *batch: Any) -> None:
        value_weights.hold(None)

    def on_train_epoch_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            _record(trainer)

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        """Keep the last weights if none are known to have given the value, as when that is a training loss."""
        if not trainer.all_gather_object(value_weights.latest() is not None)[0]:
            _record(trainer)
        weights = value_weights.latest()
        if weights is not None and connection.call_trial("lacks_weights").get("answer"):
            value_weights.save(weights, value=None)

    def teardown(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        weights = value_weights.latest()
        if weights is not None:
            weights.is_current = False


def _record(trainer: Any) -> None:
    """Copy the weights as they are now. All ranks call the hooks that make a checkpoint, as they do in Lightning."""
    value_weights.hold(None)
    try:
        checkpoint = _compat.weights_checkpoint(trainer)
    except Exception:  # The module's `on_save_checkpoint` may expect the optimizers' state.
        checkpoint = {"state_dict": trainer.lightning_module.state_dict(), "epoch": trainer.current_epoch}
        checkpoint |= {"global_step": trainer.global_step, "pytorch-lightning_version": lightning.__version__}
    if not trainer.is_global_zero:
        return
    fingerprint = _move_to_host(checkpoint.get("state_dict", {}))
    if trainer.state.fn == "fit":
        _updates_by_fingerprint[fingerprint] = trainer.global_step
    update = _updates_by_fingerprint.get(fingerprint)
    if update is not None:
        checkpoint["global_step"] = update
    value_weights.hold(value_weights.Weights(functools.partial(_write, checkpoint), update))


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


def _move_to_host(state: dict[str, Any]) -> int:
    """Replace each tensor with a copy on the host, and return a number that tells these weights from others."""
    copies: dict[object, torch.Tensor] = {}
    sums = []
    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
            continue
        is_dense = tensor.layout == torch.strided and not tensor.is_quantized
        place = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if is_dense else name
        if place not in copies:  # Tied weights stay one tensor.
            with torch.inference_mode(False):
                copies[place] = tensor.detach().to("cpu", copy=True)
        state[name] = copies[place]
        if is_dense and tensor.is_floating_point():
            sample = copies[place].flatten()[:: tensor.numel() // _SUMMED_ELEMENTS + 1]
            sums.append(float(sample.double().sum()))
    return hash(tuple(sums))
