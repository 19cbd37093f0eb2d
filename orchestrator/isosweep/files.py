"""Writes a file so that nobody ever sees a part of it, and gives a file a second name."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path, *, mode: int = 0o666, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that is synced to disk and renamed to `path` when the block ends.

    If the block raises, `path` is left as it was. The file has the permissions `mode`, less the umask, from the moment
    it is created. With `overwrite=False` a file that is already at `path` stays, so of two processes that race to
    write it, the first one wins.
    """
    temporary = path.parent / f".isosweep-{os.urandom(8).hex()}.part"
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if overwrite:
            temporary.replace(path)
        else:
            with suppress(FileExistsError):
                os.link(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    """Make `target` a hard link to `source`, or else a copy of it. A `target` that exists is left as it is."""
    with suppress(OSError):
        target.hardlink_to(source)
    if not target.exists():  # Some file systems have no hard links, and the two may be on different ones.
        shutil.copyfile(source, target)
