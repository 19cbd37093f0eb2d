"""Copies tensors between the host and a GPU, so that the host seldom waits and the GPU seldom idles."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from isobatch.batches import containers

ToHost = Callable[[Any], Any]
"""A function that starts to copy a tensor to the host, and returns the copy. Anything else it returns as it is."""


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device. From the host to a GPU it goes through pinned memory, so the host does not wait."""
    if device.type == "cuda":
        return _pinned(tensor).to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def copying_to_host(device: torch.device) -> Iterator[ToHost]:
    """Yield a `ToHost`, and wait for the device once, after the block. Until then the copies must not be read."""
    yield start_copy_to_host
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def start_copy_to_host(value: Any) -> Any:
    """Start to copy a tensor to the host. Read the copy only after the next block of `copying_to_host` has ended."""
    if isinstance(value, Tensor) and not value.is_cpu:
        return value.detach().to("cpu", non_blocking=value.layout == torch.strided)
    return value


def pin_tensors(batch: Any) -> Any:
    """Return the batch with its tensors in pinned memory, apart from those in objects that move themselves."""
    return containers.map_leaves(batch, _pinned, _is_moved_whole)


def move_tensors(batch: Any, device: torch.device) -> Any:
    """Return the batch with its tensors on a GPU, apart from those in objects that move themselves.

    The copies run on a stream of their own. The host is ahead of the GPU, so they overlap the work that it has queued.
    """
    compute_stream = torch.accelerator.current_stream(device)
    stream = copy_stream(device)

    def move(tensor: Tensor) -> Tensor:
        if not _can_be_pinned(tensor):
            return tensor
        with stream:
            moved = to_device(tensor, device)
        moved.record_stream(compute_stream)  # Its memory must not be reused while that stream still reads it.
        return moved

    moved_batch = containers.map_leaves(batch, move, _is_moved_whole)
    compute_stream.wait_stream(stream)
    return moved_batch


def moves_itself(node: Any) -> bool:
    """Return whether the node has its own `to`, which may keep some tensors on the host. A tokenizer's keeps none."""
    is_plain = isinstance(node, Tensor) or type(node).__module__.startswith("transformers.")
    return hasattr(type(node), "to") and not is_plain


@cache
def copy_stream(device: torch.device) -> torch.Stream:
    """Return the stream on which copies overlap the GPU's other work."""
    return torch.Stream(device)


def _is_moved_whole(node: Any) -> bool:
    """Return whether a framework would move the node as one thing, if at all, and not look for tensors inside it."""
    return not (isinstance(node, Mapping | list | tuple) or is_dataclass(node)) or moves_itself(node)


def _can_be_pinned(value: Any) -> bool:
    return type(value) is Tensor and value.is_cpu and value.layout == torch.strided and not value.is_nested


def _pinned(tensor: Tensor) -> Tensor:
    """Return a tensor in pinned memory and without gaps, which would be closed in a copy that is not pinned."""
    if not _can_be_pinned(tensor) or (tensor.is_contiguous() and tensor.is_pinned()):
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
