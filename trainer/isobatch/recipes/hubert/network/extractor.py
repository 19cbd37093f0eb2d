"""The convolutional extractor as matrix products, with channels last and the rows laid end to end.

Each row gets one spare frame, which takes the windows that reach into the next row, and is then dropped.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from isobatch.recipes.hubert.corpus.audio import HOP, WINDOW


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

    The convolution is linear, so its output is centred by centring the patches. Where they are narrower than the
    output, its variance comes from their covariance, and the whole is one product.
    """
    exact = torch.promote_types(patches.dtype, torch.float32)
    real = (torch.arange(patches.size(1), device=patches.device) < lengths[:, None])[..., None]
    centred = patches.to(exact) * real
    centred = centred.sub_(centred.sum(1, keepdim=True) / lengths[:, None, None]).mul_(real)
    if patches.size(-1) >= len(weight):
        x = functional.linear(centred.to(patches.dtype), weight)
        variance = x.to(exact).square().sum(1) / lengths[:, None]
        return torch.addcmul(norm.bias, x, _scale(variance, norm))
    wide = centred.double()  # speech's covariance is ill-conditioned
    variance = ((weight.double() @ (wide.mT @ wide)) * weight).sum(-1) / lengths[:, None]
    return torch.baddbmm(norm.bias, centred.to(patches.dtype), weight.T * _scale(variance, norm))


def _scale(variance: Tensor, norm: nn.GroupNorm) -> Tensor:
    return (norm.weight * torch.rsqrt(variance + norm.eps)).to(norm.weight.dtype)[:, None]


class _GeluThenConv(torch.autograd.Function):
    """A convolution of stride 2 and width 2 or 3, over steps x channels. It keeps only its input for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        (pairs, of_pairs), *third = _taps(functional.gelu(x), weight)
        output = pairs @ of_pairs.T
        for steps, of_steps in third:
            output.addmm_(steps, of_steps.T)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        taps = _taps(buffer := functional.gelu(x), weight)
        of_weight = torch.cat([gradient.T @ steps for steps, _ in taps], 1)
        buffer[2 * len(gradient) :] = 0  # from here on, it holds the gradient
        for index, (steps, of_steps) in enumerate(taps):
            steps.addmm_(gradient, of_steps, beta=index)
        return torch.ops.aten.gelu_backward.grad_input(buffer, x, grad_input=buffer), of_weight


def _taps(x: Tensor, weight: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Views of the windows' first two steps and of their third, each with its part of the weight."""
    channels = x.size(1)
    width = weight.size(1) // channels
    count = (len(x) - width) // 2 + 1
    taps = [(x[: 2 * count].view(count, -1), weight[:, : 2 * channels]), (x[2::2][:count], weight[:, 2 * channels :])]
    return taps[: width - 1]
