"""Writes torch's random operators in terms of a `HashedDraw`.

These are the operators at the bottom: `torch.randn`, `nn.Dropout`, `nn.LSTM` and all the rest call them. Each function
takes `draw`, which gives the `HashedDraw` for a shape, and then the operator's own arguments. It returns
`NotImplemented` to leave the call to torch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isobatch.randomness.gamma import gamma_quantile
from isobatch.randomness.hashing import HashedDraw

Draw = Callable[[Sequence[int]], HashedDraw]


def _bernoulli_with_number(draw: Draw, tensor: Tensor, p: float = 0.5) -> Any:
    return draw(tensor.shape).mask(p, out=tensor) if 0 <= p <= 1 else NotImplemented


def _bernoulli_with_tensor(draw: Draw, tensor: Tensor, p: Tensor) -> Tensor:
    return tensor.copy_(draw(tensor.shape).uniform() < p.to(tensor.device))


def _dropout(draw: Draw, tensor: Tensor, p: float, train: bool | None) -> Any:
    """Stand in for CUDA's fused dropout, with the mask that the CPU gets from `bernoulli_`."""
    if train is False or not 0 < p < 1:
        return NotImplemented
    mask = draw(tensor.shape).mask(1 - p, out=torch.empty_like(tensor, dtype=torch.bool))
    # Each of these is one kernel. The first is the quicker, but on CUDA only the second keeps a transposed layout.
    if tensor.is_contiguous():
        return torch.ops.aten.native_dropout_backward(tensor, mask, 1 / (1 - p)), mask
    return torch.addcmul(tensor.new_zeros(()), tensor, mask, value=1 / (1 - p)), mask


def _uniform(draw: Draw, tensor: Tensor, low: float = 0, high: float = 1) -> Any:
    if low > high:
        return NotImplemented
    tensor.copy_(draw(tensor.shape).uniform().mul_(high - low).add_(low))
    return tensor.masked_fill_(tensor >= high, low)  # Rounding may reach the upper end, which is excluded.


def _normal(draw: Draw, tensor: Tensor, mean: float = 0, std: float = 1) -> Any:
    return tensor.copy_(draw(tensor.shape).normal().mul_(std).add_(mean)) if std >= 0 else NotImplemented


def _normal_with_tensors(draw: Draw, mean: Tensor | float, std: Tensor | float = 1) -> Tensor:
    shape = torch.broadcast_shapes(torch.as_tensor(mean).shape, torch.as_tensor(std).shape)
    return draw(shape).normal().to(torch.result_type(mean, std)).mul_(std).add_(mean)


def _log_normal(draw: Draw, tensor: Tensor, mean: float = 1, std: float = 2) -> Tensor:
    return tensor.copy_(draw(tensor.shape).normal().mul_(std).add_(mean).exp_())


def _exponential(draw: Draw, tensor: Tensor, rate: float = 1) -> Tensor:
    return tensor.copy_(draw(tensor.shape).uniform().log_().div_(-rate))


def _cauchy(draw: Draw, tensor: Tensor, median: float = 0, sigma: float = 1) -> Tensor:
    return tensor.copy_(draw(tensor.shape).uniform().sub_(0.5).mul_(math.pi).tan_().mul_(sigma).add_(median))


def _integers_between(draw: Draw, tensor: Tensor, low: int, high: int | None) -> Any:
    if high is None or not 0 < high - low < 2**63:
        return NotImplemented
    return tensor.copy_(draw(tensor.shape).integers() % (high - low) + low)


def _integers_below(draw: Draw, tensor: Tensor, high: int) -> Any:
    return _integers_between(draw, tensor, 0, high)


def _permutation(draw: Draw, length: int, *, out: Tensor) -> Tensor:
    return out.resize_(length).copy_(draw((length,)).integers().argsort())


def _multinomial(draw: Draw, weights: Tensor, count: int, replacement: bool = False) -> Any:
    if weights.ndim not in (1, 2):
        return NotImplemented
    if replacement:
        totals = weights.double().cumsum(-1)
        points = draw((*weights.shape[:-1], count)).uniform() * totals[..., -1:]
        return torch.searchsorted(totals, points).clamp_(max=weights.shape[-1] - 1)
    exponentials = draw(weights.shape).uniform().log_().neg_()
    return (weights / exponentials).topk(count).indices


def _gamma(draw: Draw, concentration: Tensor) -> Tensor:
    values = gamma_quantile(concentration.detach().cpu().double(), draw(concentration.shape).uniform().cpu().double())
    return values.to(concentration).clamp_(min=torch.finfo(concentration.dtype).tiny)


def _dirichlet(draw: Draw, concentration: Tensor) -> Tensor:
    gammas = _gamma(draw, concentration.double())
    limits = torch.finfo(concentration.dtype)
    return (gammas / gammas.sum(-1, keepdim=True)).to(concentration).clamp_(limits.tiny, 1 - limits.eps)


HASHED_OPERATORS: dict[str, Callable[..., Any]] = {
    "aten.bernoulli_.float": _bernoulli_with_number,
    "aten.bernoulli_.Tensor": _bernoulli_with_tensor,
    "aten.native_dropout.default": _dropout,
    "aten.uniform_.default": _uniform,
    "aten.normal_.default": _normal,
    "aten.normal.Tensor_float": _normal_with_tensors,
    "aten.normal.float_Tensor": _normal_with_tensors,
    "aten.normal.Tensor_Tensor": _normal_with_tensors,
    "aten.log_normal_.default": _log_normal,
    "aten.exponential_.default": _exponential,
    "aten.cauchy_.default": _cauchy,
    "aten.random_.from": _integers_between,
    "aten.random_.to": _integers_below,
    "aten.randperm.generator_out": _permutation,
    "aten.multinomial.default": _multinomial,
    "aten._standard_gamma.default": _gamma,
    "aten._sample_dirichlet.default": _dirichlet,
}
"""The keyed version of each operator, by name. Any other runs as torch wrote it, seeded with the draw's key."""
