"""Lends a program the agent's `isobatch`, so that the program's Python needs nothing of ours."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec

TYPE_CHECKING = False  # Every Python that a program starts imports this module, and `typing` is slow to import.
if TYPE_CHECKING:
    from typing import Any

ISOBATCH_PARENT = "ISOSWEEP_ISOBATCH_PARENT"
"""The environment variable that names the folder which holds the agent's `isobatch`."""


class IsobatchFinder:
    """Finds the agent's `isobatch`, whatever version the program's environment has, and nothing else in its folder."""

    def __init__(self) -> None:
        self._folder = os.environ[ISOBATCH_PARENT]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "isobatch":
            return None
        if find_spec("lightning") is None and find_spec("pytorch_lightning") is not None:
            aliases = import_module("isosweep.script.patches.lightning_alias")
            sys.meta_path.insert(0, aliases.AliasImporter(aliases.TO_PYTORCH_LIGHTNING))
        return PathFinder.find_spec(name, [self._folder])
