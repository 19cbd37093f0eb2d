"""GPU memory, from the caching allocator's statistics and its per-process fraction."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from isobatch.memory.base import Memory, Resident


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
