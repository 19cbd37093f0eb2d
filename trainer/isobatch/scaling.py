"""Scales a learning rate from one batch size to another."""

import math
from collections.abc import Callable

from isobatch.errors import UsageError

Rule = str | Callable[[float, float, float], float]


def scale_lr(lr: float, notional: float, reference: float, rule: Rule = "sqrt") -> float:
    """Return the rate for a batch of `notional`, given that `lr` suits a batch of `reference`.

    `rule` is "linear" (for SGD), "sqrt" (for Adam), "none", or a function of (lr, notional, reference).
    """
    if not (notional > 0 and reference > 0):
        raise UsageError(f"Batch sizes must be above 0, but notional is {notional!r} and reference is {reference!r}.")
    if callable(rule):
        return float(rule(lr, notional, reference))
    factors = {"none": 1.0, "linear": notional / reference, "sqrt": math.sqrt(notional / reference)}
    if rule not in factors:
        raise UsageError(f"{rule!r} is not a scaling rule. Use 'linear', 'sqrt', 'none' or a function.")
    return lr * factors[rule]
