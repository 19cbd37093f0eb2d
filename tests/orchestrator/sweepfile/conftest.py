"""Fixtures that write a sweep file and load it."""

import pytest

from isosweep.sweepfile.loader import load
from support.sweep_files import RECIPE_FILE


@pytest.fixture
def read(tmp_path):
    """Return a function that loads text or bytes as the file s.yaml, and returns the sweep with its warnings."""

    def read(content, *assignments, **overrides):
        path = tmp_path / "s.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load(path, assignments, **overrides)

    return read


@pytest.fixture
def read_sweep(read):
    """Return a function like `read` that returns only the sweep, and loads `RECIPE_FILE` by default."""

    def read_sweep(content=RECIPE_FILE, *assignments):
        return read(content, *assignments).sweep

    return read_sweep
