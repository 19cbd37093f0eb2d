"""Raises the precision of arithmetic for a check or an audit, so that rounding neither hides nor fakes a difference."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from isobatch import _compat
from isobatch.batches import containers

_DTYPES = {32: torch.float32, 64: torch.float64}
_HAS_FP32_PRECISION = hasattr(torch.backends, "fp32_precision")
"""Whether torch has the flags that came in 2.9. Once a program has set one, reading `allow_tf32` may raise an error."""


def could_be_faster(device: torch.device, bits: int) -> bool:
    """Return whether steps run in full 32 bits on a GPU that has TF32 and bf16."""
    if device.type != "cuda" or bits != 32:
        return False
    has_tf32 = torch.cuda.get_device_properties(device).major >= 8
    return has_tf32 and not _matmul_allows_tf32()


@contextmanager
def without_tf32() -> Iterator[None]:
    """Make a GPU's matrix products, convolutions and RNNs use all 32 bits in the block."""
    matmul = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        if _matmul_allows_tf32():
            try:
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            except RuntimeError:
                _turn_off_tf32(stack, matmul, [matmul])
        if _cudnn_allows_tf32():
            _turn_off_tf32(stack, cudnn, [cudnn.conv, cudnn.rnn] if _HAS_FP32_PRECISION else [])
        yield


def uses_tf32(device: torch.device) -> bool:
    """Return whether 32-bit arithmetic on that device may round as 16 bits do."""
    return device.type == "cuda" and (_matmul_allows_tf32() or _cudnn_allows_tf32())


def _matmul_allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if _HAS_FP32_PRECISION else matmul.allow_tf32)


def _cudnn_allows_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn
    if not _HAS_FP32_PRECISION:
        return bool(cudnn.allow_tf32)
    return "tf32" in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)


@contextmanager
def raised(module: nn.Module, bits: int) -> Iterator[None]:
    """Run the module's steps in 32 or 64 bits in the block, where autocast must be off. Gradients are discarded.

    Its parameters and buffers are converted, and meanwhile their originals wait on the host.
    """
    dtype = _DTYPES[bits]
    tensors = [tensor for tensor in (*module.parameters(), *module.buffers()) if _is_narrower(tensor, dtype)]
    with ExitStack() as stack:
        module.zero_grad()
        for tensor in tensors:
            stack.callback(_put_back, tensor, tensor.data.cpu())
            tensor.data = tensor.data.to(dtype)
        stack.callback(module.zero_grad)
        stack.enter_context(computing_in(bits))
        yield


@contextmanager
def computing_in(bits: int) -> Iterator[None]:
    """Give the real tensors that a block makes 32 or 64 bits. Its weights and inputs must have been widened."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(_DTYPES[bits])
        if bits == 64:
            stack.enter_context(_WithoutFloat32())  # type: ignore[no-untyped-call]
        yield


class _WithoutFloat32(_compat.CompilingDispatchMode):
    """Gives float64 to an operator that is asked for float32, as by `x.float()`, whose rounding would stay."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.ops.aten.view.dtype:  # That one reads the same bytes as another type.
            args = tuple(map(_float64_for_float32, args))
            kwargs = {name: _float64_for_float32(value) for name, value in kwargs.items()}
        with _compat.reaching_random_kernels():
            return func(*args, **kwargs)


def _float64_for_float32(value: Any) -> Any:
    return torch.float64 if value is torch.float32 else value


def widen(batch: Any, bits: int) -> Any:
    """Return the batch with its real tensors in at least that many bits."""
    dtype = _DTYPES[bits]
    return containers.map_tensors(batch, lambda tensor: tensor.to(dtype) if _is_narrower(tensor, dtype) else tensor)


def _is_narrower(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize < dtype.itemsize and not nn.parameter.is_lazy(tensor)


def _put_back(tensor: Tensor, original: Tensor) -> None:
    device = tensor.device
    tensor.data = tensor.data.new_empty(0)  # The wider copy is freed first.
    tensor.data = original.to(device)


def _turn_off_tf32(stack: ExitStack, backend: Any, operations: list[Any]) -> None:
    """Use whichever kind of torch's flags the program does. Torch raises an error where they are mixed."""
    try:
        stack.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
        backend.allow_tf32 = False
    except RuntimeError:
        for operation in operations:
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
            operation.fp32_precision = "ieee"
