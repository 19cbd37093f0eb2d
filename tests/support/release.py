"""The first release, from the repository's history."""

import os
import subprocess

import pytest

from support.paths import REPOSITORY

COMMIT = "60b1e7c"


def unpack(folder):
    """The variables under which `sweep` is the released one."""
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", COMMIT], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the repository's history, as far back as {COMMIT}")
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)
    return {
        "PYTHONPATH": os.pathsep.join(str(folder / name) for name in ("orchestrator", "trainer")),
        # Its agent appends to the trial's file, and would tear a line that is printed in several writes.
        "PYTHONUNBUFFERED": "",
    }
