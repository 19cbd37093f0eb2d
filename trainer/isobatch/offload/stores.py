"""Holds the bytes of offloaded tensors: in pinned memory for a GPU, and in a temporary file for the CPU."""

import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from isobatch import transfer
from isobatch.memory import available_bytes
from isobatch.units import format_bytes

_USABLE_FRACTION = 0.5
"""How much of the host's free memory, or of the free disk space, one step may take."""


class StoreFullError(torch.OutOfMemoryError):
    """The host has no room for what a step offloads. The text is for the user."""


class Store(ABC):
    """Holds the offloaded bytes of one step.

    Attributes:
        stored_bytes: How many bytes have been put in.
        fetches_ahead: Whether `get` returns before the bytes have arrived, so that it pays to call it early.
    """

    fetches_ahead = False

    def __init__(self, room: int, room_source: str) -> None:
        self.stored_bytes = 0
        self._room = room
        self._room_source = room_source

    def put(self, data: Tensor) -> Any:
        """Keep a flat tensor of bytes, and return its key. Raises `StoreFullError` if there is no room."""
        if self.stored_bytes + data.nbytes > self._room:
            raise StoreFullError(f"Offloading needs more than {format_bytes(self._room)}, {self._room_source}.")
        key = self._write(data)
        self.stored_bytes += data.nbytes
        return key

    @abstractmethod
    def get(self, key: Any, size: int, start: int = 0) -> Tensor:
        """Return `size` of the bytes under `key`, from `start`, on the device. They may be used only after `wait`."""

    def wait(self) -> None:  # noqa: B027
        """Make the device's later work wait for the bytes that were asked for so far."""

    def close(self) -> None:  # noqa: B027
        """Give up the memory or the file that the store has taken, without waiting for it to be collected."""

    @abstractmethod
    def _write(self, data: Tensor) -> Any: ...


class FileStore(Store):
    """Uses a file in the folder for temporary files. It has no name, so it goes with the process."""

    def __init__(self) -> None:
        folder = tempfile.gettempdir()
        room = shutil.disk_usage(folder).free * _USABLE_FRACTION
        super().__init__(int(room), f"which is its share of the free space in {folder}. TMPDIR names another folder")
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def get(self, key: Any, size: int, start: int = 0) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        self._file.seek(key + start)
        self._file.readinto(data.numpy().data)
        return data

    def close(self) -> None:
        self._file.close()

    def _write(self, data: Tensor) -> int:
        try:
            self._file.seek(self.stored_bytes)
            self._file.write(data.numpy().data)
            self._file.flush()
        except OSError as error:
            failure = f"Offloading to {tempfile.gettempdir()} failed: {error.strerror}."
            raise StoreFullError(f"{failure} TMPDIR names another folder.") from None
        return self.stored_bytes


class PinnedStore(Store):
    """Copies on a stream of its own, so that the GPU computes meanwhile and the host never waits."""

    fetches_ahead = True
    _most_pinned_bytes = 0
    """The most that an earlier step has pinned. Torch keeps that for later steps, so it no longer shows as free."""

    def __init__(self, device: torch.device) -> None:
        room = (available_bytes() + PinnedStore._most_pinned_bytes) * _USABLE_FRACTION
        super().__init__(int(room), "which is its share of the host's free memory")
        self._device = device
        self._stream = transfer.copy_stream(device)

    def get(self, key: Any, size: int, start: int = 0) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._copy(key[start : start + size], data, on_device=data)
        return data

    def wait(self) -> None:
        torch.accelerator.current_stream(self._device).wait_stream(self._stream)

    def _write(self, data: Tensor) -> Tensor:
        pinned = torch.empty(data.shape, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._copy(data, pinned, on_device=data)
        PinnedStore._most_pinned_bytes = max(PinnedStore._most_pinned_bytes, self.stored_bytes + data.nbytes)
        return pinned

    def _copy(self, source: Tensor, target: Tensor, on_device: Tensor) -> None:
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))
        with self._stream:
            target.copy_(source, non_blocking=True)
        on_device.record_stream(self._stream)  # Its memory must not be reused before the copy has ended.


def store_for(device: torch.device) -> Store:
    """Return an empty store for a step on that device."""
    return PinnedStore(device) if device.type == "cuda" else FileStore()
