"""Applies activation checkpointing to a module that was not written for it."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from isobatch import _compat


@contextmanager
def recomputing(root: nn.Module) -> Iterator[None]:
    """Make the module's stacks of layers keep only their inputs inside the block, and run again in backward."""
    with ExitStack() as stack:
        for block in _blocks(root):
            if _is_hugging_face(block):
                stack.enter_context(_checkpoint_hugging_face(block))
            else:
                stack.enter_context(_checkpoint_forward(block))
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
    """Return whether it is a Hugging Face model that supports checkpointing."""
    return getattr(module, "supports_gradient_checkpointing", False) is True


@contextmanager
def _checkpoint_hugging_face(model: nn.Module) -> Iterator[None]:
    """Turn on the model's own checkpointing, without which a second run would fill its key-value cache again."""
    layers = [layer for layer in model.modules() if getattr(layer, "gradient_checkpointing", None) is False]
    for layer in layers:
        _compat.enable_layer_checkpointing(layer, partial(_run_checkpointed, layer))
    try:
        yield
    finally:
        for layer in layers:
            _compat.disable_layer_checkpointing(layer)


@contextmanager
def _checkpoint_forward(block: nn.Module) -> Iterator[None]:
    """Replace the block's `forward` with a checkpointed one."""
    instance_forward = vars(block).get("forward")
    if type(block) is nn.Sequential:
        vars(block)["forward"] = partial(_run_segments, _segments(block))
    else:
        vars(block)["forward"] = partial(_run_checkpointed, block, block.forward)
    try:
        yield
    finally:
        del vars(block)["forward"]
        if instance_forward is not None:
            vars(block)["forward"] = instance_forward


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


def _run_segments(segments: list[nn.Sequential], value: Any) -> Any:
    for segment in segments:
        value = _run_checkpointed(segment, segment, value) if _has_parameters(segment[0]) else segment(value)
    return value


def _run_checkpointed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `forward`, which runs `block`, without keeping its activations for backward."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    def run(device_marker: torch.Tensor, *inputs: Any) -> Any:
        return forward(*inputs, **kwargs)

    def first_and_second_run_contexts() -> tuple[Any, Any]:
        return nullcontext(), _temporary_buffers(block)

    # `checkpoint` restores the random state only of the devices that it sees among its positional arguments.
    device_marker = next(block.parameters(), torch.empty(0)).new_empty(0)
    return checkpoint(run, device_marker, *args, use_reentrant=False, context_fn=first_and_second_run_contexts)


@contextmanager
def _temporary_buffers(block: nn.Module) -> Iterator[None]:
    """Let the second run update copies of the buffers, so that running statistics move only once."""
    originals = []
    for layer in block.modules():
        originals += [(layer, name, buffer) for name, buffer in layer.named_buffers(recurse=False)]
    for layer, name, buffer in originals:
        setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in originals:
            setattr(layer, name, buffer)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
