"""Gives one copy of Lightning both of its names, `lightning.pytorch` and `pytorch_lightning`, inside a program.

The two packages have the same code but separate classes. `isobatch.Trainer` imports the first, and works only with
modules of the same copy.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec

TYPE_CHECKING = False  # Every Python that such a program starts imports this module, and `typing` is slow to import.
if TYPE_CHECKING:
    from typing import Any

TO_LIGHTNING = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}
"""The real name of each alias, in an environment that has `lightning`."""
TO_PYTORCH_LIGHTNING = {
    "lightning.pytorch": "pytorch_lightning",
    "lightning.fabric": "lightning_fabric",
    "lightning": "pytorch_lightning",
}
"""The real name of each alias, in an environment that has only `pytorch_lightning`. The first match counts."""


class AliasImporter:
    """Finds and loads a module under an alias, by putting the real module in its place."""

    def __init__(self, real_names: dict[str, str]) -> None:
        self._real_names = real_names

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        real_name = self._real_name(name)
        if real_name is None or (name not in self._real_names and find_spec(real_name) is None):
            return None
        loader: Any = self
        return ModuleSpec(name, loader, loader_state=real_name)

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python make an empty module, which `exec_module` replaces."""

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)

    def _real_name(self, name: str) -> str | None:
        for alias, real_name in self._real_names.items():
            if f"{name}.".startswith(f"{alias}."):
                return real_name + name.removeprefix(alias)
        return None
