"""Notices what forward passes did to a module, and undoes it, so that they can be run again or leave no trace."""

import contextvars
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from isobatch import _compat, rng
from isobatch.batches import containers, objects
from isobatch.libraries import metrics_among
from isobatch.step.iterators import Replay, needs_replay
from isobatch.step.outside_numbers import OutsideNumbers, Place
from isobatch.step.saved_tensor import SavedTensor, any_differs, can_be_saved, with_other_values
from isobatch.transfer import ToHost

_PLAIN_VALUES = frozenset({bool, int, float, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_CONTEXT_VALUES = (dict, list, set, tuple, int, float, str, Tensor, type(None))
"""The types of context variables that are saved. Any other value belongs to a library, such as a logger."""
_MAX_DEPTH = 4
_FEW_ITEMS = 200
_MAX_ITEMS_COPIED = 5000
_SMALL_BYTES = 2**20
_MAX_BYTES_COPIED = 2**30


class Shallow(NamedTuple):
    """Holds a dict of which a snapshot saves the items, without looking into them."""

    items: dict[str, Any]


class Snapshot:
    """Saves the state that a step may change, says what it did change, and restores it any number of times.

    That is the parameters, buffers, submodules, hooks and attributes of `layers`, the context variables, and the
    containers, plain objects, arrays and generators in those and in `others`, four levels deep. Both mappings are by a
    name that messages can show. A `Place` in `others` stands for a variable, which may also be given another value.

    Copying every parameter, large tensor and large array at every update would be slow, and so would looking into every
    item of a large container. Only an `is_thorough` snapshot does all that. Any other does it along the `written`
    paths, and for a tensor of which `before_write` is told.
    """

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        others: Mapping[str, Any] | None = None,
        outside: OutsideNumbers | None = None,
        written: Set[str] = frozenset(),
        is_thorough: bool = False,
    ) -> None:
        self.is_thorough = is_thorough
        self._written = written
        self.replays: list[Replay] = []
        """The stand-ins for the iterators in the state. Iterators are replaced only if `outside` is given."""
        self._outside = outside
        self._outside_values = [] if outside is None else outside.read()
        self._sources = (layers, others, outside)
        self._dicts: list[tuple[str, dict[Any, Any], dict[Any, Any]]] = []
        self._hooks: list[tuple[str, tuple[dict[int, Any], ...], list[dict[int, Any]] | None]] = []
        self._others: list[tuple[str, Callable[[], Any], Callable[[Any], object], Any]] = []
        """For each array, generator or sequence: its path, the functions that read and set it, and its saved state."""
        self._tensors: dict[int, SavedTensor] = {}
        self._buffers: list[SavedTensor] = []
        self._flags: list[Tensor] | None = None
        self._lazy_layers: list[Any] = []
        self._by_address: dict[int, SavedTensor] | None = None
        self._seen = set(map(id, layers.values()))
        self._metric_paths = tuple(f"{name}." for name in metrics_among(layers))
        for name, layer in layers.items():
            self._save_layer(f"{name}." if name else "", layer, depth=0)
        self._save_hooks("global ", _compat.global_hook_dicts())
        self._context = _context_values()
        for variable, value in self._context.items():
            if isinstance(value, _CONTEXT_VALUES):
                self._save(variable.name, value, depth=0)
        for name, value in (others or {}).items():
            self._save(name, value, depth=0)

    def retake(self, is_thorough: bool = False) -> "Snapshot":
        """Return a snapshot of the same things as they are now. Numbers outside the module keep their saved values."""
        snapshot = Snapshot(*self._sources, self._written, is_thorough)
        snapshot._outside_values = self._outside_values
        return snapshot

    def before_write(self, tensor: Tensor) -> None:
        """Copy the saved tensor of which `tensor` is a view, if there is one. Call this before a write in place."""
        if self._by_address is None:
            self._by_address = {_address(saved.alias): saved for saved in self._tensors.values() if saved.alias.numel()}
        saved = self._by_address.get(_address(tensor)) if can_be_saved(tensor) else None
        if saved is not None:
            saved.is_written = True
            saved.copy_to_host()

    def start_comparing(self, to_host: ToHost) -> None:
        """Have the next call of `changes` wait for no device. The copies must have arrived by then."""
        self._flags = [to_host(flag) for flag in any_differs(self._tensors_outside_metrics())]

    def changes(self, with_metrics: bool = False) -> dict[str, Any]:
        """Return the present value of everything that has changed, by its path. If there are buffers, this waits."""
        changes = self._changes_apart_from_tensors()
        changed_tensors = _changed(list(self._tensors.values())) if with_metrics else self._changed_tensors()
        changes |= {saved.path: saved.tensor for saved in changed_tensors}
        if with_metrics:
            return changes
        return {path: value for path, value in changes.items() if not path.startswith(self._metric_paths)}

    def may_be_outdated(self) -> bool:
        """Return False if nothing has changed, without waiting for a device to say what its buffers hold."""
        tensors = self._tensors.values()
        if any(saved.contents is not None or saved.requires_grad != saved.tensor.requires_grad for saved in tensors):
            return True
        return bool(self.changes(with_metrics=True))

    def written_tensors(self) -> list[str]:
        """Return the paths of the tensors that have been written in place. Torchmetrics are left out."""
        return [saved.path for saved in self._changed_tensors()]

    def written_paths(self) -> set[str]:
        """Return the paths along which later snapshots must be thorough, if they are to undo what has been done."""
        changed = self.changes() if self.is_thorough else dict.fromkeys(self.lost_tensors(), torch.empty(0))
        holders = {path[:end] for path in changed for end, mark in enumerate(path) if mark == "."}
        return holders | {path for path, value in changed.items() if isinstance(value, Tensor | np.ndarray)}

    def lost_tensors(self) -> list[str]:
        """Return the paths of the tensors whose change `restore` cannot undo."""
        return [saved.path for saved in self._tensors.values() if saved.is_lost()]

    def lost_parameters(self) -> list[str]:
        """Return the paths of the parameters among `lost_tensors`."""
        lost = (saved for saved in self._tensors.values() if saved.is_lost())
        return [saved.path for saved in lost if isinstance(saved.tensor, nn.Parameter)]

    def changed_outside_numbers(self) -> dict[str, Any]:
        """Return the present value of each number outside the module that has changed, by its name."""
        saved = dict(self._outside_values)
        present = [] if self._outside is None else self._outside.read()
        return {place.name: value for place, value in present if saved.get(place, value) is not value}

    def restore(self) -> None:
        """Restore everything that was saved."""
        self._flags = None
        if self._outside is not None and self._outside.affect_step:
            for place, value in self._outside_values:
                place.write(value)
        for _, items, saved in self._dicts:
            for key in items.keys() - saved.keys():
                del items[key]
            for key, value in saved.items():
                if key not in items or items[key] is not value:
                    items[key] = value
        for _, dicts, saved_dicts in self._hooks:
            for index, hooks in enumerate(dicts):
                hooks.clear()
                hooks.update(saved_dicts[index] if saved_dicts else ())
        for _, read, write, state in self._others:
            if not _is_same_item(read(), state):
                write(state)
        for saved_tensor in self._tensors.values():
            saved_tensor.restore()
        for variable, value in self._earlier_context().items():
            variable.set(value)
        for layer in self._lazy_layers:
            if _compat.is_batch_norm(layer) and not objects.is_lazy(layer):  # A pass that is now undone set it up.
                layer.reset_running_stats()

    def restore_buffers(self) -> None:
        """Restore only the buffers. After a skipped update, running statistics would otherwise stay NaN for good."""
        for saved in self._buffers:
            saved.restore()

    def _changed_tensors(self) -> list[SavedTensor]:
        flags, self._flags = self._flags, None
        return _changed(self._tensors_outside_metrics(), flags)

    def _tensors_outside_metrics(self) -> list[SavedTensor]:
        return [saved for saved in self._tensors.values() if not saved.path.startswith(self._metric_paths)]

    def _changes_apart_from_tensors(self) -> dict[str, Any]:
        changes = {variable.name: variable.get() for variable in self._earlier_context()}
        if self._outside is not None and self._outside.affect_step:
            changes |= self.changed_outside_numbers()
        for prefix, items, saved in self._dicts:
            if len(items) != len(saved) or (items and not all(map(is_, items.values(), saved.values()))):
                for key in items.keys() | saved.keys():
                    if not _is_same_item(items.get(key), saved.get(key)):
                        changes[f"{prefix}{key}"] = items.get(key)
        for prefix, dicts, saved_dicts in self._hooks:
            if any(dicts) if saved_dicts is None else list(map(len, dicts)) != list(map(len, saved_dicts)):
                changes[f"{prefix}hooks"] = list(map(len, dicts))
        for path, read, _, state in self._others:
            present = read()
            if not _is_same_item(present, state):
                changes[path] = present
        return changes

    def _earlier_context(self) -> dict[contextvars.ContextVar[Any], Any]:
        """Return the value that each context variable had, if it has another now and had one or a default then."""
        earlier = {}
        for variable, value in _context_values().items():
            with suppress(LookupError):
                saved = self._context[variable] if variable in self._context else _default_of(variable)
                is_only_set_up = saved is None and isinstance(value, dict | list | set) and not value
                is_data = isinstance(saved, _CONTEXT_VALUES) and isinstance(value, _CONTEXT_VALUES)
                if is_data and not is_only_set_up and not _is_same_item(value, saved):
                    earlier[variable] = saved
        return earlier

    def _save_layer(self, prefix: str, layer: nn.Module, depth: int) -> None:
        if objects.is_lazy(layer):
            self._lazy_layers.append(layer)  # Its first call sets it up, and that cannot be undone.
            return
        parameters = _compat.parameter_dict(layer)
        buffers = _compat.buffer_dict(layer)
        for name, parameter in parameters.items():
            if parameter is not None:
                self._save_tensor(prefix + name, parameter, is_copied=False)
        for name, buffer in buffers.items():
            if buffer is not None and (saved := self._save_tensor(prefix + name, buffer, is_copied=True)):
                self._buffers.append(saved)
        own = vars(layer)
        names = [name for name in own.keys() - objects.MODULE_ATTRIBUTES if type(own[name]) not in _PLAIN_VALUES]
        self._replace_iterators(own, names)
        for items in (own, parameters, buffers, _compat.submodule_dict(layer)):
            if isinstance(items, dict):  # A scripted layer keeps these in compiled code.
                self._dicts.append((prefix, items, items.copy()))
        self._save_hooks(prefix, _compat.hook_dicts(layer))
        for name in names:
            self._save(prefix + name, own[name], depth)

    def _replace_iterators(self, holder: Any, keys: Iterable[Any]) -> None:
        for key in keys if self._outside is not None else ():
            if type(holder[key]) not in _PLAIN_VALUES and needs_replay(holder[key]):
                Replay(holder, key)

    def _save_hooks(self, prefix: str, dicts: tuple[dict[int, Any], ...]) -> None:
        self._hooks.append((prefix, dicts, [dict(hooks) for hooks in dicts] if any(dicts) else None))

    def _save(self, path: str, value: Any, depth: int) -> None:
        """Save an attribute's contents, and those of whatever it holds."""
        if isinstance(value, Place):
            place, value = value, value.read()
            self._others.append((path, place.read, place.write, value))
        if type(value) in _PLAIN_VALUES or id(value) in self._seen or depth > _MAX_DEPTH:
            return
        if isinstance(value, Tensor):
            if not isinstance(value, nn.Parameter) and can_be_saved(value):
                self._save_tensor(path, value, is_copied=value.numel() * value.element_size() <= _SMALL_BYTES)
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):  # It is not registered, as when it is kept in a list.
            for name, layer in value.named_modules(prefix=path):
                self._save_layer(f"{name}.", layer, depth + 1)
        elif isinstance(value, Shallow):
            self._dicts.append((f"{path}.", value.items, dict(value.items)))
        elif isinstance(value, dict):
            self._save_dict(path, value, depth)
        elif isinstance(value, list | tuple | deque | set):
            self._save_sequence(path, value, depth)
        elif isinstance(value, Replay):
            self.replays.append(value)
            self._others.append(
                (path, partial(getattr, value, "position"), partial(setattr, value, "position"), value.position)
            )
        elif accessors := _state_accessors(value, self._max_bytes(path)):
            read, write = accessors
            self._others.append((path, read, write, read()))
        elif slots := objects.slot_values(value):
            read, write = partial(objects.slot_values, value), partial(objects.set_attributes, value)
            self._others.append((path, read, write, slots))
            for name, item in objects.attributes(value).items():
                self._save(f"{path}.{name}", item, depth + 1)
        elif objects.is_plain_object(value):
            self._save_dict(path, vars(value), depth)

    def _save_dict(self, path: str, items: dict[Any, Any], depth: int) -> None:
        if len(items) > _MAX_ITEMS_COPIED:
            self._others.append((path, items.__len__, partial(_truncate_dict, items), len(items)))
            return
        if self._enters(path, items):
            self._replace_iterators(items, list(items))
        self._dicts.append((f"{path}.", items, dict(items)))
        if self._enters(path, items):
            for key, item in items.items():
                if type(item) not in _PLAIN_VALUES:
                    self._save(f"{path}.{key}", item, depth + 1)

    def _save_sequence(self, path: str, items: Any, depth: int) -> None:
        if isinstance(items, list) and self._enters(path, items):
            self._replace_iterators(items, range(len(items)))
        if isinstance(items, list) and len(items) > _MAX_ITEMS_COPIED:
            self._others.append(
                (path, items.__len__, lambda length: items.__delitem__(slice(length, None)), len(items))
            )
        elif not isinstance(items, tuple):
            self._others.append((path, partial(list, items), partial(containers.refill, items), list(items)))
        if self._enters(path, items):
            for index, item in enumerate(items):
                if isinstance(item, Tensor):  # These are often collected outputs, which would be dear to copy.
                    if not isinstance(item, nn.Parameter):
                        self._save_tensor(f"{path}.{index}", item, is_copied=False)
                elif type(item) not in _PLAIN_VALUES:
                    self._save(f"{path}.{index}", item, depth + 1)

    def _save_tensor(self, path: str, tensor: Tensor, is_copied: bool) -> SavedTensor | None:
        if id(tensor) in self._tensors or not can_be_saved(tensor):
            return None
        saved = self._tensors[id(tensor)] = SavedTensor(path, tensor)
        if is_copied:
            saved.contents = saved.alias.clone()
        elif self._looks_closely(path) and (isinstance(tensor, nn.Parameter) or tensor.nbytes <= _MAX_BYTES_COPIED):
            saved.copy_to_host()
        return saved

    def _looks_closely(self, path: str) -> bool:
        return self.is_thorough or path in self._written

    def _max_bytes(self, path: str) -> int:
        return _MAX_BYTES_COPIED if self._looks_closely(path) else _SMALL_BYTES

    def _enters(self, path: str, items: Any) -> bool:
        """Return whether to look into each item of a container."""
        return len(items) <= (_MAX_ITEMS_COPIED if self._looks_closely(path) else _FEW_ITEMS)


