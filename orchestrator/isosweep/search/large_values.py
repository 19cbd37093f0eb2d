"""Shrinks a metric's huge values for the samplers, pruners and models, which subtract and square them.

A trial that blows up may report any finite value, and its record keeps that value as it is.
"""

import math

LARGEST_PLAIN_VALUE = 1e50


def compress(value: float) -> float:
    """Return the value, or beyond `LARGEST_PLAIN_VALUE` one that grows only as its logarithm. The order is kept.

    A finite value comes out below 1e53 in size, and an infinite one stays infinite.
    """
    if abs(value) <= LARGEST_PLAIN_VALUE:
        return value
    size = LARGEST_PLAIN_VALUE * (1 + math.log(abs(value) / LARGEST_PLAIN_VALUE))
    return math.copysign(size, value)
