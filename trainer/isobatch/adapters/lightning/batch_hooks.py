"""Finds the user's hooks that get each batch, and sees whether they read it or the step's output."""

import dis
import inspect
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType
from typing import Any

from isobatch.adapters.lightning import _compat
from isobatch.libraries import top_package

_PACKAGES_THAT_IGNORE_BATCHES = ("lightning", "isobatch", "isosweep")
_ARGUMENTS = {"start": ("batch",), "end": ("outputs", "batch")}
_LOGGING_METHODS = frozenset({"log", "log_dict"})


def has_data_hook(trainer: Any, name: str) -> bool:
    """Return whether the module or the data module has its own version of the hook of that name."""
    return any(_compat.is_overridden(name, holder) for holder in (trainer.lightning_module, trainer.datamodule))


def has_batch_hook(trainer: Any) -> bool:
    """Return whether the module or a callback has a hook of the user's that gets the present stage's batches."""
    return any(_users_hooks(trainer))


def arguments_read(trainer: Any) -> set[str]:
    """Return which of the arguments "batch" and "outputs" the user's hooks of the present stage may read."""
    read: set[str] = set()
    for hook, arguments in _users_hooks(trainer):
        if not inspect.ismethod(hook) or not inspect.isfunction(function := inspect.unwrap(hook.__func__)):
            return {"batch", "outputs"}
        read |= _read_by(function.__code__, ("self", *arguments))
    return read & {"batch", "outputs"}


def _users_hooks(trainer: Any) -> Iterator[tuple[Callable[..., Any], tuple[str, ...]]]:
    """Yield each hook, with Lightning's names for its first arguments."""
    stage = "train" if trainer.training else "test" if trainer.testing else "validation"
    for holder in (trainer.lightning_module, *trainer.callbacks):
        leading = () if holder is trainer.lightning_module else ("trainer", "pl_module")
        for moment, arguments in _ARGUMENTS.items():
            hook = getattr(holder, f"on_{stage}_batch_{moment}")
            if top_package(hook) not in _PACKAGES_THAT_IGNORE_BATCHES:
                yield hook, (*leading, *arguments)


@cache
def _read_by(code: CodeType, arguments: tuple[str, ...]) -> frozenset[str]:
    """Return the arguments that the code mentions, whatever its own names for them are."""
    mentioned: set[Any] = set()
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.haslocal or instruction.opcode in dis.hasfree:
            names = instruction.argval
            mentioned.update(names if isinstance(names, tuple) else [names])
    parameters = inspect.getargs(code)
    own_names = parameters.args[: code.co_argcount] + [parameters.varargs] * len(arguments)
    read = {argument for argument, name in zip(arguments, own_names, strict=False) if name in mentioned}
    if _LOGGING_METHODS.intersection(code.co_names):  # Lightning weights a logged value by the batch's rows.
        read.add("batch")
    return frozenset(read)
