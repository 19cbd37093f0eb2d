"""Raises the precision of arithmetic for a check, so that rounding neither hides a difference nor passes for one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from isobatch.batches import containers

FASTER_PRECISIONS = (
    'This GPU has faster arithmetic, which rounds more. To use it, set precision="bf16-mixed", or for TF32 '
    "torch.backends.cuda.matmul.allow_tf32. In a sweep file, those are `precision` and `tf32` under `training`."
)


def could_be_faster(module: LightningModule) -> bool:
    """Return whether the module runs in full 32 bits on a GPU that has TF32 and bf16."""
    if module.device.type != "cuda" or module.trainer.precision != "32-true":
        return False
    has_tf32 = torch.cuda.get_device_properties(module.device).major >= 8
    return has_tf32 and torch.backends.cuda.matmul.fp32_precision != "tf32"


@contextmanager
def without_tf32() -> Iterator[None]:
    """Make a GPU's matrix products, convolutions and RNNs use all 32 bits in the block."""
    matmul = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        if matmul.fp32_precision == "tf32":
            try:
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            except RuntimeError:
                _turn_off_tf32(stack, matmul, [matmul])
        if "tf32" in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision):
            _turn_off_tf32(stack, cudnn, [cudnn.conv, cudnn.rnn])
        yield


@contextmanager
def in_float64(module: nn.Module) -> Iterator[None]:
    """Make the module's parameters and buffers, and new tensors, float64 in the block. Gradients are discarded."""
    tensors = [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
    originals = [tensor.data for tensor in tensors]
    default_dtype = torch.get_default_dtype()
    try:
        module.zero_grad()
        torch.set_default_dtype(torch.float64)
        for tensor in tensors:
            tensor.data = tensor.data.double()
        yield
    finally:
        module.zero_grad()
        torch.set_default_dtype(default_dtype)
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original


def to_float64(batch: Any) -> Any:
    """Return the batch with its real tensors in float64."""

    def widen(tensor: Tensor) -> Tensor:
        return tensor.double() if tensor.is_floating_point() else tensor

    return containers.map_tensors(batch, widen)


def _turn_off_tf32(stack: ExitStack, backend: Any, operations: list[Any]) -> None:
    """Use whichever kind of torch's flags the program does. Torch raises an error where they are mixed."""
    try:
        stack.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
        backend.allow_tf32 = False
    except RuntimeError:
        for operation in operations:
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
            operation.fp32_precision = "ieee"
