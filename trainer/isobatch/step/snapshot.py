"""Notices what forward passes did to a module, and undoes it, so that they can be run again or leave no trace."""

import argparse
import copy
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from operator import is_
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler
from torchmetrics import Metric

from isobatch import _compat

_BUILT_IN_ATTRIBUTES = frozenset(vars(nn.Module()))
"""The attributes that every `nn.Module` has, such as its dicts of hooks."""
_PLAIN_VALUES = frozenset({bool, int, float, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_INFRASTRUCTURE = frozenset({"isobatch", "isosweep", "lightning", "tensorboard", "torch", "tqdm", "wandb"})
"""Objects of these packages, and of the standard library, are no part of a model's state and are never set back."""
_MAX_DEPTH = 4
_MAX_ITEMS_ENTERED = 200
_MAX_ITEMS_COPIED = 5000
_MAX_ELEMENTS_COPIED = 2**18


@dataclass
class _SavedTensor:
    """Holds what is needed to tell whether a tensor has changed, and its contents if it has been copied."""

    path: str
    tensor: Tensor
    alias: Tensor
    """Shares the memory that the tensor had, in case its `data` is replaced."""
    version: int
    requires_grad: bool
    contents: Tensor | None = None
    is_written: bool = False

    def has_changed(self, by_value: bool) -> bool:
        tensor = self.tensor
        if self.is_written or _compat.tensor_version(tensor) != self.version or not self._has_same_memory():
            return True
        return by_value and not self._has_same_contents()

    def restore(self) -> None:
        if not self._has_same_memory():
            self.tensor.data = self.alias
        # An expanded buffer, such as position ids, cannot be written to, so write only to a tensor that has changed.
        if self.contents is not None and not self._has_same_contents():
            with torch.inference_mode(self.tensor.is_inference()), torch.no_grad():
                self.alias.copy_(self.contents)
        if self.tensor.is_leaf and self.tensor.requires_grad != self.requires_grad:
            self.tensor.requires_grad_(self.requires_grad)
        self.version = _compat.tensor_version(self.tensor)
        self.is_written = False

    def _has_same_memory(self) -> bool:
        return self.tensor.data_ptr() == self.alias.data_ptr()

    def _has_same_contents(self) -> bool:
        if self.contents is None:
            return True
        present = self.tensor.detach().to(self.contents.device)
        if torch.equal(present, self.contents):
            return True
        return present.is_floating_point() and torch.allclose(present, self.contents, 0, 0, equal_nan=True)


class Snapshot:
    """Saves the state that a step may change, says what it did change, and restores it any number of times.

    That is the parameters, buffers and attributes of `layers`, and the containers, plain objects, arrays and generators
    in those attributes and in `others`, four levels deep. Both mappings are by a name that messages can show.

    Copying every parameter would take too much memory, so only those in `copied` are, on the host. A change in place
    to any other is noticed, but can be undone only if `before_write` was called.
    """

    def __init__(
        self, layers: Mapping[str, nn.Module], copied: Sequence[Tensor] = (), others: Mapping[str, Any] | None = None
    ) -> None:
        self.has_iterator = False
        """Whether the state holds an iterator, which cannot be set back once the step has advanced it."""
        self._dicts: list[tuple[str, dict[Any, Any], dict[Any, Any]]] = []
        self._others: list[tuple[str, Callable[[], Any], Callable[[Any], object], Any]] = []
        """Each other thing's path, the functions that read and set its state, and the saved state."""
        self._tensors: dict[int, _SavedTensor] = {}
        self._buffers: list[_SavedTensor] = []
        self._by_address: dict[int, _SavedTensor] | None = None
        self._seen = set(map(id, layers.values()))
        self._metric_paths = tuple(f"{name}." for name, layer in layers.items() if isinstance(layer, Metric))
        for name, layer in layers.items():
            self._save_layer(f"{name}." if name else "", layer, depth=0)
        for name, value in (others or {}).items():
            self._save(name, value, depth=0)
        for tensor in copied:
            if id(tensor) in self._tensors:
                self._tensors[id(tensor)].contents = tensor.detach().to("cpu", copy=True)

    def before_write(self, tensor: Tensor) -> None:
        """Call this before a tensor is written in place. If it is a view of a saved one, that is copied first."""
        if self._by_address is None:
            self._by_address = {_address(saved.alias): saved for saved in self._tensors.values() if saved.alias.numel()}
        saved = self._by_address.get(_address(tensor)) if _is_plain(tensor) else None
        if saved is not None:
            saved.is_written = True
            if saved.contents is None:
                saved.contents = saved.alias.to("cpu", copy=True)

    def changes(self, by_value: bool = False, with_metrics: bool = False) -> dict[str, Any]:
        """Return the present value of everything that has changed, by its path.

        Only `by_value` finds a write through `tensor.data`, but it makes the host wait for the device.
        """
        changes = {}
        for prefix, items, saved in self._dicts:
            if len(items) != len(saved) or not all(map(is_, items.values(), saved.values())):
                for key in items.keys() | saved.keys():
                    if not _is_same_item(items.get(key), saved.get(key)):
                        changes[f"{prefix}{key}"] = items.get(key)
        for path, read, _, state in self._others:
            present = read()
            if not _is_same_item(present, state):
                changes[path] = present
        for saved_tensor in self._tensors.values():
            if saved_tensor.has_changed(by_value):
                changes[saved_tensor.path] = saved_tensor.tensor
        if with_metrics:
            return changes
        return {path: value for path, value in changes.items() if not path.startswith(self._metric_paths)}

    def written_tensors(self) -> list[str]:
        """Return the paths of the tensors that have been written in place. Torchmetrics are left out."""
        paths = (saved.path for saved in self._tensors.values() if saved.has_changed(by_value=True))
        return [path for path in paths if not path.startswith(self._metric_paths)]

    def changed_parameters(self) -> dict[str, Tensor]:
        """Return the parameters that have been changed, by their paths."""
        parameters = (saved for saved in self._tensors.values() if isinstance(saved.tensor, nn.Parameter))
        return {saved.path: saved.tensor for saved in parameters if saved.has_changed(by_value=True)}

    def is_outdated(self) -> bool:
        """Return whether anything has changed, counting which tensors require a gradient."""
        flags_differ = any(saved.tensor.requires_grad != saved.requires_grad for saved in self._tensors.values())
        return flags_differ or bool(self.changes())

    def restore(self) -> None:
        """Restore everything that was saved."""
        for _, items, saved in self._dicts:
            for key in items.keys() - saved.keys():
                del items[key]
            for key, value in saved.items():
                if key not in items or items[key] is not value:
                    items[key] = value
        for _, read, write, state in self._others:
            if not _is_same_item(read(), state):
                write(state)
        for saved_tensor in self._tensors.values():
            saved_tensor.restore()

    def restore_buffers(self) -> None:
        """Restore only the buffers. After a skipped update, running statistics would otherwise stay NaN for good."""
        for saved in self._buffers:
            saved.restore()

    def _save_layer(self, prefix: str, layer: nn.Module, depth: int) -> None:
        parameters = _compat.parameter_dict(layer)
        buffers = _compat.buffer_dict(layer)
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            return  # Its first call sets it up, and that cannot be undone.
        for name, parameter in parameters.items():
            if parameter is not None:
                self._save_tensor(prefix + name, parameter, is_copied=False)
        if buffers:
            self._dicts.append((prefix, buffers, dict(buffers)))
            for name, buffer in buffers.items():
                if buffer is not None and (saved := self._save_tensor(prefix + name, buffer, is_copied=True)):
                    self._buffers.append(saved)
        attributes = vars(layer)
        self._dicts.append((prefix, attributes, dict(attributes)))
        for name in attributes.keys() - _BUILT_IN_ATTRIBUTES:
            value = attributes[name]
            if type(value) not in _PLAIN_VALUES:
                self._save(prefix + name, value, depth)

    def _save(self, path: str, value: Any, depth: int) -> None:
        """Save an attribute's contents, and those of whatever it holds."""
        if type(value) in _PLAIN_VALUES or id(value) in self._seen or depth > _MAX_DEPTH:
            return
        if isinstance(value, Tensor):
            if not isinstance(value, nn.Parameter):
                self._save_tensor(path, value, is_copied=value.numel() <= _MAX_ELEMENTS_COPIED)
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):  # It is not registered, as when it is kept in a list.
            for name, layer in value.named_modules(prefix=path):
                self._save_layer(f"{name}.", layer, depth + 1)
        elif isinstance(value, dict):
            self._save_dict(path, value, depth)
        elif isinstance(value, list | tuple | deque | set):
            self._save_sequence(path, value, depth)
        elif accessors := _state_accessors(value):
            read, write = accessors
            self._others.append((path, read, write, read()))
        elif isinstance(value, Iterator) and not hasattr(value, "write"):
            self.has_iterator = True
        elif is_plain_object(value):
            self._save_dict(path, vars(value), depth)

    def _save_dict(self, path: str, items: dict[Any, Any], depth: int) -> None:
        if len(items) > _MAX_ITEMS_COPIED:
            self._others.append((path, items.__len__, partial(_truncate_dict, items), len(items)))
            return
        self._dicts.append((f"{path}.", items, dict(items)))
        if len(items) <= _MAX_ITEMS_ENTERED:
            for key, item in items.items():
                if type(item) not in _PLAIN_VALUES:
                    self._save(f"{path}.{key}", item, depth + 1)

    def _save_sequence(self, path: str, items: Any, depth: int) -> None:
        if isinstance(items, list) and len(items) > _MAX_ITEMS_COPIED:
            self._others.append(
                (path, items.__len__, lambda length: items.__delitem__(slice(length, None)), len(items))
            )
        elif not isinstance(items, tuple):
            self._others.append((path, partial(list, items), partial(_refill, items), list(items)))
        if len(items) <= _MAX_ITEMS_ENTERED:
            for index, item in enumerate(items):
                if isinstance(item, Tensor):  # These are often collected outputs, which would be dear to copy.
                    if not isinstance(item, nn.Parameter):
                        self._save_tensor(f"{path}.{index}", item, is_copied=False)
                elif type(item) not in _PLAIN_VALUES:
                    self._save(f"{path}.{index}", item, depth + 1)

    def _save_tensor(self, path: str, tensor: Tensor, is_copied: bool) -> _SavedTensor | None:
        if id(tensor) in self._tensors or not _is_plain(tensor):
            return None
        alias = tensor.detach()
        saved = _SavedTensor(path, tensor, alias, _compat.tensor_version(tensor), tensor.requires_grad)
        if is_copied:
            saved.contents = alias.clone()
        self._tensors[id(tensor)] = saved
        return saved


def copy_changes(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `Snapshot.changes` gave, in a form that restoring the snapshot leaves as it is."""
    return {path: value.detach().clone() if isinstance(value, Tensor) else value for path, value in changes.items()}


@contextmanager
def preserve_state(snapshot: Snapshot, parameters: Iterable[Tensor]) -> Iterator[Snapshot]:
    """Restore the snapshot, the gradients and the random generators after a block, which starts with no gradients."""
    gradients = [(parameter, parameter.grad) for parameter in parameters]
    for parameter, _ in gradients:
        parameter.grad = None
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


def _state_accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """Return the functions that read and set the state of a small array or of a generator."""
    if isinstance(value, np.ndarray) and value.size <= _MAX_ELEMENTS_COPIED and value.flags.writeable:
        return value.copy, partial(np.copyto, value)
    if isinstance(value, torch.Generator):
        return lambda: value.get_state().numpy(), lambda state: value.set_state(torch.from_numpy(state))
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: copy.deepcopy(bits.state), partial(setattr, bits, "state")
    if isinstance(value, np.random.RandomState):
        return value.get_state, value.set_state
    if type(value) is random.Random:
        return value.getstate, value.setstate
    return None


def is_plain_object(value: Any) -> bool:
    """Return whether the value may hold a model's state in its attributes."""
    object_class: Any = type(value)
    return _is_plain_class(object_class) and hasattr(value, "__dict__")


@cache
def _is_plain_class(object_class: type) -> bool:
    if object_class in (types.SimpleNamespace, argparse.Namespace):
        return True
    if issubclass(object_class, Dataset | Sampler | type):
        return False
    if object_class.__module__.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not any(base.__module__.partition(".")[0] in _INFRASTRUCTURE for base in object_class.__mro__)


def _is_same_item(first: Any, second: Any) -> bool:
    """Return whether two values are the same objects, or equal plain values, without looking inside tensors."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_is_same_item, first, second))
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_is_same_item(item, second[key]) for key, item in first.items())
    if isinstance(first, np.ndarray):
        return bool(first.shape == second.shape and first.tobytes() == second.tobytes())
    return type(first) in _PLAIN_VALUES and bool(first == second)


def _refill(items: Any, saved: list[Any]) -> None:
    items.clear()
    if isinstance(items, set):
        items.update(saved)
    else:
        items.extend(saved)


def _truncate_dict(items: dict[Any, Any], length: int) -> None:
    while len(items) > length:
        items.popitem()


def _is_plain(tensor: Tensor) -> bool:
    """Return whether it is a dense tensor of one of torch's two classes, whose memory can be looked at."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())
