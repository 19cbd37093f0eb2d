"""Train a LightningModule to the same result whatever the memory and the number of devices.

The names in `__all__` are the public interface. Those that need torch load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from isobatch.errors import DivergedError, DoesNotFitError, SplitWarning, UsageError
from isobatch.plan import BatchPlan, solve
from isobatch.scaling import scale_lr

if TYPE_CHECKING:
    from isobatch.keyed import keyed_dropout
    from isobatch.trainer import Trainer

__all__ = [
    "BatchPlan",
    "DivergedError",
    "DoesNotFitError",
    "SplitWarning",
    "Trainer",
    "UsageError",
    "keyed_dropout",
    "scale_lr",
    "solve",
]

_LAZY = {"Trainer": "isobatch.trainer", "keyed_dropout": "isobatch.keyed"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'isobatch' has no attribute {name!r}")
