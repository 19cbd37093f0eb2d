"""Activation checkpointing for a module that was not written for it."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


@contextmanager
def recomputing(root: nn.Module) -> Iterator[None]:
    """Within the block, the module's repeated layers keep only their inputs and are run again in backward."""
    with ExitStack() as stack:
        for block in _blocks(root):
            stack.enter_context(_hugging_face(block) if _checkpoints_itself(block) else _patched(block))
        yield


def can_recompute(root: nn.Module) -> bool:
    return any(True for _ in _blocks(root))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost stacks: Hugging Face models, Sequentials, and the members of ModuleLists."""
    for child in module.children():
        if _checkpoints_itself(child) or (type(child) is nn.Sequential and len(child) > 1):
            yield child
        elif isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from [child] if _has_parameters(child) else []
        else:
            yield from _blocks(child)


def _checkpoints_itself(module: nn.Module) -> bool:
    return getattr(module, "supports_gradient_checkpointing", False) is True


@contextmanager
def _hugging_face(model: Any) -> Iterator[None]:
    """These models must be told, because their layers fill a key-value cache that a second run would fill again."""
    layers = [layer for layer in model.modules() if getattr(layer, "gradient_checkpointing", None) is False]
    for layer in layers:
        layer.gradient_checkpointing = True
        layer._gradient_checkpointing_func = partial(_run, layer)
    try:
        yield
    finally:
        for layer in layers:
            layer.gradient_checkpointing = False
            del layer._gradient_checkpointing_func


@contextmanager
def _patched(block: nn.Module) -> Iterator[None]:
    own = vars(block).get("forward")
    if type(block) is nn.Sequential:
        vars(block)["forward"] = partial(_run_segments, _segments(block))
    else:
        vars(block)["forward"] = partial(_run, block, block.forward)
    try:
        yield
    finally:
        del vars(block)["forward"]
        if own is not None:
            vars(block)["forward"] = own


def _segments(layers: nn.Sequential) -> list[nn.Sequential]:
    """About sqrt(n) segments. Each starts with a layer that has weights, so none overwrites its input in place."""
    length, segments = math.isqrt(len(layers)), [nn.Sequential()]
    for layer in layers:
        if len(segments[-1]) >= length and _has_parameters(layer):
            segments.append(nn.Sequential())
        segments[-1].append(layer)
    return segments


def _run_segments(segments: list[nn.Sequential], value: Any) -> Any:
    for segment in segments:
        value = _run(segment, segment, value) if _has_parameters(segment[0]) else segment(value)
    return value


def _run(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def contexts() -> tuple[Any, Any]:
        return nullcontext(), _scratch_buffers(block)

    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # checkpoint restores the random state of the devices that it sees among its positional arguments.
    on_device = next(block.parameters(), torch.empty(0)).new_empty(0)
    return checkpoint(
        lambda _, *inputs: forward(*inputs, **kwargs), on_device, *args, use_reentrant=False, context_fn=contexts
    )


@contextmanager
def _scratch_buffers(block: nn.Module) -> Iterator[None]:
    """Let the second run update copies, so that running statistics move once."""
    owned = [(layer, name, buffer) for layer in block.modules() for name, buffer in layer.named_buffers(recurse=False)]
    for layer, name, buffer in owned:
        setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in owned:
            setattr(layer, name, buffer)


def _has_parameters(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())
