"""Uses torch's dispatcher and compiler to catch the random operators."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_RANDOM_KEY_NAME = "Fake"
"""A dispatch key that has no kernels, lies below autograd, and is no backend's.

A backend's key, such as CustomRNGKeyId, would make other operators run their generic kernels in place of the device's.
"""
_RANDOM_KEY: Any = torch._C._parse_dispatch_key(_RANDOM_KEY_NAME)
_RANDOM_KEY_SET = torch._C.DispatchKeySet(_RANDOM_KEY)
_thread_state = threading.local()
_libraries: list[torch.library.Library] = []
"""The libraries that hold our kernels, which stay registered only as long as their library lives."""


class CompilingDispatchMode(TorchDispatchMode):
    """A dispatch mode under which `torch.compile` works as it does without one, and so makes the same draws.

    Under any other mode, torch runs the code uncompiled, and goes on doing so after the mode has been left.
    """

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def is_infra_mode(cls) -> bool:
        """Pass for one of torch's own modes in torch 2.8, which compiles under no other."""
        return not hasattr(TorchDispatchMode, "ignore_compile_internals")


def random_operators() -> list[Any]:
    """Return the operators that torch tags as random, and that have a kernel of their own for the CPU or for CUDA."""
    operators = []
    for full_name in torch._C._dispatch_get_all_op_names():
        has_kernel = any(torch._C._dispatch_has_kernel_for_dispatch_key(full_name, key) for key in ("CPU", "CUDA"))
        if full_name.startswith("aten::") and has_kernel:
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if torch.Tag.nondeterministic_seeded in operator.tags:
                operators.append(operator)
    return operators


def register_random_operators(operators: Iterable[Any], run: Callable[..., Any]) -> None:
    """Make the operators call `run(operator, args, kwargs)` inside `intercepting_random_operators`. Call it once.

    Unlike a dispatch mode, this costs the other operators nothing, since they fall through the key.
    """

    def kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
        _thread_state.is_in_kernel = True
        try:
            with torch._C._ExcludeDispatchKeyGuard(_RANDOM_KEY_SET), torch._C.DisableTorchFunction():
                return run(operator, args, kwargs)
        finally:
            _thread_state.is_in_kernel = False

    fallback = torch.library.Library("_", "IMPL")
    fallback.fallback(torch.library.fallthrough_kernel, _RANDOM_KEY_NAME)
    kernels = torch.library.Library("aten", "IMPL")
    for operator in operators:
        kernels.impl(operator, partial(kernel, operator), _RANDOM_KEY_NAME)
    _libraries.extend([fallback, kernels])


def intercepting_random_operators() -> AbstractContextManager[Any]:
    """Send a block's random operators, and those of its backward passes, to `register_random_operators`' function."""
    guard: AbstractContextManager[Any] = torch._C._IncludeDispatchKeyGuard(_RANDOM_KEY)
    return guard


def reaching_random_kernels() -> AbstractContextManager[Any]:
    """Keep intercepting the operators that a dispatch mode's call, such as `rand`, makes in turn.

    In torch 2.11 the key lies above the modes, and so is switched off inside them.
    """
    if getattr(_thread_state, "is_in_kernel", False):
        return nullcontext()
    guard: AbstractContextManager[Any] = torch._C._SetExcludeDispatchKeyGuard(_RANDOM_KEY, False)
    return guard


@contextmanager
def compiling_without_fused_draws() -> Iterator[None]:
    """Make code that is compiled in the block call torch's random operators, and not the compiler's generator.

    Torch's own `config.patch` would leave a context variable behind on each call, which every snapshot then scans.
    """
    config: Any = sys.modules.get("torch._inductor.config")
    if config is None:
        yield
        return
    earlier = config.fallback_random
    config.fallback_random = True
    try:
        yield
    finally:
        config.fallback_random = earlier
