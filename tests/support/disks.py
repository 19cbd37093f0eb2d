"""Small disks that a test can fill. Mounting one needs root."""

import errno
import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def small_disk(folder, size="32m"):
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "none", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def resize(folder, size):
    subprocess.run(["mount", "-o", f"remount,size={size}", folder], check=True)


@contextmanager
def filled(folder):
    filler = folder / "filler"
    with pytest.raises(OSError) as refusal, filler.open("wb", buffering=0) as file:
        while file.write(bytes(2**16)):
            pass
    assert refusal.value.errno == errno.ENOSPC
    try:
        yield
    finally:
        filler.unlink()
