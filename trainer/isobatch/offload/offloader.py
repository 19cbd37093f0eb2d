"""Moves the tensors that autograd saves to a store when memory is short, and fetches them back in backward.

It works on storages, so a tensor that is saved twice, or in two views, is stored once. A storage is moved only while
nothing but autograd refers to it. Moving any other would free nothing, and it might still be changed.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from isobatch import _compat
from isobatch.dependence import ModeRejected
from isobatch.memory import Memory
from isobatch.offload.stores import Store, store_for

_MAX_LOOK_AHEAD = 8
"""How many storages before the one in use are searched for one to fetch early."""
_CHANGED_IN_PLACE = "A tensor that is needed for gradient computation has been modified by an inplace operation."


@dataclass(eq=False)
class _SavedStorage:
    """Holds a storage on the device, its key in the store, or both."""

    number: int
    size: int
    on_device: torch.UntypedStorage | None
    key: Any = None
    store: Store | None = None
    users: "weakref.WeakSet[_Saved]" = field(default_factory=weakref.WeakSet)


class _Saved:
    """Stands in for one saved tensor. `tensor` is None once its storage has been moved."""

    def __init__(self, tensor: Tensor, storage: _SavedStorage | None) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.storage = storage
        self.is_changed = False
        self._version = _compat.tensor_version(tensor)
        if storage is not None:
            self.dtype = tensor.dtype
            self.geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())
            storage.users.add(self)

    def note_changes(self) -> None:
        """Look for a change in place, which autograd does not do for a tensor that passes through hooks."""
        if self.tensor is not None and _compat.tensor_version(self.tensor) != self._version:
            self.is_changed = True


class Offloader:
    """Offloads the tensors that one step saves. What was saved first is needed last, and so goes first.

    Args:
        working_room: How much memory to keep free for computing, in multiples of the largest tensor so far. With
            infinity, all that can be moved is.

    Attributes:
        saved_bytes: How many bytes autograd has saved, apart from the weights.
        stored_bytes: How many of those have been moved to a store.
    """

    def __init__(self, memory: Memory, device: torch.device, parameters: Iterable[Tensor], working_room: float) -> None:
        self._memory = memory
        self._device = device
        self.working_room = working_room
        self.saved_bytes = 0
        self.stored_bytes = 0
        self._capacity = 0.0
        self.set_weights(parameters)
        self._numbers = count()
        self._by_number: weakref.WeakValueDictionary[int, _SavedStorage] = weakref.WeakValueDictionary()
        self._on_device: weakref.WeakValueDictionary[int, _SavedStorage] = weakref.WeakValueDictionary()
        """The saved storages that are on the device, by the id of their storage there."""
        self._store: Store | None = None
        """The store into which tensors are moved at present. It is made when the first one is."""

    def set_weights(self, parameters: Iterable[Tensor]) -> None:
        """Name the weights of the code that runs next, and measure the largest tensor afresh."""
        dense = [parameter for parameter in parameters if _is_dense(parameter)]
        self._weights = {id(storage): storage for storage in (parameter.untyped_storage() for parameter in dense)}
        self._largest = max((parameter.nbytes for parameter in dense if parameter.requires_grad), default=1)

    def note_size(self, size: int) -> None:
        """Keep enough working room for a tensor of that many bytes."""
        self._largest = max(self._largest, size)

    @property
    def bytes_on_device(self) -> int:
        """Return how many of the saved bytes are on the device."""
        return sum(storage.size for storage in self._on_device.values())

    @contextmanager
    def active(self) -> Iterator[None]:
        """Offload what the block saves. It must run the backward pass too, and have its memory measured."""
        try:
            with self.saving():
                yield
        finally:
            if self._store is not None:
                self._store.close()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Take charge of what the block saves, for a backward pass that may come after the block."""
        self._capacity = self._memory.capacity() * (1 - self._memory.headroom)
        try:
            with _compat.saved_tensors_hooks(self._pack, self._unpack):
                yield
        except RuntimeError as error:
            if "support saved tensor hooks" in str(error):  # So say the transforms of `torch.func`.
                raise ModeRejected from None
            raise

    def leave_store(self) -> None:
        """Use a new store from now on. The present one is closed once no graph has a tensor in it."""
        self._store = None

    @property
    def working_bytes(self) -> float:
        """Return how much memory is kept free for computing."""
        return self.working_room * self._largest

    def spare_bytes(self) -> float:
        """Return the free memory beyond the working room, which may be less than 0."""
        return self._capacity - self._memory.used() - self.working_bytes

    def free(self, size: float, keeps: _SavedStorage | None = None) -> bool:
        """Move at least that many bytes off the device, or all that can be moved. Return whether any were."""
        freed = 0
        for storage in sorted(self._on_device.values(), key=lambda each: each.number):
            if storage is not keeps and self._move_out(storage):
                freed += storage.size
                if freed >= size:
                    break
        return freed > 0

    def _pack(self, tensor: Tensor) -> _Saved:
        with _compat.without_torch_functions():
            saved = _Saved(tensor, self._saved_storage_of(tensor))
            self._make_room()
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        saved.note_changes()
        if saved.is_changed:
            raise RuntimeError(_CHANGED_IN_PLACE)
        storage = saved.storage
        if storage is None:
            assert saved.tensor is not None
            return saved.tensor
        with _compat.without_torch_functions():
            self._make_room(storage.size if storage.on_device is None else 0, keeps=storage)
            tensor = saved.tensor
            if tensor is None:
                on_device = storage.on_device or self._fetch(storage)
                assert storage.store is not None
                storage.store.wait()
                tensor = torch.empty(0, dtype=saved.dtype, device=self._device).set_(on_device, *saved.geometry)
            if storage.store is not None and storage.store.fetches_ahead:
                self._fetch_ahead(storage.number)
        return tensor

    def _saved_storage_of(self, tensor: Tensor) -> _SavedStorage | None:
        """Return the record of the tensor's storage, or None if that always stays where it is."""
        if not _is_dense(tensor) or tensor.device.type != self._device.type:
            return None
        storage = tensor.untyped_storage()
        if id(storage) in self._weights or not storage.nbytes():
            return None
        saved = self._on_device.get(id(storage))
        if saved is None:
            saved = _SavedStorage(next(self._numbers), storage.nbytes(), storage)
            self._on_device[id(storage)] = self._by_number[saved.number] = saved
            self.note_size(saved.size)
            self.saved_bytes += saved.size
        return saved

    def _make_room(self, needed_bytes: int = 0, keeps: _SavedStorage | None = None) -> None:
        missing = needed_bytes - self.spare_bytes()
        if missing > 0:
            self.free(missing, keeps)

    def _move_out(self, storage: _SavedStorage) -> bool:
        """Take a storage off the device, unless something else refers to it. Return whether that was done."""
        on_device = storage.on_device
        assert on_device is not None
        holders = [user for user in storage.users if user.tensor is not None]
        if _compat.storage_users(on_device) > len(holders):
            return False
        if storage.store is None:
            self._store = self._store or store_for(self._device)
            storage.key = self._store.put(torch.empty(0, dtype=torch.uint8, device=self._device).set_(on_device))
            storage.store = self._store
            self.stored_bytes += storage.size
        for user in holders:
            user.note_changes()
            user.tensor = None
        del self._on_device[id(on_device)]
        storage.on_device = None
        return True

    def _fetch(self, storage: _SavedStorage) -> torch.UntypedStorage:
        assert storage.store is not None
        on_device = storage.on_device = storage.store.get(storage.key, storage.size).untyped_storage()
        self._on_device[id(on_device)] = storage
        return on_device

    def _fetch_ahead(self, number: int) -> None:
        """Start to fetch the storages that backward will need next, as far as there is room."""
        for earlier_number in range(number - 1, number - 1 - _MAX_LOOK_AHEAD, -1):
            earlier = self._by_number.get(earlier_number)
            if earlier is not None and earlier.on_device is None:
                if earlier.size > self.spare_bytes():
                    return
                self._fetch(earlier)


def _is_dense(tensor: Tensor) -> bool:
    """Return whether the tensor can be made again from its storage, its dtype and its strides."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and _compat.has_storage(tensor) and not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)
