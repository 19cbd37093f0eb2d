"""Measures and limits the memory that this process's tensors take, on a GPU or on the CPU."""

import gc
import logging
import os
import resource
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from isobatch import _compat
from isobatch.allocation_counter import AllocationCounter, Counted
from isobatch.errors import DoesNotFitError, UsageError
from isobatch.patching import replaced
from isobatch.units import format_bytes, memory_limits

ResidentTensors = Callable[[], Iterable[Tensor]]
"""A function that lists the tensors which count as on the device though they were made outside any watched block."""

RunOperator = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""A function that runs one of the dispatcher's operators with those arguments and keywords."""

T = TypeVar("T")

log = logging.getLogger("isobatch")

_OUT_OF_MEMORY_TEXTS = (
    "out of memory",
    "_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "can't allocate",
    "bad_alloc",
    # Many kernels refuse a tensor of more than 2**31 elements.
    "canUse32BitIndexMath",
    "32-bit index",
    "less than INT_MAX elements",
)
_AMBIGUOUS_TEXTS = (
    "unable to find an engine",
    "Unable to find a valid cuDNN algorithm",
    "CUDNN_STATUS_NOT_INITIALIZED",
    "CUBLAS_STATUS_NOT_INITIALIZED",
    "CUFFT_INTERNAL_ERROR",
)
"""The error texts that a library gives when it has no room for its workspace, and for other reasons too."""
_MAX_WAIT_SECONDS = 60
"""How long to wait for another process to give back the memory without which nothing fits."""
_MIN_TAKEN_SHARE = 0.1
"""The least share of a GPU that is put down to another process, since libraries allocate outside torch too."""
_MAX_CONTEXT_BYTES = 2**30
_MIN_ALLOWED_BYTES = 2**30
"""The least room that a process is left for threads and libraries, which reserve it and hardly use it."""
_USABLE_FRACTION = 0.5
"""How much of the CPU's available memory tensors may take.

The rest is for what is not counted: kernels' scratch space, the allocator's slack and other processes.
"""


class Memory(ABC):
    """Measures and limits the bytes that this process's tensors take on one device."""

    headroom: float
    """The fraction of the room for activations that a plan leaves unused."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        """The bytes past which a block in `watch` raises `torch.OutOfMemoryError`. It may be changed at any time."""

    @abstractmethod
    def capacity(self) -> int:
        """Return the most bytes that tensors may take: `limit`, or what the device can give if that is less."""

    @abstractmethod
    def watch(self, resident: ResidentTensors, measure: bool) -> AbstractContextManager[None]:
        """Enforce the limit on a block. With `measure`, `used` and `peak` describe the block."""

    @contextmanager
    def watch_operators(self, measure: bool) -> Iterator[RunOperator]:
        """Watch a block whose own dispatch mode runs each operator with the function that this gives.

        That spares the CPU a second mode, which would cost each operator as much again.
        """
        with self.watch(tuple, measure):
            yield run_operator

    @abstractmethod
    def used(self) -> int:
        """Return the bytes that tensors take now."""

    @abstractmethod
    def peak(self) -> int:
        """Return the most bytes taken during the latest measured block."""

    @abstractmethod
    def release(self) -> None:
        """Free what a failed pass left behind."""

    def close(self) -> None:  # noqa: B027
        """Stop limiting the process, if the limit outlasts `watch`."""

    def adopt(self, tensors: Iterable[Tensor]) -> None:  # noqa: B027
        """Count these tensors as on the device for as long as they live. A GPU knows that by itself."""

    def counting(self, counted: Counted) -> AbstractContextManager[None]:
        """Say which of a block's new tensors are on the device, and which on the host. A GPU knows that by itself."""
        return nullcontext()

    def taken_bytes(self) -> int:
        """Return by how much other processes have lowered the capacity, or 0 if that is little or not known."""
        return 0

    def wait_for_other_processes(self) -> bool:
        """If other processes have taken memory, wait a while, and return whether they have given it back."""
        taken = self.taken_bytes()
        if not taken:
            return False
        log.info("Another process has taken %s of the GPU. Waiting up to %g s.", format_bytes(taken), _MAX_WAIT_SECONDS)
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.1)
            if not self.taken_bytes():
                return True
        return False

    def does_not_fit(self, message: str) -> DoesNotFitError:
        """Return an error with that message, which also says if other processes have taken memory."""
        taken = self.taken_bytes()
        if not taken:
            return DoesNotFitError(message)
        error = DoesNotFitError(f"Another process has taken {format_bytes(taken)} of the GPU. {message}")
        error.memory_was_taken = True
        return error

    def reserve(self, sizes: Sequence[int]) -> bool:
        """Make sure that no other process can take the room for tensors of these sizes. Return whether it is there."""
        return True


