"""A device's memory: measuring it, limiting it, and needing less of it.

The contract of a memory back end.

CPU memory, as the bytes of live tensors, counted operation by operation.

GPU memory, from the caching allocator's statistics and its per-process fraction.
"""

import gc
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from isobatch import units
from isobatch.errors import UsageError
from isobatch.units import format_bytes

Resident = Callable[[], Iterable[Tensor]]

_OUT_OF_MEMORY = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "CUFFT_INTERNAL_ERROR", "can't allocate")
# Kernels' scratch space, the allocator's slack and other processes are not counted, so they are left half.
_SHARE_OF_AVAILABLE = 0.5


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


class CpuMemory(Memory):
    """Counting slows every operation, so it is on only while measuring or when there is a limit."""

    headroom = 0.03

    def __init__(self, limit: int | None) -> None:
        super().__init__(limit)
        self._counter = _Counter()

    def capacity(self) -> int:
        available = int((available_bytes() + self.used()) * _SHARE_OF_AVAILABLE)
        return min(self.limit or available, available)

    @contextmanager
    def watch(self, resident: Resident, measure: bool) -> Iterator[None]:
        if not measure and self.limit is None:
            yield
            return
        self._counter.resident = total_bytes(tensor for tensor in resident() if not self._counter.knows(tensor))
        self._counter.limit = self.capacity() if measure or self.limit is None else self.limit
        self._counter.peak = 0
        self._counter.add(0)
        with self._counter:
            yield

    def used(self) -> int:
        return self._counter.resident + self._counter.live

    def peak(self) -> int:
        return self._counter.peak

    def release(self) -> None:
        gc.collect()

    def close(self) -> None:
        """Nothing outlasts a watched block."""


class _Counter(TorchDispatchMode):
    """Follows each storage that an operation makes until it is freed, which may be after the mode has been left."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.resident = self.live = self.peak = self.limit = 0
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for output in result if isinstance(result, list | tuple) else (result,):
            if _is_dense(output) and not self.knows(output):
                storage = output.untyped_storage()
                if not any(_is_dense(arg) and arg.untyped_storage() is storage for arg in args):
                    self._follow(storage)
        return result

    def knows(self, tensor: Tensor) -> bool:
        return _is_dense(tensor) and id(tensor.untyped_storage()) in self._storages

    def add(self, size: int) -> None:
        self.live += size
        used = self.resident + self.live
        self.peak = max(self.peak, used)
        if used > self.limit:
            raise torch.OutOfMemoryError(
                f"CPU out of memory: tensors need {format_bytes(used)}, and the limit is {format_bytes(self.limit)}."
            )

    def _follow(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def forget(_: object) -> None:
            del self._storages[key]
            self.live -= size

        self._storages[key] = weakref.ref(storage, forget)
        self.add(size)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not torch.nn.parameter.is_lazy(value)


def available_bytes() -> int:
    """What the machine has free, or what the process's control group (a container, a Slurm job) still allows."""
    available: int = psutil.virtual_memory().available
    resident: int = psutil.Process().memory_info().rss
    return max(0, min([available, *(limit - resident for limit in units.memory_limits())]))


class CudaMemory(Memory):
    headroom = 0.1  # the limit applies to reserved memory, which fragmentation puts above allocated memory

    def __init__(self, device: torch.device, limit: int | None) -> None:
        super().__init__(limit)
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._total: int = torch.cuda.get_device_properties(self._index).total_memory
        self._own_fraction = torch.cuda.get_per_process_memory_fraction(self._index)
        self._enforced: int | None = None

    def capacity(self) -> int:
        free, _ = torch.cuda.mem_get_info(self._index)
        allowed = self.limit or int(self._own_fraction * self._total)
        return min(allowed, free + torch.cuda.memory_reserved(self._index))

    @contextmanager
    def watch(self, resident: Resident, measure: bool) -> Iterator[None]:
        self._enforce(self.limit)
        if measure:
            torch.cuda.reset_peak_memory_stats(self._index)
        yield

    def used(self) -> int:
        return torch.cuda.memory_allocated(self._index)

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated(self._index)

    def release(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def close(self) -> None:
        self._enforce(None)

    def _enforce(self, limit: int | None) -> None:
        if limit != self._enforced:
            torch.cuda.empty_cache()  # the fraction is checked only when the cache has to grow
            fraction = self._own_fraction if limit is None else min(1.0, limit / self._total)
            torch.cuda.set_per_process_memory_fraction(fraction, self._index)
            self._enforced = limit


def memory_of(device: torch.device, limit: int | None) -> Memory:
    if device.type == "cuda":
        return CudaMemory(device, limit)
    if device.type == "cpu":
        return CpuMemory(limit)
    raise UsageError(f"isobatch cannot measure the memory of a {device.type} device. Use accelerator='cuda' or 'cpu'.")
