"""CPU memory, as the bytes of live tensors, counted operation by operation."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from isobatch import control_groups
from isobatch.memory.base import Memory, Resident, total_bytes
from isobatch.units import format_bytes

# Kernels' scratch space, the allocator's slack and other processes are not counted, so they are left half.
_SHARE_OF_AVAILABLE = 0.5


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
    return max(0, min([available, *(limit - resident for limit in control_groups.memory_limits())]))
