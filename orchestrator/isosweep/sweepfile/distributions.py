"""W&B's numeric distributions, as functions from a quantile to a value and back."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import NormalDist

_NORMAL = NormalDist()


@dataclass(frozen=True)
class Shape:
    keys: tuple[str, str]
    at: Callable[[float, float, float], float]
    """The value at a quantile, given the two keys' values."""
    quantile: Callable[[float, float, float], float]
    defaults: dict[str, float] = field(default_factory=dict)


def _between(quantile: float, low: float, high: float) -> float:
    return low + quantile * (high - low)


def _place(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low)


def _normal_at(quantile: float, mu: float, sigma: float) -> float:
    return mu + sigma * _NORMAL.inv_cdf(quantile)


def _normal_quantile(value: float, mu: float, sigma: float) -> float:
    return _NORMAL.cdf((value - mu) / sigma) if sigma else 0.5


def _beta_at(quantile: float, a: float, b: float) -> float:
    from scipy.special import betaincinv  # slow to import, and rarely needed

    return float(betaincinv(a, b, quantile))


def _beta_quantile(value: float, a: float, b: float) -> float:
    from scipy.special import betainc

    return float(betainc(a, b, min(value, 1)))


def _log(value: float) -> float:
    return math.log(value) if value > 0 else -math.inf


_BOUNDS, _MOMENTS = ("min", "max"), ("mu", "sigma")
_UNIFORM = Shape(_BOUNDS, _between, _place)
_LOG_VALUES = Shape(
    _BOUNDS,
    lambda quantile, low, high: low * (high / low) ** quantile,
    lambda value, low, high: _place(_log(value), _log(low), _log(high)),
)
SHAPES = {
    "int_uniform": _UNIFORM,
    "uniform": _UNIFORM,
    "log_uniform_values": _LOG_VALUES,
    "inv_log_uniform_values": _LOG_VALUES,
    "log_uniform": Shape(
        _BOUNDS,
        lambda quantile, low, high: math.exp(_between(quantile, low, high)),
        lambda value, low, high: _place(_log(value), low, high),
    ),
    "inv_log_uniform": Shape(
        _BOUNDS,
        lambda quantile, low, high: math.exp(_between(quantile, -high, -low)),
        lambda value, low, high: _place(_log(value), -high, -low),
    ),
    "normal": Shape(_MOMENTS, _normal_at, _normal_quantile, {"mu": 0, "sigma": 1}),
    "log_normal": Shape(
        _MOMENTS,
        lambda quantile, mu, sigma: math.exp(_normal_at(quantile, mu, sigma)),
        lambda value, mu, sigma: _normal_quantile(_log(value), mu, sigma),
        {"mu": 0, "sigma": 1},
    ),
    "beta": Shape(("a", "b"), _beta_at, _beta_quantile, {"a": 1, "b": 1}),
}
"""By name, without the `q_` of those that are rounded."""
