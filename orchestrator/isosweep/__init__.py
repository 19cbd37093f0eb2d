"""Hyperparameter sweeps whose results do not depend on the machine.

`launch` and `load` do from Python what the `sweep` command does, and `report` logs a metric inside a trial.
"""

from isosweep.script.reporting import report

TYPE_CHECKING = False  # Every Python that a program starts imports this module, and `typing` is slow to import.
if TYPE_CHECKING:
    from isosweep.python.launching import launch
    from isosweep.python.sweep import load

__all__ = ["launch", "load", "report"]

_LAZY = {"launch": "isosweep.python.launching", "load": "isosweep.python.sweep"}


def __getattr__(name: str) -> object:
    """Import a public name that needs other libraries."""
    if name not in _LAZY:
        raise AttributeError(f"module 'isosweep' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> "list[str]":
    return sorted({*globals(), *__all__})