def _changed(saved_tensors: list[SavedTensor], flags: list[Tensor] | None = None) -> list[SavedTensor]:
    by_version = [saved for saved in saved_tensors if saved.has_changed()]
    return list(dict.fromkeys(by_version + with_other_values(saved_tensors, flags)))


def _context_values() -> dict[contextvars.ContextVar[Any], Any]:
    """Return the context variables that are set, apart from torch's, in which the compiler caches its settings."""
    context = contextvars.copy_context()
    return {variable: value for variable, value in context.items() if not variable.name.startswith("torch.")}


def _default_of(variable: contextvars.ContextVar[Any]) -> Any:
    return contextvars.Context().run(variable.get)


def _state_accessors(value: Any, max_bytes: int) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """Return the functions that read and set the state of a small array or of a generator."""
    if isinstance(value, np.ndarray) and value.nbytes <= max_bytes and value.flags.writeable:
        return value.copy, partial(np.copyto, value)
    if isinstance(value, torch.Generator):
        return lambda: value.get_state().numpy(), lambda state: value.set_state(torch.from_numpy(state))
    if rng.is_generator(value):
        return partial(rng.generator_state, value), partial(rng.set_generator_state, value)
    return None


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


def _truncate_dict(items: dict[Any, Any], length: int) -> None:
    while len(items) > length:
        items.popitem()


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())
