"""Finds the objects outside a module in which its steps may collect their outputs."""

import inspect
from collections import deque
from functools import cache
from types import CodeType
from typing import Any

from lightning.pytorch import LightningModule

from isobatch.batches.objects import is_plain_object

_STEPS = ("training_step", "validation_step", "test_step")


def outside_state(module: LightningModule) -> dict[str, Any]:
    """Return, by name, the containers and plain objects that the steps name as variables, and the callbacks' state.

    A `Snapshot` takes them as its `others`. The data module counts as a callback.
    """
    state: dict[str, Any] = {}
    for step in _STEPS:
        function = inspect.unwrap(getattr(type(module), step))
        if inspect.isfunction(function):
            state |= {name: function.__globals__.get(name) for name in _names_in(function.__code__)}
            state |= inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
    state = {name: value for name, value in state.items() if _may_collect(value)}
    trainer: Any = module.trainer
    for index, owner in enumerate([trainer.datamodule, *trainer.callbacks]):
        if type(owner).__module__.partition(".")[0] not in ("builtins", "isobatch", "isosweep", "lightning"):
            state[f"{type(owner).__name__}[{index}]"] = vars(owner)
    return state


@cache
def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)


def _may_collect(value: Any) -> bool:
    return isinstance(value, list | dict | set | deque) or is_plain_object(value)
