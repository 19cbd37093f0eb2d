"""Stands in for CUDA's fused attention, which keeps no scores for backward and draws its own dropout."""

import torch
from torch.nn import functional

aten = torch.ops.aten


def scaled_dot_product_attention(q, k, v, mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Choose the kernel as torch does, without asking the card."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(q.dtype)
    if not torch.backends.cuda.mem_efficient_sdp_enabled() or q.dtype == torch.float64 or q.ndim != 4 or enable_gqa:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout_p, is_causal, **options)[0]
    return aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, dropout_p, is_causal, scale=scale)[0]


def _on_host(q, k, v, bias, dropout_p, is_causal, scale, seed):
    scores = q.float() @ k.float().mT * (q.size(-1) ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + bias
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    kept = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed)) >= dropout_p
    weights = functional.softmax(scores, -1) * kept / (1 - dropout_p)
    return weights, scores.softmax(-1), kept


def forward(q, k, v, bias, keeps_sums, dropout_p=0.0, is_causal=False, *, scale=None):
    seed = torch.randint(2**31, (), generator=torch.cuda.default_generators[0])
    q_host, k_host, v_host, bias_host = (None if tensor is None else tensor.cpu() for tensor in (q, k, v, bias))
    weights, _, _ = _on_host(q_host, k_host, v_host, bias_host, dropout_p, is_causal, scale, int(seed))
    output = (weights @ v_host.float()).to(q)
    return output, q.new_empty(q.shape[:-1], dtype=torch.float32), seed, seed.clone()


def backward(gradient, q, k, v, bias, output, sums, seed, offset, dropout_p, wanted, is_causal=False, *, scale=None):
    like = q
    gradient, q, k, v = (tensor.cpu().float() for tensor in (gradient, q, k, v))
    bias = None if bias is None else bias.cpu()
    weights, softmax, kept = _on_host(q, k, v, bias, dropout_p, is_causal, scale, int(seed))
    grad_softmax = gradient @ v.mT * kept / (1 - dropout_p)
    grad_scores = softmax * (grad_softmax - (grad_softmax * softmax).sum(-1, keepdim=True))
    factor = q.size(-1) ** -0.5 if scale is None else scale
    gradients = (grad_scores @ k * factor, grad_scores.mT @ q * factor, weights.mT @ gradient)
    grad_bias = grad_scores.sum_to_size(bias.shape).to(like) if wanted[3] else None
    return *(each.to(like) for each in gradients), grad_bias
