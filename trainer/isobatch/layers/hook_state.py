"""Finds what the hooks of some layers can read or change, such as a dict in which they collect features."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from isobatch import _compat
from isobatch.batches import containers
from isobatch.step.outside_variables import OutsideVariables
from isobatch.step.snapshot import Snapshot


def state_of_hooks(layers: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Return the hooks' objects and variables by name, in the form that a `Snapshot` takes as its `others`."""
    state: list[Any] = []
    functions = []
    for hook_dicts in (_compat.global_hook_dicts(), *map(_compat.hook_dicts, layers.values())):
        for hook in (each for hooks in hook_dicts for each in hooks.values()):
            if isinstance(hook, partial):
                state += [*hook.args, *hook.keywords.values()]
                hook = hook.func
            state += [hook, getattr(hook, "__self__", None)]
            if inspect.isfunction(hook) or inspect.ismethod(hook):
                functions.append(getattr(hook, "__func__", hook))
                with suppress(ValueError):  # One of its variables has no value yet.
                    variables = inspect.getclosurevars(hook)
                    state += [*variables.nonlocals.values(), *variables.globals.values()]
    state += OutsideVariables((), functions).variables.values()
    return {f"hook state {index}": value for index, value in enumerate(state)}


def has_new_tensors(kept_by_hooks: Snapshot) -> bool:
    """Return whether hooks have kept a tensor since this snapshot of their state was taken."""
    return any(True for _ in containers.tensors(list(kept_by_hooks.changes().values())))
