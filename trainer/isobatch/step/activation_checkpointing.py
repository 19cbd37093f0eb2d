"""Applies activation checkpointing to a module that was not written for it."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from isobatch import _compat
from isobatch.patching import replaced
from isobatch.step.kernel_choice import KernelChoice
from isobatch.step.snapshot import Snapshot


@contextmanager
def recomputing(root: nn.Module) -> Iterator[None]:
    """Make the module's stacks of layers keep only their inputs inside the block, and run again in backward."""
    snapshots: list[Snapshot] = []
    with ExitStack() as stack:
        stack.callback(snapshots.clear)
        run = partial(_run_checkpointed, snapshots)
        for block in _blocks(root):
            if _is_hugging_face(block):
                _checkpoint_hugging_face(block, run, stack)
            elif type(block) is nn.Sequential:
                stack.enter_context(replaced(block, "forward", partial(_run_segments, run, _segments(block))))
            else:
                stack.enter_context(replaced(block, "forward", partial(run, block, block.forward)))
        yield


def can_recompute(root: nn.Module) -> bool:
    """Return whether the module has anything that `recomputing` would checkpoint."""
    return next(_blocks(root), None) is not None


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost parts to checkpoint: Hugging Face models, Sequentials, and the members of ModuleLists."""
    for child in module.children():
        if _is_hugging_face(child) or (type(child) is nn.Sequential and len(child) > 1):
            yield child
        elif isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            if _has_parameters(child):
                yield child
        else:
            yield from _blocks(child)


def _is_hugging_face(module: nn.Module) -> bool:
    """Return whether the module is a Hugging Face model that supports checkpointing."""
    return getattr(module, "supports_gradient_checkpointing", False) is True


def _checkpoint_hugging_face(model: nn.Module, run: Callable[..., Any], stack: ExitStack) -> None:
    """Turn on the model's own checkpointing, without which a second run would fill its key-value cache again."""
    for layer in model.modules():
        if getattr(layer, "gradient_checkpointing", None) is False:
            _compat.enable_layer_checkpointing(layer, partial(run, layer))
            stack.callback(_compat.disable_layer_checkpointing, layer)


def _segments(layers: nn.Sequential) -> list[nn.Sequential]:
    """Split n layers into about sqrt(n) segments.

    Each after the first starts with a layer that has weights, so that it does not overwrite its input in place.
    """
    length = math.isqrt(len(layers))
    segments = [nn.Sequential()]
    for layer in layers:
        if len(segments[-1]) >= length and _has_parameters(layer):
            segments.append(nn.Sequential())
        segments[-1].append(layer)
    return segments


def _run_segments(run: Callable[..., Any], segments: list[nn.Sequential], value: Any) -> Any:
    for segment in segments:
        value = run(segment, segment, value) if _has_parameters(segment[0]) else segment(value)
    return value


def _run_checkpointed(
    snapshots: list[Snapshot], block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    device = next(block.parameters(), torch.empty(0)).device
    with _compat.without_torch_functions():
        snapshots.append(Snapshot(dict(block.named_modules())))
    return call_checkpointed(forward, args, kwargs, snapshots[-1], device)


def call_checkpointed(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    snapshot: Snapshot,
    device: torch.device,
) -> Any:
    """Call the function without keeping its activations, and again in backward.

    The second call sees the state of `snapshot`, and leaves no trace. Arguments that are tensors are saved by autograd,
    which thus notices a later change to them, and can offload them.

    The caller must keep the snapshot until then. The graph cannot, since the snapshot may refer to a list that goes on
    to collect outputs, and Python frees no cycle that passes through autograd.
    """
    keywords = list(kwargs)
    earlier = weakref.proxy(snapshot)
    kernels = KernelChoice.present()
    has_run = False

    def run(device_marker: torch.Tensor, *values: Any) -> Any:
        nonlocal has_run
        with ExitStack() as stack:
            stack.enter_context(kernels.restored())
            if has_run and earlier.may_be_outdated():
                if changed := earlier.lost_parameters():
                    raise RuntimeError(
                        f"{changed[0]} has been modified by an inplace operation since the forward pass, which must "
                        "now be run again. Change the weights only after the backward pass."
                    )
                stack.callback(earlier.retake().restore)
                earlier.restore()
            has_run = True
            positional_count = len(values) - len(keywords)
            return function(*values[:positional_count], **dict(zip(keywords, values[positional_count:], strict=True)))

    own_hooks = _compat.saved_tensors_hooks(_save_without_graph, _load_unless_changed)
    with nullcontext() if _compat.is_inside_checkpoint() else own_hooks:
        # `checkpoint` restores the random state only of the devices that it sees among its positional arguments.
        return checkpoint(
            run, torch.empty(0, device=device), *args, *kwargs.values(), use_reentrant=False, determinism_check="none"
        )


def _save_without_graph(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Keep an argument. With its graph, `x += block(x)` would make a cycle that outlives a failed backward pass."""
    return tensor.detach(), _compat.tensor_version(tensor)


def _load_unless_changed(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    tensor, version = saved
    if _compat.tensor_version(tensor) != version:
        raise RuntimeError("The input of a layer that is run again in backward has since been changed in place.")
    return tensor


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
