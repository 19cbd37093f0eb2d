"""Makes `pytorch_lightning` another name for `lightning.pytorch` inside a program whose trainer is replaced.

The two packages have the same code but separate classes, and `isobatch.Trainer` works only with those of `lightning`.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec

TYPE_CHECKING = False  # Every Python that such a program starts imports this module, and `typing` is slow to import.
if TYPE_CHECKING:
    from typing import Any

_ALIASES = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}


def _real_name(name: str) -> str:
    package, dot, rest = name.partition(".")
    return _ALIASES[package] + dot + rest


class AliasImporter:
    """Finds and loads a module under an alias, by putting the real module in its place."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _ALIASES:
            return None
        if name not in _ALIASES and find_spec(_real_name(name)) is None:
            return None
        loader: Any = self
        return ModuleSpec(name, loader)

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python make an empty module, which `exec_module` replaces."""

    def exec_module(self, module: Any) -> None:
        if find_spec("lightning") is None:
            raise ImportError(
                f"replace_trainer needs isosweep in the program's Python. Install it for {sys.executable}."
            )
        sys.modules[module.__name__] = import_module(_real_name(module.__name__))
