"""What can be learnt about this machine without importing torch."""

import os
import socket
import subprocess
import zlib
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path

import psutil

from isobatch import control_groups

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
    return min([psutil.virtual_memory().total, *control_groups.memory_limits()])


def largest_processes(count: int) -> list[tuple[int, str, int]]:
    """(process id, name, resident bytes), the largest first."""
    found = (process.info for process in psutil.process_iter(["pid", "name", "memory_info"]))
    sized = [(info["pid"], info["name"], info["memory_info"].rss) for info in found if info["memory_info"]]
    return sorted(sized, key=lambda row: -row[2])[:count]