def run_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run one of the dispatcher's operators, and count nothing."""
    return operator(*args, **kwargs)


def memory_of(device: torch.device, limit: int | None) -> Memory:
    """Return the device's `Memory`, with a limit in bytes or none. Raises `UsageError` for another kind of device."""
    if device.type == "cuda":
        return CudaMemory(device, limit)
    if device.type == "cpu":
        return CpuMemory(limit)
    raise UsageError(f"isobatch cannot measure the memory of a {device.type} device. Use a CUDA GPU or the CPU.")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error is a failed allocation, which libraries under torch report as a plain RuntimeError."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if type(error) not in (RuntimeError, torch.AcceleratorError):
        return False
    return any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS) or may_have_other_cause(error)


def may_have_other_cause(error: BaseException) -> bool:
    """Return whether an error that `is_out_of_memory` accepts is also raised where memory is not short."""
    return any(text in str(error) for text in _AMBIGUOUS_TEXTS)


def unless_out_of_memory(function: Callable[[], T]) -> T | None:
    """Return the function's result, or None if it runs out of memory.

    The error is not passed on, because its traceback keeps the failed pass's tensors alive.
    """
    try:
        return function()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return None


def total_bytes(tensors: Iterable[Tensor]) -> int:
    """Return the size of the tensors' elements. A sparse one counts its values, and an uninitialised one nothing."""
    stored = (_compat.sparse_values(tensor) if tensor.is_sparse else tensor for tensor in tensors)
    return sum(tensor.nbytes for tensor in stored if not torch.nn.parameter.is_lazy(tensor))


