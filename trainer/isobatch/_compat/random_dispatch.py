"""Uses torch's dispatcher and compiler to catch the random operators."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.utils import _python_dispatch

_FAKE_KEY: Any = torch._C._parse_dispatch_key("Fake")
_IS_FAKE_KEY_BELOW_MODES = int(_FAKE_KEY) < int(torch._C.DispatchKey.Python)  # type: ignore[call-overload]
_NEEDS_TWO_KEYS = not _IS_FAKE_KEY_BELOW_MODES or torch._C._dispatch_has_backend_fallback(_FAKE_KEY)
"""Whether no key has all that we need: to have no kernels, to be no backend's, and to lie below the dispatch modes.

`Fake` is such a key in some releases. In torch 2.11 and earlier it lies above the modes, and 2.16 uses it itself.
"""
_BLOCK_KEY_NAME = "TESTING_ONLY_GenericMode" if _NEEDS_TWO_KEYS else "Fake"
"""The key that is on for a whole block, and that all but the random operators fall through."""
_KERNEL_KEY_NAME = "CustomRNGKeyId" if _NEEDS_TWO_KEYS else "Fake"
"""The key below autograd and the modes at which a random operator is replaced.

A backend's key makes other operators run their generic kernels in place of the device's. So it is on only while a
random operator travels down from the block's key.
"""
_THIN_WRAPPERS = ("rand", "bernoulli", "normal")
"""The beginnings of the names of operators that only make a tensor, and call another random operator to fill it."""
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


def random_operators(keys: Sequence[str] = ("CPU", "CUDA")) -> list[Any]:
    """Return the operators that torch tags as random, and that have a kernel of their own for one of those keys."""
    operators = []
    for full_name in torch._C._dispatch_get_all_op_names():
        has_kernel = any(torch._C._dispatch_has_kernel_for_dispatch_key(full_name, key) for key in keys)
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

    _register(_KERNEL_KEY_NAME, operators, kernel)
    if _NEEDS_TWO_KEYS:
        # A dispatch mode turns the block's key off, so the draw inside a wrapper such as `rand` would go unseen.
        generic = random_operators(["CompositeExplicitAutograd"])
        wrappers = [operator for operator in generic if operator.__name__.startswith(_THIN_WRAPPERS)]
        _register(_BLOCK_KEY_NAME, list(dict.fromkeys([*operators, *wrappers])), _pass_down)


def _register(key_name: str, operators: Sequence[Any], kernel: Callable[..., Any]) -> None:
    """Make those operators call `kernel(operator, ...)` at that key, and all others fall through it."""
    fallback = torch.library.Library("_", "IMPL")
    fallback.fallback(torch.library.fallthrough_kernel, key_name)
    kernels = torch.library.Library("aten", "IMPL")
    for operator in operators:
        kernels.impl(operator, partial(kernel, operator), key_name)
    _libraries.extend([fallback, kernels])


def _pass_down(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Send a random operator from the block's key to the kernels' key, unless a compiler is only tracing it."""
    with torch._C._ExcludeDispatchKeyGuard(_BLOCK_KEY_SET), torch._C.DisableTorchFunction():
        if detect_fake_mode((args, kwargs)) is not None:
            return operator(*args, **kwargs)
        with torch._C._IncludeDispatchKeyGuard(_KERNEL_KEY):
            return operator(*args, **kwargs)


def intercepting_random_operators() -> AbstractContextManager[Any]:
    """Send a block's random operators, and those of its backward passes, to `register_random_operators`' function."""
    guard: AbstractContextManager[Any] = torch._C._IncludeDispatchKeyGuard(_BLOCK_KEY)
    return guard


def reaching_random_kernels() -> AbstractContextManager[Any]:
    """Keep intercepting the operators that a dispatch mode's call, such as `rand`, makes in turn.

    With two keys, the block's lies above the modes, and so is switched off inside them.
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
