"""What NVIDIA's driver says about the GPUs. Asking starts no CUDA context, and with no driver every answer is empty."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import psutil
import pynvml


@cache
def _has_driver() -> bool:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return True
    return False


def cards() -> list[tuple[str, list[str]]]:
    """Each card's UUID, with the names of the MIG instances that it is cut into."""
    found = []
    for index in range(pynvml.nvmlDeviceGetCount() if _has_driver() else 0):
        with suppress(pynvml.NVMLError):  # a job's control group hides the cards of other jobs
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            found.append((pynvml.nvmlDeviceGetUUID(card), list(_instances(card))))
    return found


def _instances(card: Any) -> Iterator[str]:
    with suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with suppress(pynvml.NVMLError):  # the places need not all be filled
                yield pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))


def usage(uuid: str) -> tuple[int | None, int | None]:
    """Bytes in use by all processes, and the percentage of time in kernels, which a MIG instance does not tell."""
    used = busy = None
    with suppress(pynvml.NVMLError):
        if _has_driver():
            device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            used = pynvml.nvmlDeviceGetMemoryInfo(device).used
            busy = pynvml.nvmlDeviceGetUtilizationRates(device).gpu
    return used, busy


def holders(uuid: str) -> list[tuple[int, str, int]]:
    """(process id, name, bytes) of those that compute on it."""
    with suppress(pynvml.NVMLError):
        if _has_driver():
            found = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(uuid))
            return [(each.pid, _name(each.pid), each.usedGpuMemory or 0) for each in found]
    return []


def _name(pid: int) -> str:
    with suppress(psutil.Error):
        return psutil.Process(pid).name()
    return "in another container"