def trained(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return the parameters that get a gradient and have been initialised."""
    return [each for each in parameters if each.requires_grad and not torch.nn.parameter.is_lazy(each)]


class CpuMemory(Memory):
    """Counts the bytes of live tensors, operation by operation.

    Counting slows every operation, so it is on only while measuring or when there is a limit.
    """

    headroom = 0.03

    def __init__(self, limit: int | None) -> None:
        super().__init__(limit)
        self._counter = AllocationCounter()
        with torch.inference_mode(False), torch.enable_grad():
            self._old_leaf = torch.zeros((), device="cpu", requires_grad=True)
            self._old_operation = self._old_leaf * 2

    def capacity(self) -> int:
        available = int((available_bytes() + self.used()) * _USABLE_FRACTION)
        return min(self.limit or available, available)

    @contextmanager
    def watch(self, resident: ResidentTensors, measure: bool) -> Iterator[None]:
        if not measure and self.limit is None:
            yield
            return
        with self._limiting(resident, measure), self._counter:
            yield

    @contextmanager
    def watch_operators(self, measure: bool) -> Iterator[RunOperator]:
        if not measure and self.limit is None:
            yield run_operator
            return
        with self._limiting(tuple, measure):
            yield self._counter.run

    @contextmanager
    def _limiting(self, resident: ResidentTensors, measure: bool) -> Iterator[None]:
        counter = self._counter
        counter.resident = total_bytes(tensor for tensor in resident() if not counter.is_tracked(tensor))
        counter.limit = self.capacity() if measure or self.limit is None else self.limit
        counter.peak = 0
        counter.add(0)  # The tensors that exist already may be over the limit.
        with _refusing_huge_allocations() if measure else nullcontext():
            yield

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._counter.adopt(tensor)

    def counting(self, counted: Counted) -> AbstractContextManager[None]:
        return replaced(self._counter, "counted", counted)

    def used(self) -> int:
        return self._counter.resident + self._counter.live

    def peak(self) -> int:
        return self._counter.peak

    def release(self) -> None:
        self._drain_backward_queue()
        gc.collect()

    def _drain_backward_queue(self) -> None:
        """Free what a failed backward pass had queued on this thread, and with that the rest of its graph.

        Autograd takes the newest operations first. So it drops all of those on its way to one that is older.
        """
        with torch.inference_mode(False):
            torch.autograd.grad(self._old_operation, self._old_leaf, retain_graph=True)


@contextmanager
def _refusing_huge_allocations() -> Iterator[None]:
    """Make an allocation fail if the machine cannot give it, since the counter sees a tensor only once it is filled.

    The kernel would otherwise grant it, and then kill the process.
    """
    if sys.platform != "linux":
        yield
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = _read_kernel_figure("/proc/self/status", "VmData") + max(available_bytes(), _MIN_ALLOWED_BYTES)
    if soft != resource.RLIM_INFINITY and soft <= limit:
        yield
        return
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def available_bytes() -> int:
    """Return what the machine has free, or less if the process's container or Slurm job allows less."""
    if sys.platform != "linux":  # Only the whole memory is known there.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = _read_kernel_figure("/proc/meminfo", "MemAvailable")
    resident = _read_kernel_figure("/proc/self/status", "VmRSS")
    for limit in memory_limits():
        available = min(available, limit - resident)
    return max(0, available)


def _read_kernel_figure(file: str, name: str) -> int:
    """Return the bytes on the file's line `NAME: 123 kB`. psutil would do this, but a script's Python may lack it."""
    _, _, rest = Path(file).read_bytes().partition(f"\n{name}:".encode())
    return int(rest.split()[0]) * 1024


class CudaMemory(Memory):
    """Reads the caching allocator's statistics, and limits it through its per-process fraction."""

    headroom = 0.1  # The limit applies to reserved memory, which fragmentation puts above allocated memory.

    def __init__(self, device: torch.device, limit: int | None) -> None:
        super().__init__(limit)
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._total: int = torch.cuda.get_device_properties(self._index).total_memory
        self._original_fraction = torch.cuda.get_per_process_memory_fraction(self._index)
        self._enforced_limit: int | None = None

    def capacity(self) -> int:
        free, _ = torch.cuda.mem_get_info(self._index)
        return min(self._allowed_bytes(), free + torch.cuda.memory_reserved(self._index))

    def taken_bytes(self) -> int:
        context_bytes = min(_MAX_CONTEXT_BYTES, self._total // 8)  # CUDA itself takes about this for each process.
        expected = min(self._allowed_bytes(), self._total - context_bytes)
        missing = expected - self.capacity()
        return missing if missing > _MIN_TAKEN_SHARE * expected else 0

    def reserve(self, sizes: Sequence[int]) -> bool:
        cached = torch.cuda.memory_reserved(self._index) - self.used()
        if cached * (1 - self.headroom) >= sum(sizes):
            return True
        device = torch.device("cuda", self._index)  # What is freed stays in the allocator's cache.
        return (
            unless_out_of_memory(lambda: [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes])
            is not None
        )

    @contextmanager
    def watch(self, resident: ResidentTensors, measure: bool) -> Iterator[None]:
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

    def _allowed_bytes(self) -> int:
        return self.limit or int(self._original_fraction * self._total)

    def _enforce(self, limit: int | None) -> None:
        if limit != self._enforced_limit:
            torch.cuda.empty_cache()  # The fraction is checked only when the cache has to grow.
            fraction = self._original_fraction if limit is None else min(1.0, limit / self._total)
            torch.cuda.set_per_process_memory_fraction(fraction, self._index)
            self._enforced_limit = limit
