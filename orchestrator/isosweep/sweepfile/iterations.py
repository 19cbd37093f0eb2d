"""Which of a program's logged values the controller hears of, so that logging at every step costs it little."""

from collections.abc import Sequence
from functools import lru_cache

_ALL_UP_TO = 256
_PER_DOUBLING = 16


@lru_cache(16)
def thinned(bands: tuple[int, ...]) -> Sequence[int]:
    """Steps, from 0. They are the same for every trial, since pruners compare trials at equal steps."""
    counts, count = {*bands, *range(1, _ALL_UP_TO)}, _ALL_UP_TO
    while count < 2**31:
        counts.update(range(count, 2 * count, count // _PER_DOUBLING))
        count *= 2
    return tuple(sorted(count - 1 for count in counts if count < 2**31))
