"""Imports the slow libraries once in the fork server, so that every trial starts with them loaded.

Nothing here may touch CUDA or start wandb-core, since neither survives a fork. Errors are ignored: a broken install is
reported by inventory.py, or by the trial that needs the module.
"""

import atexit
import gc
import numbers
from collections import abc
from contextlib import suppress
from importlib import import_module

from isosweep import _compat


def _import_modules() -> None:
    """Import the runners, the built-in recipes, and what Lightning, torch and wandb would import during any trial."""
    from isosweep.recipes import BUILT_IN_RECIPES

    names = [f"isosweep.trial.{name}" for name in ("main", "recipe.runner", "program.runner", "tasks")]
    names += [f"isosweep.script.{name}" for name in ("lightning.program_hook", "patches.torch", "patches.wandb")]
    for recipe in BUILT_IN_RECIPES.values():
        names += recipe.preload
    names += ["omegaconf", *_compat.TORCH_LATE_IMPORTS, *_compat.WANDB_LATE_IMPORTS]
    for name in names:
        with suppress(Exception):
            import_module(name)


def _fill_abc_caches() -> None:
    """Check the common types against the common abstract classes, so that no trial makes the first such check.

    The first check of a type walks all of the abstract class's subclasses. In a fork, that copies their memory pages.
    """
    import torch
    from torchmetrics import Metric

    for common_type in (torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str, list, tuple, dict):
        for abstract_class in (abc.Mapping, abc.Sequence, abc.Iterable, abc.Sized, numbers.Number, Metric):
            issubclass(common_type, abstract_class)


gc.disable()  # Importing makes little garbage, and looking for it takes a fifth of the time.
for _step in (_import_modules, _compat.cache_wandb_package_list, _fill_abc_caches):
    with suppress(Exception):
        _step()
gc.freeze()  # A trial's collections then neither scan these objects nor copy their pages.
atexit.register(gc.unfreeze)  # Otherwise libraries such as Triton report their objects as leaked.
gc.enable()
