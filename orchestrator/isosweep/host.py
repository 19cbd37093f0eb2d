"""What can be learnt about this machine without importing torch.

What NVIDIA's driver says about the GPUs. Asking starts no CUDA context, and with no driver every answer is empty.
"""

import os
import socket
import subprocess
import zlib
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import pynvml

from isobatch import units

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_REAL_NAMES = (_VISIBLE, "CUDA_DEVICE_ORDER", "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_MANAGED_FORCE_DEVICE_ALLOC")


def host_id() -> str:
    """Return a short name for this machine that is safe in a path."""
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def git_commit() -> str | None:
    """Of the working folder."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            ["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=5, check=True
        ).stdout.strip()
    return None


def misspelt_variables() -> list[str]:
    """A message for each environment variable that was probably meant to be CUDA_VISIBLE_DEVICES."""
    return [
        f"{name} is set, but CUDA ignores it. Did you mean {_VISIBLE}?"
        for name in sorted(os.environ)
        if name not in _REAL_NAMES and _resembles_visible(name.upper())
    ]


def _resembles_visible(name: str) -> bool:
    if name.endswith("_VISIBLE_DEVICES") and SequenceMatcher(None, name.split("_")[0], "CUDA").ratio() < 0.7:
        return False  # another vendor's or the container runtime's, such as NVIDIA_VISIBLE_DEVICES
    lists_devices = name.startswith("CUDA_") and name.endswith(("_DEVICES", "_GPUS"))
    return lists_devices or SequenceMatcher(None, name, _VISIBLE).ratio() > 0.82


def cpu_count() -> int:
    """Those that this process may run on, or its container's quota if that is less."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, -(-quota // period))
    return count


def memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *units.memory_limits()])


def largest_processes(count: int) -> list[tuple[int, str, int]]:
    """(process id, name, resident bytes), the largest first."""
    found = (process.info for process in psutil.process_iter(["pid", "name", "memory_info"]))
    sized = [(info["pid"], info["name"], info["memory_info"].rss) for info in found if info["memory_info"]]
    return sorted(sized, key=lambda row: -row[2])[:count]


@cache
def _has_driver() -> bool:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return True
    return False


def gpu_cards() -> list[tuple[str, list[str]]]:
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


def gpu_usage(uuid: str) -> tuple[int | None, int | None]:
    """Bytes in use by all processes, and the percentage of time in kernels, which a MIG instance does not tell."""
    used = busy = None
    with suppress(pynvml.NVMLError):
        if _has_driver():
            device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            used = pynvml.nvmlDeviceGetMemoryInfo(device).used
            busy = pynvml.nvmlDeviceGetUtilizationRates(device).gpu
    return used, busy


def gpu_processes(uuid: str) -> list[tuple[int, str, int]]:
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
