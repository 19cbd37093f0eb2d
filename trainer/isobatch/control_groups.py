"""The memory limits of a container or a Slurm job."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def memory_limits() -> Iterator[int]:
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            file = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
            for folder in (Path(group), *Path(group).parents) if file else ():
                with suppress(OSError, ValueError):  # absent, or "max"
                    yield int(Path(f"/sys/fs/cgroup/{controllers}{folder}/{file}").read_text())
