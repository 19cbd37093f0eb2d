"""Reads a step's code to find what it may call, where that must be known before the step runs."""

import dis
import inspect
import sys
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from lightning.pytorch import LightningModule

from isobatch.libraries import top_package

_LIBRARIES = {"isobatch", "isosweep", "lightning", "numpy", "torch", "torchmetrics", *sys.stdlib_module_names}
"""The packages whose code is not read."""
_TRAINING_CALLS = frozenset({"backward", "logger", "manual_backward", "optimizers", "trainer"})


def calls_accumulate(module: LightningModule) -> bool:
    """Return whether `training_step`, or a function that it names, has the words `trainer.accumulate`."""
    for code in _reachable_code(module, "training_step"):
        for owner, attribute in pairwise(dis.get_instructions(code)):
            if attribute.argval == "accumulate" and "trainer" in str(owner.argval):
                return True
    return False


def acts_on_training(module: LightningModule) -> bool:
    """Return whether the module's `forward` may run backward or use the trainer, so that it must run once."""
    return any(_TRAINING_CALLS.intersection(code.co_names) for code in _reachable_code(module, "forward"))


def _reachable_code(module: LightningModule, method: str) -> Iterator[CodeType]:
    """Yield the code of the module's method, and of each function that can be reached from it by name."""
    seen: set[FunctionType] = set()
    pending: list[tuple[Any, Any]] = [(inspect.getattr_static(module, method), module)]
    while pending:
        value, owner = pending.pop()
        function = _function_of(value)
        if function is None or function in seen or top_package(function) in _LIBRARIES:
            continue
        seen.add(function)
        codes = list(_with_nested_code(function.__code__))
        yield from codes

        names = {name for code in codes for name in code.co_names}
        named = [function.__globals__[name] for name in names if name in function.__globals__]
        holders = [owner, *type(owner).__mro__] if "super" in names else [owner]
        named += [each for holder in holders for each in _attributes(holder, names)]
        pending += [(each, owner) for each in named]
        for holder in named:  # It may be a helper object or a Python module, whose functions the code calls.
            pending += [(each, holder) for each in _attributes(holder, {*names, "__call__"})]


def _attributes(holder: Any, names: set[str]) -> list[Any]:
    """Return the object's attributes of those names. No property is run."""
    found = [inspect.getattr_static(holder, name, None) for name in names]
    return [attribute for attribute in found if attribute is not None]


def _function_of(value: Any) -> FunctionType | None:
    """Return the plain function behind a method, a partial or a decorated function, or None for anything else."""
    if isinstance(value, partial):
        return _function_of(value.func)
    if inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
        return _function_of(value.__func__)
    function = inspect.unwrap(value) if inspect.isfunction(value) else None
    return function if isinstance(function, FunctionType) else None


def _with_nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested_code(constant)
