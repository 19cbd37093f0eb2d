"""Python imports this as it starts, since an agent puts this folder first on a program's PYTHONPATH."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _load(name: str, folders: "list[str]") -> None:
    spec = PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        module = sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(module)


_here = os.path.dirname(__file__)  # noqa: PTH120, as pathlib is slow to import
sys.path[:] = [folder for folder in sys.path if folder != _here]
try:
    if sys.version_info >= (3, 9):  # noqa: UP036
        _load("isosweep", [os.path.normpath(f"{_here}/../../..")])  # the agent's copy, whichever is installed here
        import_module("isosweep.script.import_hooks").install()
finally:
    _load("sitecustomize", sys.path)  # the one that this has displaced
