"""Computes attention with keyed dropout, which the fused kernels cannot do.

Like them, it keeps no frames x frames tensor: it works on a few heads at a time, and recomputes them in backward.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from isobatch import _compat
from isobatch.recipes.hubert.network import dropout

_SCORES_PER_CPU_THREAD = 400_000
"""The attention scores that a thread works on at once, which stay in its core's cache."""
_SCORES_PER_GPU = 2**25
"""The attention scores that are enough to keep a GPU busy."""


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    keys: Tensor | None,
    site: int,
    p: float,
    is_fused: bool = False,
) -> Tensor:
    """Return attention's output. It, `q`, `k` and `v` are all rows x frames x heads x width.

    `bias` is rows x frames, and -inf on padding. `keys` are the frames' dropout keys, or None for no dropout. Two
    dropout sites are used: `site` for the heads, and the next for the frames that are attended to. With
    `is_fused`, torch's kernel draws the dropout instead.
    """
    rows, frames, heads, _ = q.shape
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    if keys is None or not p or is_fused:
        mask = None if bias is None else bias[:, None, None].to(q.dtype)
        return functional.scaled_dot_product_attention(q, k, v, mask, 0 if keys is None else p).transpose(1, 2)
    head_keys = dropout.column_keys(site, heads, q.device)
    row_keys = (keys[:, None] * head_keys[:, None]).flatten(0, 1)
    column_keys = dropout.column_keys(site + 1, frames, q.device)
    if bias is not None:
        bias = bias.to(q.dtype).repeat_interleave(heads, 0, output_size=rows * heads)[:, None]
    q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
    output: Tensor = _Attention.apply(q, k, v, bias, row_keys, column_keys, p)
    return output.view(rows, heads, frames, -1).transpose(1, 2)


class _Attention(torch.autograd.Function):
    """Computes attention with dropout over tensors of (rows x heads) x frames x width."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, row_keys: Tensor, column_keys: Tensor, p: float
    ) -> Tensor:
        output = q.new_empty(q.shape)
        for block, weights in _attention_weights(q, k, bias):
            kept = dropout.zero_dropped(weights, dropout.noise(row_keys[block], column_keys), dropout.threshold(p))
            _matmul_into(output[block], kept.to(v.dtype), v[block], 1 / (1 - p))
        ctx.save_for_backward(q, k, v, bias, row_keys, column_keys)
        ctx.p = p
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, row_keys, column_keys = ctx.saved_tensors
        threshold = dropout.threshold(ctx.p)
        dropout_scale = 1 / (1 - ctx.p)
        score_scale = dropout_scale * q.size(-1) ** -0.5
        grad_q, grad_k, grad_v = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
        for block, weights in _attention_weights(q, k, bias):
            noise = dropout.noise(row_keys[block], column_keys)
            grad_block = grad_output[block]
            kept = dropout.zero_dropped(weights, noise, threshold).to(v.dtype)
            _matmul_into(grad_v[block], kept.mT, grad_block, dropout_scale)
            del kept  # It is as large as the scores.
            grad_weights = dropout.zero_dropped(grad_block @ v[block].mT, noise, threshold).to(weights.dtype)
            grad_scores = _compat.softmax_backward(grad_weights, weights).to(q.dtype)
            _matmul_into(grad_q[block], grad_scores, k[block], score_scale)
            _matmul_into(grad_k[block], grad_scores.mT, q[block], score_scale)
        return grad_q, grad_k, grad_v, None, None, None, None


def _attention_weights(q: Tensor, k: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    """Yield each block of heads with the softmax of its scores, in float32 or wider."""
    head_count, frames, width = q.shape
    if q.device.type == "cpu":
        block_size = torch.get_num_threads() * max(1, _SCORES_PER_CPU_THREAD // frames**2)
    else:
        block_size = max(1, _SCORES_PER_GPU // frames**2)
    for start in range(0, head_count, block_size):
        block = slice(start, start + block_size)
        block_bias = q.new_zeros(()) if bias is None else bias[block]
        scores = torch.baddbmm(block_bias, q[block], k[block].mT, beta=int(bias is not None), alpha=width**-0.5)
        yield block, scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))


def _matmul_into(target: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    """Overwrite `target` with `scale * left @ right`."""
    target.baddbmm_(left, right, beta=0, alpha=scale)
