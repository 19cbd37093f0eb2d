"""Installs the import hooks in a program. Python runs this as it starts, since its folder is on PYTHONPATH."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _load(name: str, folders: "list[str]") -> None:
    """Import the module from those folders, whatever else `sys.path` has under that name."""
    spec = PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        module = sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(module)


_here = os.path.dirname(__file__)  # noqa: PTH120, as pathlib is slow to import
sys.path[:] = [folder for folder in sys.path if folder != _here]
try:
    if sys.version_info >= (3, 9):  # noqa: UP036
        _load("isosweep", [os.path.normpath(f"{_here}/../../..")])  # It is the agent's copy, not this Python's.
        sys.meta_path.insert(0, import_module("isosweep.script.lending").IsobatchFinder())
        import_module("isosweep.script.import_hooks").install()
finally:
    _load("sitecustomize", sys.path)  # The user's own, which this one has displaced, still runs.
