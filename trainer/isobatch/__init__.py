"""Trains a model to the same result whatever the memory and the number of devices.

The names in `__all__` are the public interface. Those that need torch load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from isobatch.errors import (
    DivergedError,
    DoesNotFitError,
    InexactSplitError,
    LateAuditError,
    ResumeError,
    SplitWarning,
    UsageError,
)
from isobatch.plan import BatchPlan, solve
from isobatch.scaling import scale_lr

if TYPE_CHECKING:
    from isobatch.adapters.lightning.resume import ExactResume
    from isobatch.adapters.lightning.stats import StatsMonitor
    from isobatch.adapters.plain.fitting import fit_to_memory
    from isobatch.keyed import keyed_dropout
    from isobatch.trainer import Trainer

PROTOCOL = 6
"""The version of all that passes between a sweep's controller, its agents and its commands.

They refuse to work with another number, so raise it with any change to a route or a message.
"""

__all__ = [
    "PROTOCOL",
    "BatchPlan",
    "DivergedError",
    "DoesNotFitError",
    "ExactResume",
    "InexactSplitError",
    "LateAuditError",
    "ResumeError",
    "SplitWarning",
    "StatsMonitor",
    "Trainer",
    "UsageError",
    "fit_to_memory",
    "keyed_dropout",
    "scale_lr",
    "solve",
]

_LAZY = {
    "ExactResume": "isobatch.adapters.lightning.resume",
    "StatsMonitor": "isobatch.adapters.lightning.stats",
    "Trainer": "isobatch.trainer",
    "fit_to_memory": "isobatch.adapters.plain.fitting",
    "keyed_dropout": "isobatch.keyed",
}
_NEED_LIGHTNING = ("ExactResume", "StatsMonitor", "Trainer")


def __getattr__(name: str) -> Any:
    """Import a public name that needs torch. Raises `UsageError` if the libraries are not ones that it works with."""
    if name in _LAZY:
        private_names = import_module("isobatch.private_names")
        if name in _NEED_LIGHTNING:
            private_names.require_supported_libraries()
        elif name != "keyed_dropout":  # It works with any torch.
            private_names.require_supported_libraries(private_names.TORCH_ONLY)
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'isobatch' has no attribute {name!r}")
