"""Remembers what a run's objects held as it began, and saves and restores whatever differs from that."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from operator import is_
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from isobatch import _compat, rng
from isobatch.attributes import contents
from isobatch.attributes.encoding import MISSING, PLAIN_TYPES, Decoder, Encoder, KnownObjects
from isobatch.batches import containers
from isobatch.batches.objects import is_lazy
from isobatch.libraries import is_from_library, is_hugging_face_trainer, is_lightning

_MAX_ITEMS_ENTERED = 5000
"""The largest container of data whose items are looked into. In a larger one, only their identity is compared."""
_MAX_OBJECTS = 200_000
_MAX_CHECKED_BYTES = 2**28
"""The bytes of tensors that get a full checksum. Further tensors are compared by their version and a sample."""
_MAX_DATA_BYTES = 2**26
"""The most that is saved of one part of a data set. More is likely a cache, which would swell every checkpoint."""

Changes = dict[str, dict[str, Any]]
"""What has changed in each object, by the object's path. A checkpoint can hold it."""


@dataclass
class _Tracked:
    """Holds one object, and what it held when it was first seen."""

    value: Any
    read: Callable[[], Any]
    original: Any
    original_class: Any
    is_data: bool
    """Whether the object is a data set or a data module, or lies inside one."""


class AttributeTracker:
    """Tracks the objects that can be reached from some roots, through attributes, dicts and sequences.

    A run that resumes must have built the same objects, so that each is found under the same path. The weights of
    `module` are left to its state dict, and the `constants` are only referred to.
    """

    def __init__(
        self, module: nn.Module | None = None, constants: Mapping[str, Any] | None = None, tracks_arrays: bool = True
    ) -> None:
        self.unsaved: list[str] = []
        """The paths of what the latest call of `changes` had to leave out."""
        self._module = module
        self._tracks_arrays = tracks_arrays
        self._known = KnownObjects()
        self._tracked: dict[str, _Tracked] = {}
        self._paths_by_root: dict[str, list[str]] = {}
        self._fingerprints: dict[str, object] = {}
        """The first fingerprint of each object whose change can be seen but not saved, by the object's path."""
        self._checked_bytes = 0
        self._clocks_at_start = _read_clocks()
        self._made_at_start: dict[int, Any] = {}
        self._hooks_at_start: dict[str, int] = {}
        for path, value in (constants or {}).items():
            self._known.add(path, value)

    def track(self, root: str, value: Any, is_data: bool = False, enters_data: bool = True) -> None:
        """Track a value and all that it holds, in place of whatever was tracked under that name before.

        A data set and all that it holds is data. `is_data` says that the value itself is.
        """
        for path in self._paths_by_root.pop(root, ()):
            self._known.remove(path)
            self._tracked.pop(path, None)
            self._fingerprints.pop(path, None)
        paths = self._paths_by_root[root] = []
        weights = set(map(id, self._weights().values()))
        layers = set() if self._module is None else set(map(id, self._module.modules()))
        waiting = deque([(root, value, is_data)])
        while waiting and len(paths) < _MAX_OBJECTS:
            path, item, is_data = waiting.popleft()
            if type(item) in PLAIN_TYPES or id(item) in self._known.paths:
                continue
            path = self._known.add(path, item)
            paths.append(path)
            is_data |= isinstance(item, Dataset) or is_lightning(item, "LightningDataModule")
            if id(item) in weights or contents.is_tool(item) or (is_data and not enters_data):
                continue
            read = self._reader_of(item, is_layer=id(item) in layers)
            held = item if read is None else read()
            if read is not None:
                self._tracked[path] = _Tracked(item, read, held, type(item), is_data)
            elif self._tracks_arrays and (fingerprint := contents.fingerprint(item)) is not None:
                self._fingerprints[path] = fingerprint
            if not contents.is_array(item) and not rng.is_generator(item):
                waiting.extend(
                    (child_path, child, is_data) for child_path, child in _children(path, item, held, is_data)
                )

    def objects(self) -> list[Any]:
        """Return the objects that are tracked."""
        return [tracked.value for tracked in self._tracked.values()]

    def note_start(self) -> None:
        """Take note of what `on_train_start` has made, since a run that resumes makes it again."""
        encoder = self._encoder(math.inf)
        for tracked in self._tracked.values():
            self._encode_change(tracked, encoder)
        self._made_at_start = {id(value): value for value in encoder.left_out if not contents.is_iterator(value)}
        self._hooks_at_start = self._count_hooks()

    def changes(self, max_bytes: float = math.inf) -> Changes:
        """Return a copy of what has changed, and set `unsaved`. Tensors of more than `max_bytes` are left out."""
        encoder = self._encoder(max_bytes)
        changes = {}
        self.unsaved = [path for path, value in self._known.by_path.items() if contents.is_iterator(value)]
        self.unsaved += [
            path
            for path, first in self._fingerprints.items()
            if contents.fingerprint(self._known.by_path[path]) != first
        ]
        self.unsaved += [
            f"the hooks of {path}"
            for path, count in self._count_hooks().items()
            if count != self._hooks_at_start.get(path, count)
        ]
        for path, tracked in self._tracked.items():
            bytes_before = encoder.encoded_bytes
            change = self._encode_change(tracked, encoder, path)
            if tracked.is_data and encoder.encoded_bytes - bytes_before > _MAX_DATA_BYTES:
                self.unsaved.append(path)
                change = {}
            if change is not None:
                changes[path] = change
        return changes

    def restore(self, changes: Changes, keep: Set[int] = frozenset(), relocate: Callable[[str], str] = str) -> bool:
        """Make every object what it was when `changes` was taken, and return whether all of that could be done.

        The objects whose ids are in `keep` stay as they are. Each text and path passes through `relocate`.
        """
        device = getattr(self._module, "device", torch.device("cpu"))
        decoder = Decoder(self._known, self._weights(), device, relocate)
        for path, tracked in self._tracked.items():
            change = changes.get(path)
            if id(tracked.value) not in keep and change != {} and type(tracked.value) is tracked.original_class:
                _restore(tracked, change, decoder, self._belongs_to_machine)
        return decoder.is_complete and changes.keys() <= self._tracked.keys()

    def _reader_of(self, value: Any, is_layer: bool) -> Callable[[], Any] | None:
        """Return the function that reads what an object holds, or None if that cannot change or cannot be read."""
        if contents.is_array(value) and self._tracks_arrays:
            size = contents.size_in_bytes(value)
            is_sampled = self._checked_bytes + size > _MAX_CHECKED_BYTES
            self._checked_bytes += 0 if is_sampled else size
            return lambda: contents.checksum(value, is_sampled)
        if rng.is_generator(value):
            return lambda: rng.generator_state(value)
        if isinstance(value, dict):
            return lambda: dict(value)
        if contents.is_sequence(value):
            return lambda: list(value)
        if not contents.has_attributes(value) or is_lazy(value):
            return None
        libraries = ("lightning", "torchmetrics") if is_layer else ("lightning",)
        if is_hugging_face_trainer(value):
            libraries = ("transformers",)
        return lambda: contents.own_attributes(value, libraries)

    def _encode_change(self, tracked: _Tracked, encoder: Encoder, path: str = "") -> dict[str, Any] | None:
        """Return what has changed in one object, or None if nothing has. It is empty if that cannot be saved."""
        value = tracked.value
        if type(value) is not tracked.original_class:
            self.unsaved.append(path)
            return {}
        held = tracked.read()
        if rng.is_generator(value):  # It is always saved, since it may have been given no seed.
            return {"state": held}
        if contents.is_array(value):
            if held == tracked.original:
                return None
            values = encoder.encode_array(value)
            return {} if values is None else {"values": values}
        if _has_same_items(held, tracked.original):
            return None
        if isinstance(held, list):
            return {"items": self._encode_item(held, encoder, path, each=True)}

        is_object = not isinstance(value, dict)
        pairs = []
        for key, item in held.items():
            if item is not tracked.original.get(key, MISSING):
                is_cache = is_object and _is_cache(tracked.original_class, key, item)
                item_path = None if is_cache else _child_path(path, key, is_object)
                pairs.append([encoder.encode(key), self._encode_item(item, encoder, item_path)])
        removed = [encoder.encode(key) for key in tracked.original if key not in held]
        usual_order = [key for key in tracked.original | held if key in held]
        is_reordered = not is_object and not all(map(is_, held, usual_order))
        return {"pairs": pairs, "removed": removed, "order": [encoder.encode(key) for key in held if is_reordered]}

    def _encode_item(self, item: Any, encoder: Encoder, path: str | None, each: bool = False) -> Any:
        """Encode a value, or `each` of its items. If some state is left out of it, `path` is added to `unsaved`."""
        left_out_before = len(encoder.left_out)
        try:
            encoded = [encoder.encode(part) for part in item] if each else encoder.encode(item)
        except RecursionError:
            placeholder = encoder.leave_out(item)
            encoded = [placeholder] if each else placeholder
        left_out = encoder.left_out[left_out_before:]
        if path and any(not contents.is_tool(part) and id(part) not in self._made_at_start for part in left_out):
            self.unsaved.append(path)
        return encoded

    def _encoder(self, max_bytes: float) -> Encoder:
        return Encoder(self._known, self._weights(), max_bytes)

    def _weights(self) -> dict[str, Tensor]:
        """Return the module's parameters, and the buffers that its state dict holds."""
        if self._module is None:
            return {}
        weights: dict[str, Tensor] = dict(self._module.named_parameters())
        for layer_name, layer in self._module.named_modules():
            for name, buffer in _compat.persistent_buffers(layer).items():
                weights[f"{layer_name}.{name}"] = buffer
        return weights

    def _count_hooks(self) -> dict[str, int]:
        layers = {path: each.value for path, each in self._tracked.items() if isinstance(each.value, nn.Module)}
        return {path: _compat.count_hooks(layer) for path, layer in layers.items()}

    def _belongs_to_machine(self, value: Any) -> bool:
        """Return whether the value is a device, an absolute path or a time. If a hook has set one, it stays."""
        if type(value) is float:
            return any(start <= value <= now for start, now in zip(self._clocks_at_start, _read_clocks(), strict=True))
        return isinstance(value, torch.device) or (isinstance(value, str | Path) and str(value).startswith("/"))


