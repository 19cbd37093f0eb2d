"""Describes a matrix that is never whole on the device, and of which any rows can be read."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isobatch.offload.stores import store_for

Indices = NDArray[np.int64]
"""The numbers of some rows. They are NumPy's, so that working with them never waits for the device."""

Reader = Callable[[Indices], Tensor]
"""A function that returns the rows with those numbers, as a matrix on the device which the caller must not change."""


@dataclass(frozen=True)
class Rows:
    """A matrix whose values never change, so that others may be computed from it at any later time.

    Attributes:
        chunk_size: How many rows should be read at once.
        cost: How many operators run for each read.
    """

    read: Reader
    count: int
    width: int
    dtype: torch.dtype
    device: torch.device
    chunk_size: int
    cost: int = 1

    def chunks(self) -> Iterator[Indices]:
        """Yield the numbers of all rows, a chunk at a time."""
        for start in range(0, self.count, self.chunk_size):
            yield np.arange(start, min(start + self.chunk_size, self.count))

    def select(self, indices: Indices) -> "Rows":
        """Return the matrix whose rows are those rows of this one."""

        def read(wanted: Indices) -> Tensor:
            return self.read(indices[wanted])

        return Rows(read, len(indices), self.width, self.dtype, self.device, self.chunk_size, self.cost)


class StoredRows:
    """Holds chunks of rows in the device's store, until nothing refers to this object. Only the last may be shorter."""

    def __init__(self, chunks: Iterable[Tensor], device: torch.device) -> None:
        self._device = device
        self._store = store_for(device)
        self._keys: list[Any] = []
        self._count = 0
        for chunk in chunks:
            if not self._keys:
                self._chunk_size, self._width = chunk.shape
                self._dtype = chunk.dtype
            self._keys.append(self._store.put(chunk.reshape(-1).view(torch.uint8)))
            self._count += len(chunk)

    def rows(self) -> Rows:
        """Return the matrix that the chunks form."""
        return Rows(self._read, self._count, self._width, self._dtype, self._device, self._chunk_size)

    def _read(self, indices: Indices) -> Tensor:
        if not len(indices):
            return torch.empty(0, self._width, dtype=self._dtype, device=self._device)
        starts_run = (np.diff(indices) != 1) | (indices[1:] % self._chunk_size == 0)
        runs = np.split(indices, np.flatnonzero(starts_run) + 1)
        pieces = [self._fetch(int(run[0]), len(run)) for run in runs]
        self._store.wait()
        data = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return data.view(self._dtype).view(-1, self._width)

    def _fetch(self, first: int, count: int) -> Tensor:
        """Return the bytes of consecutive rows that lie in one chunk."""
        row_bytes = self._width * self._dtype.itemsize
        chunk, row = divmod(first, self._chunk_size)
        return self._store.get(self._keys[chunk], count * row_bytes, start=row * row_bytes)


def take(tensor: Tensor, indices: Indices) -> Tensor:
    """Return those entries of the first dimension, without a copy if they are consecutive."""
    if not len(indices):
        return tensor[:0]
    if (np.diff(indices) == 1).all():
        return tensor[int(indices[0]) : int(indices[-1]) + 1]
    return tensor.index_select(0, on_device(indices, tensor.device))


def on_device(indices: Indices, device: torch.device) -> Tensor:
    """Return the numbers as a tensor on the device."""
    return torch.from_numpy(indices).to(device, non_blocking=True)
