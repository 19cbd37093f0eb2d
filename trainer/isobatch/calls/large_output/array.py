"""Lays rows out as the elements of a strided tensor, so that views have the strides and the aliasing of torch's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from isobatch import _compat
from isobatch.calls.large_output.rows import Indices, Rows, on_device


class Buffer:
    """Holds the elements that a tensor shares with its views: as rows at first, and as a plain tensor once joined.

    Attributes:
        rows: The values, or None once they have been joined.
        step: How far apart the elements of one row lie. The buffer has the shape (any, width of a row, `step`).
    """

    def __init__(self, rows: Rows, step: int) -> None:
        self.rows: Rows | None = rows
        self.step = step
        self.size = rows.count * rows.width
        self.dtype = rows.dtype
        self.device = rows.device
        self.is_inference = torch.is_inference_mode_enabled()

    def join(self) -> Tensor:
        """Return all elements as a flat tensor on the device, which from now on is the only place that has them."""
        if self.rows is not None:
            self._joined = self._assemble(self.rows)
            self.rows = None
        return self._joined

    def row_numbers(self, starts: Indices, width: int) -> Indices | None:
        """Return the numbers of the rows that start at those elements, or None if any is not the start of a row."""
        block, place = np.divmod(starts, width * self.step)
        return block * self.step + place if (place < self.step).all() else None

    def _assemble(self, rows: Rows) -> Tensor:
        with torch.inference_mode(self.is_inference):
            joined = torch.empty(self.size, dtype=self.dtype, device=self.device)
        blocks = joined.view(-1, rows.width, self.step)
        for indices in rows.chunks():
            if self.step == 1:
                blocks[int(indices[0]) : int(indices[-1]) + 1, :, 0] = rows.read(indices)
            else:
                block, place = (on_device(each, self.device) for each in np.divmod(indices, self.step))
                blocks[block, :, place] = rows.read(indices).to(self.dtype)
        return joined


@dataclass(frozen=True)
class Array:
    """A strided view of a buffer. It is what a `ChunkedTensor` holds, and what the rules take and return."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of_rows(cls, rows: Rows, shape: Sequence[int], axis: int, strides: Sequence[int] | None = None) -> "Array":
        """Return a new array that has these rows along `axis`. The strides must be dense, and default to contiguous."""
        if strides is None:
            strides = [math.prod(shape[place + 1 :]) for place in range(len(shape))]
        array = cls(Buffer(rows, strides[axis]), tuple(shape), tuple(strides))
        array.buffer.rows = rows.select(np.argsort(array._starts(axis), kind="stable"))
        return array

    def rows(self, axis: int) -> Rows | None:
        """Return the array's rows along that axis, in the order of its other axes, or None if they are not whole."""
        rows = self.buffer.rows
        if rows is None or 0 in self.shape or not -len(self.shape) <= axis < len(self.shape):
            return None
        if self.shape[axis] != rows.width or self.strides[axis] != self.buffer.step:
            return None
        numbers = self.buffer.row_numbers(self._starts(axis % len(self.shape)), rows.width)
        return None if numbers is None else rows.select(numbers)

    def row_axis(self) -> int | None:
        """Return the axis along which the array has whole rows, if there is one."""
        return next((axis for axis in reversed(range(len(self.shape))) if self.rows(axis) is not None), None)

    def meta(self) -> Tensor:
        """Return a tensor with this layout and no data. Use it inside `_compat.without_dispatch_modes`."""
        flat = torch.empty(self.buffer.size, dtype=self.buffer.dtype, device="meta")
        return flat.as_strided(self.shape, self.strides, self.offset)

    def laid_out_as(self, view: Tensor) -> "Array":
        """Return the view of the same buffer that has that tensor's shape, strides and offset."""
        return replace(self, shape=tuple(view.shape), strides=view.stride(), offset=int(view.storage_offset()))

    def strides_of_copy(self, memory_format: torch.memory_format | None) -> tuple[int, ...]:
        """Return the strides that torch gives a copy in that format."""
        with _compat.without_dispatch_modes():
            return self.meta().clone(memory_format=memory_format or torch.preserve_format).stride()

    def join(self) -> Tensor:
        """Return the array as a view of the joined buffer."""
        return self.buffer.join().as_strided(self.shape, self.strides, self.offset)

    def _starts(self, axis: int) -> Indices:
        """Return where in the buffer each row along that axis starts."""
        starts = np.array([self.offset], dtype=np.int64)
        for size, stride in zip(without(self.shape, axis), without(self.strides, axis), strict=True):
            starts = np.add.outer(starts, np.arange(size) * stride).ravel()
        return starts


def without(values: Sequence[int], axis: int) -> tuple[int, ...]:
    """Return a shape or strides without one axis, which must not be negative."""
    return (*values[:axis], *values[axis + 1 :])
