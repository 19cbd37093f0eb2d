"""Byte counts as people write and read them.

The memory limits of a container or a Slurm job.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from isobatch.errors import UsageError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_bytes(size: int | float | str) -> int:
    """Bytes in `size`: a number, or text such as "2GiB" (powers of 1024) or "500MB" (powers of 1000)."""
    count = 0.0
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip()):
            number, prefix, binary = match.groups()
            count = float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    elif not isinstance(size, bool):
        count = size
    if not 1 <= count < 2**63:
        raise UsageError(f"{size!r} is not a memory size. Write a number of bytes, or a size such as 2GiB or 500MB.")
    return int(count)


def format_bytes(count: float) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 2**power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count:.0f} B"


def memory_limits() -> Iterator[int]:
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            file = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
            for folder in (Path(group), *Path(group).parents) if file else ():
                with suppress(OSError, ValueError):  # absent, or "max"
                    yield int(Path(f"/sys/fs/cgroup/{controllers}{folder}/{file}").read_text())
