"""Describes this machine's cores, memory and GPUs, without importing torch.

What it says of GPUs comes from NVIDIA's driver, through NVML. Asking starts no CUDA context, and with no driver every
answer is empty.
"""

import os
import socket
import subprocess
import zlib
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cache
from typing import Any, NamedTuple

import psutil
import pynvml

from isobatch import units

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_REAL_CUDA_VARIABLES = (
    _VISIBLE_DEVICES,
    "CUDA_DEVICE_ORDER",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_MANAGED_FORCE_DEVICE_ALLOC",
)


class ProcessMemory(NamedTuple):
    """Says how much memory a process holds."""

    pid: int
    name: str
    memory_bytes: int


def host_id() -> str:
    """Return a short name for this machine that is safe in a path."""
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def git_commit() -> str | None:
    """Return the commit that the working folder has checked out, or None if git cannot tell."""
    try:
        result = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.strip()


def cpu_count() -> int:
    """Return how many cores this process may run on, or its container's quota if that is less."""
    # Importing joblib sets this option of Intel's OpenMP, which the trials of an agent must not inherit from it.
    had_openmp_option = "KMP_INIT_AT_FORK" in os.environ
    import joblib  # It is slow to import, and most commands do without it.

    if not had_openmp_option:
        os.environ.pop("KMP_INIT_AT_FORK", None)
    return int(joblib.cpu_count())


def memory_bytes() -> int:
    """Return this machine's memory, or the limit of this process's control group if that is less."""
    return min([psutil.virtual_memory().total, *units.memory_limits()])


def largest_processes(count: int) -> list[ProcessMemory]:
    """Return the `count` processes with the most resident memory, with the largest first."""
    processes = []
    for process in psutil.process_iter(["pid", "name", "memory_info"]):
        info = process.info
        if info["memory_info"]:
            processes.append(ProcessMemory(info["pid"], info["name"], info["memory_info"].rss))
    processes.sort(key=lambda process: process.memory_bytes, reverse=True)
    return processes[:count]


def gpu_cards() -> list[tuple[str, list[str]]]:
    """Return each physical GPU's UUID, with the UUIDs of the MIG instances into which it is divided."""
    if not _has_driver():
        return []
    cards = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):  # A job's control group hides the GPUs of other jobs.
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            cards.append((pynvml.nvmlDeviceGetUUID(card), list(_mig_uuids(card))))
    return cards


def has_nvidia_gpu() -> bool:
    """Return whether the driver lists a GPU, or is so broken that it cannot say, as after an update with no reboot."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return isinstance(error, pynvml.NVMLError_LibRmVersionMismatch)
    return bool(gpu_cards())


def driver_version() -> str:
    """Return the version of NVIDIA's driver, or "unknown"."""
    return str(pynvml.nvmlSystemGetDriverVersion()) if _has_driver() else "unknown"


def gpu_usage(uuid: str) -> tuple[int | None, int | None]:
    """Return the bytes that all processes use on a GPU, and the percentage of time that it spends in kernels.

    Either is None if the driver does not tell it. A MIG instance does not tell the percentage.
    """
    if not _has_driver():
        return None, None
    used_bytes = None
    utilisation = None
    with suppress(pynvml.NVMLError):
        device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        used_bytes = pynvml.nvmlDeviceGetMemoryInfo(device).used
        utilisation = pynvml.nvmlDeviceGetUtilizationRates(device).gpu
    return used_bytes, utilisation


def gpu_processes(uuid: str) -> list[ProcessMemory]:
    """Return the processes that compute on a GPU, with how much of its memory they hold."""
    if not _has_driver():
        return []
    try:
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError:
        return []
    return [ProcessMemory(process.pid, _process_name(process.pid), process.usedGpuMemory or 0) for process in processes]


def misspelt_variables() -> list[str]:
    """Return a message for each environment variable that was probably meant to be CUDA_VISIBLE_DEVICES."""
    return [
        f"{name} is set, but CUDA ignores it. Did you mean {_VISIBLE_DEVICES}?"
        for name in sorted(os.environ)
        if name not in _REAL_CUDA_VARIABLES and _resembles_visible_devices(name.upper())
    ]


def _resembles_visible_devices(name: str) -> bool:
    first_word = name.split("_")[0]
    if name.endswith("_VISIBLE_DEVICES") and SequenceMatcher(None, first_word, "CUDA").ratio() < 0.7:
        return False  # It is another vendor's or the container runtime's, such as NVIDIA_VISIBLE_DEVICES.
    lists_devices = name.startswith("CUDA_") and name.endswith(("_DEVICES", "_GPUS"))
    return lists_devices or SequenceMatcher(None, name, _VISIBLE_DEVICES).ratio() > 0.82


@cache
def _has_driver() -> bool:
    """Start NVML on the first call, and return whether that worked."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def _mig_uuids(card: Any) -> Iterator[str]:
    with suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with suppress(pynvml.NVMLError):  # An index need not have an instance.
                yield pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))


def _process_name(pid: int) -> str:
    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return "in another container"
