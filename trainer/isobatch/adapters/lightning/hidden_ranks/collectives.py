"""Makes the script's calls of `torch.distributed`, and torchmetrics' syncs, act as on one device.

A gather or a reduction gives every rank what rank 0 has put in. The ranks mostly put in the same. If they do not, as
with a flag that only rank 0 sets, they still agree afterwards, and none runs ahead of rank 0.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

import torch
from torchmetrics import Metric

from isobatch import _compat, one_device
from isobatch.adapters.lightning.hidden_ranks import callers
from isobatch.batches import containers
from isobatch.errors import UsageError
from isobatch.patching import replaced

_IN_PLACE = ("allreduce", "allreduce_coalesced", "reduce")
"""The methods of a process group that take one list of tensors. The others take outputs, and then inputs."""
_ALWAYS_REAL = ("barrier", "broadcast", "scatter")


@dataclass
class _State:
    is_hidden: bool = False
    patches: ExitStack = field(default_factory=ExitStack)


_state = _State()


def set_hidden(is_hidden: bool) -> None:
    """Hide the other ranks from the script in this process, or show them again."""
    _state.is_hidden = is_hidden
    if is_hidden:
        _patch()


def syncing_metrics() -> AbstractContextManager[None]:
    """Let torchmetrics add up the ranks' states in a block, for metrics that have seen only a rank's own rows."""
    return replaced(_state, "is_hidden", False)


@cache
def _patch() -> None:
    """Patch the classes for good, since a script may have imported the functions of `torch.distributed` by name."""
    _state.patches.enter_context(_compat.intercept_process_groups(_call_group))
    original_sync = Metric.sync

    @wraps(original_sync)
    def sync(metric: Metric, *args: Any, **kwargs: Any) -> None:
        if not _state.is_hidden:
            original_sync(metric, *args, **kwargs)

    Metric.sync = sync  # type: ignore[method-assign,assignment]


def _call_group(method: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a method of a process group, as on one device if the script has called it."""
    name = method.__name__
    if not _state.is_hidden or one_device.is_active() or name in _ALWAYS_REAL or not callers.is_script():
        return method(group, *args, **kwargs)
    if name == "size":
        return 1 if callers.wants_size_one() else method(group)
    if name == "rank":
        return 0 if callers.wants_rank_zero() else method(group)
    return _copy_from_first(group, outputs=args[0], inputs=args[0] if name in _IN_PLACE else args[1])


def _copy_from_first(group: Any, outputs: Any, inputs: Any) -> Any:
    """Write rank 0's inputs into this rank's outputs, if it has any, and return the finished work."""
    targets = list(containers.tensors(outputs))
    # gloo writes from another thread, which is not in inference mode.
    with torch.inference_mode(False), torch.no_grad():
        values = [tensor.clone(memory_format=torch.contiguous_format) for tensor in containers.tensors(inputs)]
        if targets and [target.numel() for target in targets] != [value.numel() for value in values]:
            raise UsageError(
                "The script sees one device, but has made room for another number of ranks in a call of "
                "torch.distributed. Take that number from torch.distributed.get_world_size() or trainer.world_size."
            )
        for value in values:
            work = group.broadcast([value])
            work.wait()
    with torch.no_grad():
        for target, value in zip(targets, values, strict=False):
            target.copy_(value.view(target.shape))
    return work
