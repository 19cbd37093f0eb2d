"""Keeps the arguments of `fit_to_memory` on a model's layers, and combines them with a trial's.

They are plain values in an attribute. So a copy of the model has them too, and its pickle loads without isobatch.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from isobatch.adapters.plain.hook import LoopHook
from isobatch.libraries import loaded
from isobatch.options import SplitOptions

Settings = Mapping[str, Any]

_ATTRIBUTE = "_isobatch_fit_to_memory"
_LIMITS = ("memory_limit", "max_micro_batch")
_NAMES = (*_LIMITS, "split", "randomness", "batch_norm_group")


def store(model: nn.Module, options: SplitOptions) -> None:
    """Give the model and all of its layers these options."""
    settings = {name: getattr(options, name) for name in _NAMES}
    for layer in model.modules():
        vars(layer)[_ATTRIBUTE] = settings


def stored(module: nn.Module) -> Settings | None:
    """Return what the module was given, or None. A compiled one has that of its layers, whose calls it hides."""
    is_compiled = isinstance(module, loaded("torch._dynamo", "OptimizedModule"))
    layers = module.modules() if is_compiled else [module]
    return next((vars(layer)[_ATTRIBUTE] for layer in layers if _ATTRIBUTE in vars(layer)), None)


def are_stored_inside(module: nn.Module) -> bool:
    """Return whether the module or any of its layers was given settings."""
    return any(_ATTRIBUTE in vars(layer) for layer in module.modules())


def options_of(settings: Settings, hook: LoopHook | None) -> SplitOptions:
    """Return the options for a module with these settings. A trial's limits apply where they are stricter."""
    if hook is None:
        return SplitOptions(**settings)
    values = {**settings, **hook.split_options, "equal_micro_batches": hook.limits["equal_micro_batches"]}
    for name in _LIMITS:
        values[name] = min(filter(None, [settings.get(name), hook.limits[name]]), default=None)
    return SplitOptions(**values, failed_modes=tuple(hook.failed_modes))
