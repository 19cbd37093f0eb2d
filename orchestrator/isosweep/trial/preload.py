"""Imported once by the fork server, so that trials start warm. Nothing here may touch CUDA or start wandb-core."""

import gc
import numbers
from collections import abc
from contextlib import suppress
from importlib import import_module

_MODULES = ("isosweep.trial.recipe_runner", "torch._dynamo", "isobatch.recipes.hubert.assemble")
_IMPORTED_LATE = ("omegaconf", "torch.utils.serialization.config", "wandb.sdk.lib.gitlib")
"""By Lightning, torch and wandb, in the course of any trial."""


def _list_packages_once() -> None:
    """W&B reads every installed package's metadata for each run. Those loaded here stay as they are, in any case."""
    util = import_module("wandb.util")
    packages = list(util.working_set())
    vars(util)["working_set"] = lambda: iter(packages)


def _fill_abc_caches() -> None:
    """A type's first `isinstance` against an abstract class walks, and so copies, the pages of all its subclasses."""
    torch = import_module("torch")
    for kind in (torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str, list, tuple, dict):
        for abstract in (abc.Mapping, abc.Sequence, abc.Iterable, abc.Sized, numbers.Number):
            issubclass(kind, abstract)
        issubclass(kind, import_module("torchmetrics").Metric)


gc.disable()  # importing makes little garbage, and looking for it takes a fifth of the time
for _name in (*_MODULES, *_IMPORTED_LATE):
    with suppress(Exception):  # a broken install is reported by the survey, or by the trial that needs it
        import_module(_name)
for _work in (_list_packages_once, _fill_abc_caches):
    with suppress(Exception):
        _work()

gc.freeze()  # collections in trials then neither scan these objects nor copy their pages
gc.enable()
