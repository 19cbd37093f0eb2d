"""A device's memory: measuring it, limiting it, and needing less of it."""

import torch

from isobatch.errors import UsageError
from isobatch.memory.base import Memory
from isobatch.memory.cpu import CpuMemory
from isobatch.memory.cuda import CudaMemory


def memory_of(device: torch.device, limit: int | None) -> Memory:
    if device.type == "cuda":
        return CudaMemory(device, limit)
    if device.type == "cpu":
        return CpuMemory(limit)
    raise UsageError(f"isobatch cannot measure the memory of a {device.type} device. Use accelerator='cuda' or 'cpu'.")
