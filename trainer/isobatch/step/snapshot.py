"""Undoing what forward passes did to a module, so that they can be run again or left unseen."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torchmetrics import Metric

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class Snapshot:
    """Buffers, torchmetrics, and the lists, dicts and generators that are attributes of the root module."""

    def __init__(self, root: nn.Module, layers: Iterable[nn.Module], weights: bool = False) -> None:
        self._undo: list[Callable[[], Any]] = []
        self._buffers: list[tuple[Tensor, Tensor]] = []
        for module in layers:
            if isinstance(module, Metric):
                self._keep_slots(vars(module))
            if module._buffers:
                self._buffers += self._keep_slots(module._buffers)
            if weights:
                self._undo.append(partial(setattr, module, "training", module.training))
        for name, value in vars(root).items():
            if isinstance(value, dict) and name not in _MODULE_ATTRIBUTES:
                self._undo.append(partial(_drop_new_keys, value, set(value)))
            for item in value.values() if isinstance(value, dict) else [value]:
                if isinstance(item, list):
                    self._keep_length(item)
                elif type(item) is torch.Generator:
                    self._undo.append(partial(item.set_state, item.get_state()))
        for parameter in root.parameters() if weights else ():
            if not nn.parameter.is_lazy(parameter):
                self._keep_contents(parameter, torch.device("cpu"))

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def restore_buffers(self) -> None:
        """Undo a skipped update's running statistics, which would otherwise hold its NaN for good."""
        for tensor, saved in self._buffers:
            _put_back(tensor, saved)

    def _keep_slots(self, slots: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
        self._undo.append(partial(slots.update, dict(slots)))
        kept = []
        for value in slots.values():
            if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                kept.append((value, self._keep_contents(value, value.device)))
            elif isinstance(value, list):
                self._keep_length(value)
        return kept

    def _keep_length(self, items: list[Any]) -> None:
        self._undo.append(partial(items.__delitem__, slice(len(items), None)))

    def _keep_contents(self, tensor: Tensor, device: torch.device) -> Tensor:
        saved = tensor.detach().to(device, copy=True)
        self._undo.append(partial(_put_back, tensor, saved))
        return saved


def _drop_new_keys(items: dict[Any, Any], known: set[Any]) -> None:
    for key in items.keys() - known:
        del items[key]


def _put_back(tensor: Tensor, saved: Tensor) -> None:
    # An expanded buffer, such as position ids, refuses to be written to, so only what changed is.
    if tensor.is_sparse or not torch.equal(tensor.to(saved.device), saved):
        with torch.inference_mode():
            tensor.copy_(saved)


@contextmanager
def isolated_rng() -> Iterator[None]:
    """Lightning's `isolate_rng`, which by itself restores nothing when the block raises."""
    isolation = isolate_rng(include_cuda=torch.cuda.is_initialized())
    isolation.__enter__()
    try:
        yield
    finally:
        isolation.__exit__(None, None, None)


@contextmanager
def preserve_state(root: nn.Module) -> Iterator[Snapshot]:
    """Leave no trace of the block in the module's state, its gradients or the random number generators."""
    snapshot = Snapshot(root, root.modules(), weights=True)
    gradients = [(parameter, parameter.grad) for parameter in root.parameters()]
    root.zero_grad()
    try:
        with isolated_rng():
            yield snapshot
    finally:
        snapshot.restore()
        for parameter, gradient in gradients:
            parameter.grad = gradient


own_randomness = isolated_rng  # OLD NAME
