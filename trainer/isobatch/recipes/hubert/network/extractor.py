"""The convolutional extractor as matrix products, with channels last and the rows laid end to end.

Each row gets one spare frame, which takes the windows that reach into the next row, and is then dropped.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from isobatch.recipes.hubert.corpus.audio import HOP, WINDOW

_CPU_ELEMENTS = 2**20


def extract(extractor: Any, waveforms: Tensor, frames: Tensor) -> Tensor:
    """Rows x frames x channels. What lies past a row's own `frames` is finite, and otherwise arbitrary."""
    (first, *others), rows = extractor.conv_layers, len(waveforms)
    slots = (waveforms.size(1) - WINDOW) // HOP + 2
    spare = slots * HOP + first.kernel_size - first.stride - waveforms.size(1)
    patches = functional.pad(waveforms, (0, spare)).unfold(1, first.kernel_size, first.stride)
    if isinstance(first.layer_norm, nn.GroupNorm):
        lengths = ((frames - 1) * HOP + WINDOW - first.kernel_size) // first.stride + 1
        x = _normalised_over_time(patches, first.conv.weight[:, 0], lengths, first.layer_norm).flatten(0, 1)
    else:
        x = _normalised(functional.linear(patches, first.conv.weight[:, 0]).flatten(0, 1), first.layer_norm)
    for layer in others:
        dtype = torch.get_autocast_dtype(x.device.type) if is_autocast(x) else x.dtype
        weight = layer.conv.weight.transpose(1, 2).flatten(1).to(dtype)
        x = _normalised(_GeluThenConv.apply(x.to(dtype), weight), layer.layer_norm)
    x = functional.pad(functional.gelu(x), (0, 0, 0, rows * slots - len(x)))
    return x.view(rows, slots, -1)[:, :-1]


def is_autocast(x: Tensor) -> bool:
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def _normalised(x: Tensor, norm: Any) -> Tensor:
    return x if norm is None else functional.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)


def _normalised_over_time(patches: Tensor, weight: Tensor, lengths: Tensor, norm: nn.GroupNorm) -> Tensor:
    """The first convolution and its GroupNorm, which is per row and channel, with the padding left out.

    The convolution is linear. So where patches are narrower than its output, the output's mean and variance come from
    theirs, and the whole is one product.
    """
    exact, counts = torch.promote_types(patches.dtype, torch.float32), lengths[:, None]
    real = (torch.arange(patches.size(1), device=patches.device) < counts)[..., None].to(exact)
    is_narrow = patches.size(-1) < len(weight)
    x = (patches if is_narrow else functional.linear(patches, weight)).to(exact) * real
    x = torch.addcmul(x, real, (x.sum(1) / counts)[:, None], value=-1)
    if not is_narrow:
        return torch.addcmul(norm.bias, x.to(weight.dtype), _scale((x * x).sum(1) / counts, norm))
    wide = x.double()  # speech's covariance is ill-conditioned
    variance = ((weight.double() @ (wide.mT @ wide)) * weight).sum(-1) / counts
    return torch.baddbmm(norm.bias, x.to(weight.dtype), weight.T * _scale(variance, norm))


def _scale(variance: Tensor, norm: nn.GroupNorm) -> Tensor:
    return (norm.weight * torch.rsqrt(variance + norm.eps)).to(norm.weight.dtype)[:, None]


class _GeluThenConv(torch.autograd.Function):
    """A convolution of stride 2 and width 2 or 3, over steps x channels. It keeps only its input for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        output = x.new_empty(_count(x, weight), len(weight))
        for outputs, inputs in _blocks(x, weight):
            for index, (steps, of_steps) in enumerate(_taps(functional.gelu(x[inputs]), weight)):
                output[outputs].addmm_(steps, of_steps.T, beta=index)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        of_x, of_weight = torch.empty_like(x), torch.zeros_like(weight)
        of_x[2 * len(gradient) :] = 0
        for outputs, inputs in reversed(_blocks(x, weight)):  # a third tap adds to the next block's first step
            activated = _taps(functional.gelu(x[inputs]), weight)
            for (steps, _), (_, target) in zip(activated, _taps(x[inputs], of_weight), strict=True):
                target.addmm_(gradient[outputs].T, steps)
            for index, (steps, of_steps) in enumerate(_taps(of_x[inputs], weight)):
                steps.addmm_(gradient[outputs], of_steps, beta=index)
        return torch.ops.aten.gelu_backward.grad_input(of_x, x, grad_input=of_x), of_weight


def _count(x: Tensor, weight: Tensor) -> int:
    return (len(x) - weight.size(1) // x.size(1)) // 2 + 1


def _blocks(x: Tensor, weight: Tensor) -> list[tuple[slice, slice]]:
    """Stretches of the output, and of the input under each. A CPU works on as much as stays in its cache."""
    count, overlap = _count(x, weight), weight.size(1) // x.size(1) - 2
    size = _CPU_ELEMENTS // x.size(1) if x.device.type == "cpu" else count
    edges = [*range(0, count, size), count]
    return [(slice(start, end), slice(2 * start, 2 * end + overlap)) for start, end in pairwise(edges)]


def _taps(x: Tensor, weight: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Views of the windows' first two steps and of their third, each with its part of the weight."""
    count, both = _count(x, weight), 2 * x.size(1)
    taps = [(x[: 2 * count].view(count, -1), weight[:, :both]), (x[2::2][:count], weight[:, both:])]
    return taps[: weight.size(1) // x.size(1) - 1]
