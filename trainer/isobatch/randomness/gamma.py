"""Inverts the distribution function of the gamma distribution, so that one uniform draw gives one gamma draw."""

import math

import torch
from torch import Tensor

_MAX_STEPS = 60
_TOLERANCE = 1e-8
"""The last step's size relative to the value. The error that is left is about its square."""
_LOG_TINY = math.log(torch.finfo(torch.float64).tiny)


def gamma_quantile(concentration: Tensor, probability: Tensor) -> Tensor:
    """Return the value below which a gamma draw of scale 1 falls with that probability. Both tensors are float64.

    This is Newton's method on the logarithm of the distribution function against the logarithm of the value. That
    curve is concave, so the method converges from any start. Each element's result depends on that element alone.
    """
    log_probability = probability.log()
    log_normaliser = concentration.lgamma()
    lower_bound = (log_probability + (concentration + 1).lgamma()) / concentration
    log_value = torch.maximum(lower_bound, _wilson_hilferty(concentration, probability).log())
    is_open = log_value > _LOG_TINY  # Below that, the bound is the answer.
    for _ in range(_MAX_STEPS):
        value = log_value.exp()
        log_reached = torch.special.gammainc(concentration, value).log()
        slope = (concentration * log_value - value - log_normaliser - log_reached).exp()
        step = (log_probability - log_reached) / slope
        log_value = torch.where(is_open, torch.maximum(log_value + step, lower_bound), log_value)
        is_open &= step.abs() > _TOLERANCE
        if not is_open.any():
            break
    return log_value.exp()


def _wilson_hilferty(concentration: Tensor, probability: Tensor) -> Tensor:
    """Return the estimate of a quantile that takes the draw's cube root to be normal. It is good for large shapes."""
    variance = 1 / (9 * concentration)
    cube_root: Tensor = 1 - variance + torch.special.ndtri(probability) * variance.sqrt()
    return concentration * cube_root.clamp(min=0) ** 3
