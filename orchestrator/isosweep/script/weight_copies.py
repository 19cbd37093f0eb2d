"""Copies a model's weights to the host, and knows a copy again."""

from __future__ import annotations

from typing import Any

import torch

_SUMMED_ELEMENTS = 1024

updates_by_fingerprint: dict[object, int] = {}
"""How many updates had made each copied set of weights, so that those which a script loads for its test are known."""


def move_to_host(state: dict[str, Any]) -> int:
    """Replace each tensor with a copy on the host, and return a number that tells these weights from others."""
    copies: dict[object, torch.Tensor] = {}
    sums = []
    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
            continue
        is_dense = tensor.layout == torch.strided and not tensor.is_quantized
        place = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if is_dense else name
        if place not in copies:  # Tied weights stay one tensor.
            with torch.inference_mode(False):
                copies[place] = tensor.detach().to("cpu", copy=True)
        state[name] = copies[place]
        if is_dense and tensor.is_floating_point():
            sums.append(sum_sample(copies[place]))
    return hash(tuple(sums))


def sum_sample(tensor: torch.Tensor) -> float:
    """Return the sum of a sample of the tensor's elements."""
    return float(tensor.detach().flatten()[:: tensor.numel() // _SUMMED_ELEMENTS + 1].cpu().double().sum())