def generators_in(value: Any) -> list[Any]:
    """Return the random number generators that an object holds, at any depth."""
    tracker = AttributeTracker(tracks_arrays=False)
    tracker.track("", value)
    return list(filter(rng.is_generator, tracker.objects()))


def _restore(
    tracked: _Tracked, change: dict[str, Any] | None, decoder: Decoder, belongs_to_machine: Callable[[Any], bool]
) -> None:
    """Give one object what it first held, with the change. A tensor that had not changed is taken not to have now."""
    value = tracked.value
    if rng.is_generator(value):
        rng.set_generator_state(value, change["state"] if change else tracked.original)
        return
    if contents.is_array(value):
        if change is not None:
            contents.overwrite(value, change["values"] if isinstance(value, Tensor) else change["values"].numpy())
        return
    held = tracked.read()
    if change is None and _has_same_items(held, tracked.original):
        return
    if isinstance(held, list):
        containers.refill(value, decoder.decode_items(change["items"], held) if change else tracked.original)
        return

    wanted = dict(tracked.original)
    if change is not None:
        for key in decoder.decode_items(change["removed"], None):
            wanted.pop(key, None)
        for key, item in decoder.decode_pairs(change["pairs"], held).items():
            is_remade = held.get(key) is not tracked.original.get(key) and belongs_to_machine(held.get(key))
            wanted[key] = held[key] if is_remade and type(item) is type(held[key]) else item
        if change.get("order"):
            wanted = {key: wanted[key] for key in decoder.decode_items(change["order"], None) if key in wanted}
    if isinstance(value, dict):
        containers.refill(value, wanted)
        return
    for name, item in wanted.items():
        contents.set_attribute(value, name, item)
    for name in held.keys() - wanted.keys():
        object.__delattr__(value, name)


