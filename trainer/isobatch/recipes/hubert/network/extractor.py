"""Runs the convolutional feature extractor as matrix products, with the channels last and the rows laid end to end.

Each row gets one spare frame, which takes the windows that reach into the next row, and is then dropped.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from isobatch import _compat
from isobatch.recipes.hubert.corpus.audio import HOP, WINDOW

_CPU_BLOCK_ELEMENTS = 2**20


def extract_features(extractor: Any, waveforms: Tensor, frames: Tensor) -> Tensor:
    """Return the output of the feature extractor, as rows x frames x channels.

    What lies past a row's own `frames` is finite, and otherwise arbitrary.
    """
    first, *later_layers = extractor.conv_layers
    (kernel,), (stride,) = first.conv.kernel_size, first.conv.stride
    rows, samples = waveforms.shape
    frames_with_spare = (samples - WINDOW) // HOP + 2
    spare_samples = frames_with_spare * HOP + kernel - stride - samples
    patches = functional.pad(waveforms, (0, spare_samples)).unfold(1, kernel, stride)
    if isinstance(first.layer_norm, nn.GroupNorm):
        real_samples = (frames - 1) * HOP + WINDOW
        real_patches = (real_samples - kernel) // stride + 1
        x = _conv_with_group_norm(patches, first.conv.weight[:, 0], real_patches, first.layer_norm).flatten(0, 1)
    else:
        x = _layer_norm(functional.linear(patches, first.conv.weight[:, 0]).flatten(0, 1), first.layer_norm)
    for layer in later_layers:
        dtype = torch.get_autocast_dtype(x.device.type) if is_autocast(x) else x.dtype
        weight = layer.conv.weight.transpose(1, 2).flatten(1).to(dtype)
        x = _layer_norm(_GeluThenConv.apply(x.to(dtype), weight), layer.layer_norm)
    missing_frames = rows * frames_with_spare - len(x)
    x = functional.pad(functional.gelu(x), (0, 0, 0, missing_frames))
    return x.view(rows, frames_with_spare, -1)[:, :-1]


def is_autocast(x: Tensor) -> bool:
    """Return whether autocast is on for this tensor's device."""
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def _layer_norm(x: Tensor, norm: Any) -> Tensor:
    """Apply the norm's weights over the last dimension, or do nothing for a layer that has no norm."""
    if norm is None:
        return x
    return functional.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)


def _conv_with_group_norm(patches: Tensor, weight: Tensor, lengths: Tensor, norm: nn.GroupNorm) -> Tensor:
    """Run the first convolution and its GroupNorm, which is per row and channel, with the padding left out.

    The convolution is linear. So where patches are narrower than its output, the output's mean and variance come from
    theirs, and the whole is one product.
    """
    dtype = torch.promote_types(patches.dtype, torch.float32)
    counts = lengths[:, None]
    positions = torch.arange(patches.size(1), device=patches.device)
    is_real = (positions < counts)[..., None].to(dtype)
    patches_are_narrower = patches.size(-1) < len(weight)
    x = patches if patches_are_narrower else functional.linear(patches, weight)
    x = x.to(dtype) * is_real
    mean = x.sum(1) / counts
    x = torch.addcmul(x, is_real, mean[:, None], value=-1)
    if not patches_are_narrower:
        return torch.addcmul(norm.bias, x.to(weight.dtype), _norm_scale((x * x).sum(1) / counts, norm))
    x_double = x.double()  # Speech's covariance is ill-conditioned.
    scatter = x_double.mT @ x_double
    variance = ((weight.double() @ scatter) * weight).sum(-1) / counts
    return torch.baddbmm(norm.bias, x.to(weight.dtype), weight.T * _norm_scale(variance, norm))


def _norm_scale(variance: Tensor, norm: nn.GroupNorm) -> Tensor:
    """Return what the norm multiplies by, as rows x 1 x channels."""
    return (norm.weight * torch.rsqrt(variance + norm.eps)).to(norm.weight.dtype)[:, None]


class _GeluThenConv(torch.autograd.Function):
    """Applies GELU and then a convolution of stride 2 and width 2 or 3. It keeps only its input for backward.

    The input is steps x channels, and the weight is output channels x (width x channels).
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        output = x.new_empty(_output_steps(x, weight), len(weight))
        for outputs, inputs in _blocks(x, weight):
            for index, (steps, tap_weight) in enumerate(_taps(functional.gelu(x[inputs]), weight)):
                output[outputs].addmm_(steps, tap_weight.T, beta=index)  # The first overwrites, and the second adds.
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        grad_weight = torch.zeros_like(weight)
        grad_x[2 * len(grad_output) :] = 0
        # A window's third step adds to the next block's first, which must have been written by then.
        for outputs, inputs in reversed(_blocks(x, weight)):
            for steps, grad_tap_weight in _taps(functional.gelu(x[inputs]), grad_weight):
                grad_tap_weight.addmm_(grad_output[outputs].T, steps)
            for index, (grad_steps, tap_weight) in enumerate(_taps(grad_x[inputs], weight)):
                grad_steps.addmm_(grad_output[outputs], tap_weight, beta=index)
        return _compat.gelu_backward_(grad_x, x), grad_weight


def _kernel_width(x: Tensor, weight: Tensor) -> int:
    return weight.size(1) // x.size(1)


def _output_steps(x: Tensor, weight: Tensor) -> int:
    return (len(x) - _kernel_width(x, weight)) // 2 + 1


def _blocks(x: Tensor, weight: Tensor) -> list[tuple[slice, slice]]:
    """Return stretches of the output, each with the input under it. A CPU works on as much as stays in its cache."""
    output_steps = _output_steps(x, weight)
    overlap = _kernel_width(x, weight) - 2
    block_steps = _CPU_BLOCK_ELEMENTS // x.size(1) if x.device.type == "cpu" else output_steps
    edges = [*range(0, output_steps, block_steps), output_steps]
    return [(slice(start, end), slice(2 * start, 2 * end + overlap)) for start, end in pairwise(edges)]


def _taps(x: Tensor, weight: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return views of every window's first two steps, and of its third if it has one, each with its part of the weight.

    The convolution is the sum of those pairs' products.
    """
    output_steps = _output_steps(x, weight)
    two_steps = 2 * x.size(1)
    taps = [(x[: 2 * output_steps].view(output_steps, -1), weight[:, :two_steps])]
    if _kernel_width(x, weight) == 3:
        taps.append((x[2::2][:output_steps], weight[:, two_steps:]))
    return taps
