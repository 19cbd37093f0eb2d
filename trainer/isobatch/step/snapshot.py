"""Undoes what forward passes did to a module, so that they can be run again or leave no trace."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torchmetrics import Metric

from isobatch import _compat

_BUILT_IN_ATTRIBUTES = frozenset(vars(nn.Module()))
"""The attributes that every `nn.Module` has, such as its dicts of hooks."""


class Snapshot:
    """Saves the state that a step commonly changes, and restores it any number of times.

    That is the buffers and torchmetrics of `layers`, and the lists, dicts and generators that are attributes of the
    root module. A list loses only what was appended to it, and a dict only its new keys. With `include_weights`, the
    parameters are saved too, on the host, and so is each layer's training mode.
    """

    def __init__(self, root: nn.Module, layers: Iterable[nn.Module], include_weights: bool = False) -> None:
        self._undo_actions: list[Callable[[], Any]] = []
        self._saved_buffers: list[tuple[Tensor, Tensor]] = []
        for layer in layers:
            if isinstance(layer, Metric):
                self._save_attributes(vars(layer))
            buffers = _compat.buffer_dict(layer)
            if buffers:
                self._saved_buffers += self._save_attributes(buffers)
            if include_weights:
                self._undo_actions.append(partial(setattr, layer, "training", layer.training))
        self._save_collections(root)
        if include_weights:
            for parameter in root.parameters():
                if not nn.parameter.is_lazy(parameter):
                    self._save_tensor(parameter, torch.device("cpu"))

    def restore(self) -> None:
        """Restore everything that was saved."""
        for undo in self._undo_actions:
            undo()

    def restore_buffers(self) -> None:
        """Restore only the buffers. After a skipped update, running statistics would otherwise stay NaN for good."""
        for buffer, saved in self._saved_buffers:
            _restore_tensor(buffer, saved)

    def _save_collections(self, root: nn.Module) -> None:
        """Save the module's own lists, dicts and generators, and the lists and generators in those dicts."""
        for name, attribute in vars(root).items():
            if isinstance(attribute, dict):
                if name not in _BUILT_IN_ATTRIBUTES:
                    self._undo_actions.append(partial(_drop_new_keys, attribute, set(attribute)))
                values: Iterable[Any] = attribute.values()
            else:
                values = [attribute]
            for value in values:
                if isinstance(value, list):
                    self._save_length(value)
                elif type(value) is torch.Generator:
                    self._undo_actions.append(partial(value.set_state, value.get_state()))

    def _save_attributes(self, attributes: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
        """Save which object each name refers to, and its contents. Return each tensor with its saved copy."""
        self._undo_actions.append(partial(attributes.update, dict(attributes)))
        saved_tensors = []
        for value in attributes.values():
            if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                saved = self._save_tensor(value, value.device)
                saved_tensors.append((value, saved))
            elif isinstance(value, list):
                self._save_length(value)
        return saved_tensors

    def _save_length(self, items: list[Any]) -> None:
        appended_later = slice(len(items), None)
        self._undo_actions.append(partial(items.__delitem__, appended_later))

    def _save_tensor(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Save a copy of the tensor's contents on `device`, and return that copy."""
        saved = tensor.detach().to(device, copy=True)
        self._undo_actions.append(partial(_restore_tensor, tensor, saved))
        return saved


@contextmanager
def preserve_state(root: nn.Module) -> Iterator[Snapshot]:
    """Restore the module's state, its gradients and the random number generators after the block.

    The block starts with no gradients, and is given the snapshot so that it can go back to the start itself.
    """
    snapshot = Snapshot(root, root.modules(), include_weights=True)
    gradients = [(parameter, parameter.grad) for parameter in root.parameters()]
    root.zero_grad()
    try:
        with isolated_rng():
            yield snapshot
    finally:
        snapshot.restore()
        for parameter, gradient in gradients:
            parameter.grad = gradient


@contextmanager
def isolated_rng() -> Iterator[None]:
    """Restore the global random number generators after the block, including CUDA's if it is in use.

    Lightning's `isolate_rng` does the work, but by itself it restores nothing when the block raises.
    """
    isolation = isolate_rng(include_cuda=torch.cuda.is_initialized())
    isolation.__enter__()
    try:
        yield
    finally:
        isolation.__exit__(None, None, None)


def _drop_new_keys(items: dict[Any, Any], old_keys: set[Any]) -> None:
    for key in items.keys() - old_keys:
        del items[key]


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    # An expanded buffer, such as position ids, cannot be written to, so write only to a tensor that has changed.
    if tensor.is_sparse or not torch.equal(tensor.to(saved.device), saved):
        with torch.inference_mode():
            tensor.copy_(saved)
