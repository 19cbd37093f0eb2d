"""Parses and prints byte counts, and reads the memory limit of a container or a Slurm job. It needs no torch."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from isobatch.errors import UsageError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_EXPONENTS = {"k": 1, "m": 2, "g": 3, "t": 4}
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""The file that holds a control group's limit, by the controller's name: none in cgroup v2, and "memory" in v1."""


def parse_bytes(size: int | float | str) -> int:
    """Return the bytes in a number, or in text such as "2GiB" (powers of 1024) or "500MB" (powers of 1000).

    Raises `UsageError` for other text, and for less than one byte.
    """
    count = _parse_text(size) if isinstance(size, str) else size
    if count is None or isinstance(count, bool) or not 1 <= count < 2**63:
        raise UsageError(f"{size!r} is not a memory size. Write a number of bytes, or a size such as 2GiB or 500MB.")
    return int(count)


def format_bytes(count: float) -> str:
    """Return the count as text such as "1.5 GiB"."""
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 2**power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count:.0f} B"


def memory_limits() -> Iterator[int]:
    """Yield the limit in bytes of each control group that this process is in, and of each group above it."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controller, group = line.split(":", 2)
        if controller not in _LIMIT_FILES:
            continue
        for folder in (Path(group), *Path(group).parents):
            file = Path(f"/sys/fs/cgroup/{controller}{folder}/{_LIMIT_FILES[controller]}")
            with suppress(OSError, ValueError):  # With no limit, the file is absent or says "max".
                yield int(file.read_text())


def _parse_text(text: str) -> float | None:
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        return None
    number, prefix, binary = match.groups()
    if not prefix:
        return float(number)
    base = 1024 if binary else 1000
    multiplier: int = base ** _EXPONENTS[prefix.lower()]
    return float(number) * multiplier