def _is_cache(object_class: type, name: str, item: Any) -> bool:
    """Return whether the object makes this attribute again when it needs it, so that a checkpoint may leave it out."""
    is_mapped_file = isinstance(item, np.memmap) and not item.flags.writeable
    if is_mapped_file and isinstance(getattr(object_class, name, None), cached_property):
        return True
    return name.startswith("_") and is_from_library(object_class)


def _read_clocks() -> tuple[float, ...]:
    return time.time(), time.monotonic(), time.perf_counter()


def _has_same_items(held: Any, original: Any) -> bool:
    if len(held) != len(original) or not all(map(is_, held, original)):
        return False
    return not isinstance(held, dict) or all(map(is_, held.values(), original.values()))


def _children(path: str, value: Any, held: Any, is_data: bool) -> Iterable[tuple[str, Any]]:
    """Return the path of each thing that an object holds, with that thing. The members of a set have no paths."""
    if isinstance(value, set) or not isinstance(held, dict | list | tuple):
        return ()
    if len(held) > (_MAX_ITEMS_ENTERED if is_data else _MAX_OBJECTS):
        return ()
    items = held.items() if isinstance(held, dict) else enumerate(held)
    is_object = isinstance(held, dict) and not isinstance(value, dict)
    return [(_child_path(path, key, is_object), item) for key, item in items if type(item) not in PLAIN_TYPES]


def _child_path(path: str, key: Any, is_attribute: bool) -> str:
    """Return the path as Python would spell it. A key that prints differently in each process is left blank."""
    if is_attribute:
        return f"{path}.{key}"
    is_plain = all(type(part) in PLAIN_TYPES for part in (key if isinstance(key, tuple) else [key]))
    return f"{path}[{key!r}]" if is_plain else f"{path}[]"
