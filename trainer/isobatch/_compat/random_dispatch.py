"""Uses torch's dispatcher and compiler to catch the random operators."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils import _python_dispatch

_IS_FAKE_KEY_FREE = not torch._C._dispatch_has_backend_fallback(torch._C._parse_dispatch_key("Fake"))
"""Before torch 2.16, `Fake` is the one dispatch key that has no kernels, lies below autograd, and is no backend's."""
_BLOCK_KEY_NAME = "Fake" if _IS_FAKE_KEY_FREE else "TESTING_ONLY_GenericMode"
"""The key that is on for a whole block, and that all but the random operators fall through."""
_KERNEL_KEY_NAME = "Fake" if _IS_FAKE_KEY_FREE else "CustomRNGKeyId"
"""The key below autograd at which a random operator is replaced.

A backend's key makes other operators run their generic kernels in place of the device's. So it is on only while a
random operator travels down from the block's key.
"""
_BLOCK_KEY: Any = torch._C._parse_dispatch_key(_BLOCK_KEY_NAME)
_KERNEL_KEY: Any = torch._C._parse_dispatch_key(_KERNEL_KEY_NAME)
_BLOCK_KEY_SET = torch._C.DispatchKeySet(_BLOCK_KEY)
_BOTH_KEYS = _BLOCK_KEY_SET | torch._C.DispatchKeySet(_KERNEL_KEY)
_thread_state = threading.local()
_libraries: list[torch.library.Library] = []
"""The libraries that hold our kernels, which stay registered only as long as their library lives."""


class CompilingDispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that costs `torch.compile` nothing. Under any other, torch gives up compiling the code for good.

    In torch 2.8 and 2.9 no compiled code can be reused under a mode, so there it runs uncompiled until this is left.
    """

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Any:
        self._stance = ExitStack()
        if not hasattr(_python_dispatch, "set_is_in_mode_without_ignore_compile_internals"):
            self._stance.enter_context(torch.compiler.set_stance("force_eager"))
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        with self._stance:
            super().__exit__(*exception)  # type: ignore[no-untyped-call]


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


def register_random_operators(operators: Sequence[Any], run: Callable[..., Any]) -> None:
    """Make the operators call `run(operator, args, kwargs)` inside `intercepting_random_operators`. Call it once.

    Unlike a dispatch mode, this costs the other operators nothing, since they fall through the key.
    """

    def kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
        _thread_state.is_in_kernel = True
        try:
            with torch._C._ExcludeDispatchKeyGuard(_BOTH_KEYS), torch._C.DisableTorchFunction():
                return run(operator, args, kwargs)
        finally:
            _thread_state.is_in_kernel = False

    def pass_down(operator: Any, *args: Any, **kwargs: Any) -> Any:
        with (
            torch._C._ExcludeDispatchKeyGuard(_BLOCK_KEY_SET),
            torch._C._IncludeDispatchKeyGuard(_KERNEL_KEY),
            torch._C.DisableTorchFunction(),
        ):
            return operator(*args, **kwargs)

    fallback = torch.library.Library("_", "IMPL")
    kernels = torch.library.Library("aten", "IMPL")
    # If the two keys are one, only the second entry is left.
    for key_name, function in {_BLOCK_KEY_NAME: pass_down, _KERNEL_KEY_NAME: kernel}.items():
        fallback.fallback(torch.library.fallthrough_kernel, key_name)
        for operator in operators:
            kernels.impl(operator, partial(function, operator), key_name)
    _libraries.extend([fallback, kernels])


def intercepting_random_operators() -> AbstractContextManager[Any]:
    """Send a block's random operators, and those of its backward passes, to `register_random_operators`' function."""
    guard: AbstractContextManager[Any] = torch._C._IncludeDispatchKeyGuard(_BLOCK_KEY)
    return guard


def reaching_random_kernels() -> AbstractContextManager[Any]:
    """Keep intercepting the operators that a dispatch mode's call, such as `rand`, makes in turn.

    Except in torch 2.12 to 2.15, the key lies above the modes, and so is switched off inside them.
    """
    if getattr(_thread_state, "is_in_kernel", False):
        return nullcontext()
    guard: AbstractContextManager[Any] = torch._C._SetExcludeDispatchKeyGuard(_BLOCK_KEY, False)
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
