"""The contract of a memory back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

Resident = Callable[[], Iterable[Tensor]]

_OUT_OF_MEMORY = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "CUFFT_INTERNAL_ERROR", "can't allocate")


class Memory(ABC):
    """The bytes that this process's tensors take on one device."""

    headroom: float
    """The share of the room for activations that a plan leaves unused."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        """Going past this many bytes inside `watch` raises `torch.OutOfMemoryError`. May be changed at any time."""

    @abstractmethod
    def capacity(self) -> int:
        """The most that tensors may take: `limit`, or what the device can give if that is less."""

    @abstractmethod
    def watch(self, resident: Resident, measure: bool) -> AbstractContextManager[None]:
        """Enforce the limit on a block. With `measure`, `used` and `peak` describe the block.

        `resident` lists the tensors that count as on the device though they were made outside any watched block.
        """

    @abstractmethod
    def used(self) -> int:
        """Bytes taken now."""

    @abstractmethod
    def peak(self) -> int:
        """The most bytes taken during the latest measured block."""

    @abstractmethod
    def release(self) -> None:
        """Give back what a failed pass left behind."""

    @abstractmethod
    def close(self) -> None:
        """Stop limiting the process."""


def is_out_of_memory(error: BaseException) -> bool:
    """Libraries under torch report a failed allocation as a plain RuntimeError."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return type(error) in (RuntimeError, torch.AcceleratorError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)


def total_bytes(tensors: Iterable[Tensor]) -> int:
    stored = (tensor._values() if tensor.is_sparse else tensor for tensor in tensors)
    return sum(tensor.nbytes for tensor in stored if not torch.nn.parameter.is_lazy(tensor))
