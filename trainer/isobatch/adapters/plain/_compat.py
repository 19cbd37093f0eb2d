"""Uses the private names of torch that a plain loop needs, and knows other libraries' code by its place on the stack.

Each private name has a case in tests/trainer/plain/test_compat.py, and a line in `isobatch.private_names`.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

RUN_BACKWARD = "_engine_run_backward"
"""The function of `torch.autograd` through which its `backward` and `grad` run."""

_eval_frame: Any = torch._C._dynamo.eval_frame
_OTHER_OWNERS: dict[str, str | None] = {
    "lightning.pytorch.trainer.trainer": "_run",
    "pytorch_lightning.trainer.trainer": "_run",
    "transformers.trainer": None,
    "torch.utils.data._utils.fetch": None,
    "torch.utils.data._utils.worker": None,
    "torch.fx._symbolic_trace": None,
    "torch.jit._trace": None,
    "torch.export._trace": None,
    "torch._functorch.vmap": None,
    "torch._functorch.eager_transforms": None,
}
"""The modules under whose code a call is not the loop's own, each with the function that counts, or None for any."""

compile_callback: Callable[[], object] = _eval_frame.get_eval_frame_callback
"""Return None, unless code that was given to `torch.compile` is running. Being built in, it is itself not compiled."""


def backward_function() -> Any:
    """Return what `torch.autograd` now has under `RUN_BACKWARD`."""
    return torch.autograd._engine_run_backward  # type: ignore[attr-defined]


def leave_uncompiled(function: Callable[..., Any]) -> None:
    """Have `torch.compile` pass over the function's own frames, as it passes over those of torch's `Module.__call__`.

    Otherwise all compiled modules would share this one function's limit on recompilations.
    """
    actions = _eval_frame._FrameAction
    _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT))


def is_fabric_wrapper(module: object) -> bool:
    """Return whether the module is what `Fabric.setup` returns. Fabric need not be imported for that."""
    return type(module).__name__ == "_FabricModule"


def is_called_by_other_owner() -> bool:
    """Return whether a trainer, a data loader, a tracer or one of `torch.func`'s transforms is on this thread's stack.

    The stack shows that in any process and for any version, and needs no patch of a library that is imported later.
    """
    frame: Any = sys._getframe(1)
    while frame is not None:
        if _OTHER_OWNERS.get(frame.f_globals.get("__name__"), "") in (None, frame.f_code.co_name):
            return True
        frame = frame.f_back
    return False
