"""Defines W&B's numeric distributions, as functions from a quantile to a value and back."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import NormalDist

_STANDARD_NORMAL = NormalDist()


@dataclass(frozen=True)
class NumericDistribution:
    """Describes a distribution that has two arguments, such as `min` and `max`."""

    keys: tuple[str, str]
    """The keys under which a sweep file gives the two arguments."""
    value_at: Callable[[float, float, float], float]
    """The inverse CDF, which takes a quantile and the two arguments."""
    quantile_of: Callable[[float, float, float], float]
    """The CDF, which takes a value and the two arguments. Out of range, it may be below 0 or above 1."""
    defaults: dict[str, float] = field(default_factory=dict)
    """The arguments that may be left out, by key."""


def _uniform_value(quantile: float, low: float, high: float) -> float:
    return low + quantile * (high - low)


def _uniform_quantile(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low)


def _normal_value(quantile: float, mu: float, sigma: float) -> float:
    return mu + sigma * _STANDARD_NORMAL.inv_cdf(quantile)


def _normal_quantile(value: float, mu: float, sigma: float) -> float:
    return _STANDARD_NORMAL.cdf((value - mu) / sigma) if sigma else 0.5


def _beta_value(quantile: float, a: float, b: float) -> float:
    from scipy.special import betaincinv  # SciPy is slow to import, and rarely needed.

    return float(betaincinv(a, b, quantile))


def _beta_quantile(value: float, a: float, b: float) -> float:
    from scipy.special import betainc

    return float(betainc(a, b, min(value, 1)))


def _log(value: float) -> float:
    """Return the natural logarithm, or minus infinity for 0, which rounding to `q` can give."""
    return math.log(value) if value > 0 else -math.inf


_UNIFORM = NumericDistribution(("min", "max"), _uniform_value, _uniform_quantile)
_LOG_UNIFORM_VALUES = NumericDistribution(
    ("min", "max"),
    value_at=lambda quantile, low, high: low * (high / low) ** quantile,
    quantile_of=lambda value, low, high: _uniform_quantile(_log(value), _log(low), _log(high)),
)

NUMERIC_DISTRIBUTIONS = {
    "int_uniform": _UNIFORM,
    "uniform": _UNIFORM,
    "log_uniform_values": _LOG_UNIFORM_VALUES,
    "inv_log_uniform_values": _LOG_UNIFORM_VALUES,
    "log_uniform": NumericDistribution(
        ("min", "max"),
        value_at=lambda quantile, low, high: math.exp(_uniform_value(quantile, low, high)),
        quantile_of=lambda value, low, high: _uniform_quantile(_log(value), low, high),
    ),
    "inv_log_uniform": NumericDistribution(
        ("min", "max"),
        value_at=lambda quantile, low, high: math.exp(_uniform_value(quantile, -high, -low)),
        quantile_of=lambda value, low, high: _uniform_quantile(_log(value), -high, -low),
    ),
    "normal": NumericDistribution(("mu", "sigma"), _normal_value, _normal_quantile, defaults={"mu": 0, "sigma": 1}),
    "log_normal": NumericDistribution(
        ("mu", "sigma"),
        value_at=lambda quantile, mu, sigma: math.exp(_normal_value(quantile, mu, sigma)),
        quantile_of=lambda value, mu, sigma: _normal_quantile(_log(value), mu, sigma),
        defaults={"mu": 0, "sigma": 1},
    ),
    "beta": NumericDistribution(("a", "b"), _beta_value, _beta_quantile, defaults={"a": 1, "b": 1}),
}
"""The distributions by name. One whose name starts with `q_` is the same as that without, and is then rounded."""
