"""Recognises the wrappers that spread a model over several devices, and refuses those under which no cut is exact."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from isobatch import _compat as core_compat
from isobatch.adapters.plain import _compat
from isobatch.errors import UsageError, note_once
from isobatch.libraries import loaded

COLLECTIVE_CAUSE = "it exchanges data with other ranks, as SyncBatchNorm does, and they would have to do the same"
_REMEDY = "Use DistributedDataParallel, or leave out replace_trainer and fit_to_memory."
_SHARDED = "each of its calls gathers weights from the other ranks, so one rank cannot cut or repeat a call by itself"

_patches = ExitStack()


def world_size() -> int:
    """Return how many ranks there are."""
    return torch.distributed.get_world_size() if _has_process_group() else 1


def is_wrapper(module: nn.Module) -> bool:
    """Return whether the module only passes the call on to the model, which is then the one to cut.

    So is any that contains a DDP wrapper, since that must run once for each call, on the whole batch.
    """
    if isinstance(module, nn.DataParallel) or _compat.is_fabric_wrapper(module):
        return True
    return _has_process_group() and any(isinstance(layer, DistributedDataParallel) for layer in module.modules())


def refuse_sharding(module: nn.Module) -> None:
    """Raise `UsageError` if the module's weights or its optimizer's work are divided among the ranks."""
    if not _has_process_group():
        return
    fsdp = "torch.distributed.fsdp"
    for layer in module.modules():
        if isinstance(layer, (loaded(fsdp, "FullyShardedDataParallel"), loaded(fsdp, "FSDPModule"))):
            raise UsageError(f"A model under FSDP cannot be cut to fit: {_SHARDED}. {_REMEDY}")
        if isinstance(layer, loaded("deepspeed", "DeepSpeedEngine")):
            raise UsageError(
                "A model under DeepSpeed cannot be cut to fit: its engine runs the backward pass and accumulates the "
                f"gradients itself, and may divide the weights among the ranks. {_REMEDY}"
            )
    dtensor = loaded("torch.distributed.tensor", "DTensor")
    if dtensor and any(isinstance(parameter, dtensor) for parameter in module.parameters()):
        raise UsageError(
            "A model whose parameters are DTensors cannot be cut to fit: its operations exchange data with the other "
            f"ranks, so one rank cannot cut or repeat a call by itself. {_REMEDY}"
        )


def keep_on_one_device(wrapper: nn.DataParallel[nn.Module]) -> None:
    """Make the wrapper use only its first device. Otherwise BatchNorm and dropout would depend on how many it has."""
    wrapper.device_ids = wrapper.device_ids[:1]
    note_once(
        "nn.DataParallel runs on one GPU here, so that the result does not depend on how many the machine has. "
        "To use several, use DistributedDataParallel."
    )


def notice_collectives(on_collective: Callable[[], None]) -> None:
    """From now on, call the function before each collective of any process group."""

    def run(method: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        if method.__name__ not in ("size", "rank"):
            on_collective()
        return method(group, *args, **kwargs)

    _patches.enter_context(core_compat.intercept_process_groups(run))


def _has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
