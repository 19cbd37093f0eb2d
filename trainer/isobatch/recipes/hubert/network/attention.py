"""Attention with keyed dropout, which the fused kernels cannot do. Like them, it keeps no frames x frames tensor."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from isobatch.recipes.hubert.network import dropout

_PER_THREAD, _PER_GPU = 400_000, 2**25
"""The scores that are worked on at once: what stays in a core's cache, or enough to fill a GPU."""


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keys: Tensor | None, site: int, p: float) -> Tensor:
    """All are rows x frames x heads x width. `bias` is rows x frames, and -inf on padding. It takes two sites."""
    (rows, frames, heads, _), (q, k, v) = q.shape, (item.transpose(1, 2) for item in (q, k, v))
    if keys is None or not p:
        mask = None if bias is None else bias[:, None, None].to(q.dtype)
        return functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
    lines = (keys[:, None] * dropout.column_keys(site, heads, q.device)[:, None]).flatten(0, 1)
    columns = dropout.column_keys(site + 1, frames, q.device)
    biases = None if bias is None else bias.to(q.dtype).repeat_interleave(heads, 0, output_size=rows * heads)[:, None]
    found: Tensor = _Attention.apply(*(item.flatten(0, 1) for item in (q, k, v)), biases, lines, columns, p)
    return found.view(rows, heads, frames, -1).transpose(1, 2)


class _Attention(torch.autograd.Function):
    """Over (rows x heads) x frames x width."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, lines: Tensor, columns: Tensor, p: float
    ) -> Tensor:
        output = q.new_empty(q.shape)
        for part, weights in _weights(q, k, bias):
            kept = dropout.zeroed(weights, dropout.noise(lines[part], columns), dropout.threshold(p))
            _product(output[part], kept.to(v.dtype), v[part], 1 / (1 - p))
        ctx.save_for_backward(q, k, v, bias, lines, columns)
        ctx.p = p
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, bias, lines, columns), threshold = ctx.saved_tensors, dropout.threshold(ctx.p)
        of_q, of_k, of_v = (item.new_empty(item.shape) for item in (q, k, v))
        scale = 1 / (1 - ctx.p)
        for part, weights in _weights(q, k, bias):
            noise, given = dropout.noise(lines[part], columns), gradient[part]
            _product(of_v[part], dropout.zeroed(weights, noise, threshold).to(v.dtype).mT, given, scale)
            of_weights = dropout.zeroed(given @ v[part].mT, noise, threshold).to(weights.dtype)
            of_scores = torch.ops.aten._softmax_backward_data(of_weights, weights, -1, weights.dtype).to(q.dtype)
            _product(of_q[part], of_scores, k[part], scale * q.size(-1) ** -0.5)
            _product(of_k[part], of_scores.mT, q[part], scale * q.size(-1) ** -0.5)
        return of_q, of_k, of_v, None, None, None, None


def _weights(q: Tensor, k: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    count, frames, width = q.shape
    workers, elements = (torch.get_num_threads(), _PER_THREAD) if q.device.type == "cpu" else (1, _PER_GPU)
    step = workers * max(1, elements // frames**2)
    for part in (slice(start, start + step) for start in range(0, count, step)):
        added = q.new_zeros(()) if bias is None else bias[part]
        scores = torch.baddbmm(added, q[part], k[part].mT, beta=int(bias is not None), alpha=width**-0.5)
        yield part, scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))


def _product(target: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    target.baddbmm_(left, right, beta=0, alpha=scale)
