"""Leads a process's module calls, backward passes and optimizer steps to a listener.

It patches torch's classes, and no module. So state dicts, pickles and copies of a model stay as they are.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from isobatch.adapters.plain import _compat


class Listener(Protocol):
    """Runs what has been intercepted outside compiled code. `function` is what torch would have run."""

    def call(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a call of the module that is not inside `run_inside`."""

    def prepare_parallel(self, wrapper: nn.DataParallel[nn.Module]) -> None:
        """Take note that a wrapper with several devices is about to be called, at any depth."""

    def backward(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a backward pass that is not inside `run_inside`."""

    def count_update(self, optimizer: Optimizer) -> None:
        """Take note of an optimizer's step."""


class _ThreadState(threading.local):
    is_inside = False
    is_stepping = False


_thread = _ThreadState()


def run_inside(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run the function without telling the listener of the calls and backward passes that it makes."""
    was_inside, _thread.is_inside = _thread.is_inside, True
    try:
        return function(*args, **kwargs)
    finally:
        _thread.is_inside = was_inside


def intercept(listener: Listener) -> ExitStack:
    """Patch torch until the returned stack is closed."""
    patches = ExitStack()
    patches.callback(_intercept_calls(listener))
    patches.callback(_intercept_backward(listener))
    patches.enter_context(register_optimizer_step_pre_hook(_before_step))
    patches.enter_context(register_optimizer_step_post_hook(partial(_after_step, listener)))
    return patches


def _intercept_calls(listener: Listener) -> Callable[[], None]:
    original = nn.Module.__call__

    # Under `torch.compile`, any function of ours that this one called would be compiled. So it calls none there.
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _compat.compile_callback() is not None:
            return original(module, *args, **kwargs)
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            listener.prepare_parallel(module)
        if _thread.is_inside:
            return original(module, *args, **kwargs)
        return listener.call(module, partial(original, module), args, kwargs)

    _compat.leave_uncompiled(call)
    return _replace(nn.Module, "__call__", call)


def _intercept_backward(listener: Listener) -> Callable[[], None]:
    """Patch what `backward` and `grad` both call, since a script may have imported those by name."""
    original = _compat.backward_function()

    def backward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _compat.compile_callback() is not None or _thread.is_inside:
            return original(*args, **kwargs)
        return listener.backward(original, args, kwargs)

    _compat.leave_uncompiled(backward)
    return _replace(torch.autograd, _compat.RUN_BACKWARD, backward)


def _replace(owner: Any, name: str, replacement: Any) -> Callable[[], None]:
    """Replace the attribute, and return a function that undoes that, unless somebody else has patched it since."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)

    def undo() -> None:
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)

    return undo


def _before_step(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _thread.is_stepping = True


def _after_step(listener: Listener, optimizer: Optimizer, *_: Any) -> None:
    """Count the step, unless it only wraps another optimizer's, as that of Lookahead does."""
    if not torch.compiler.is_compiling() and _compat.compile_callback() is None and _thread.is_stepping:
        _thread.is_stepping = False
        listener.count_update(optimizer)
