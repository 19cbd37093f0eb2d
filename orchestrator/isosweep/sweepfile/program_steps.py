"""Chooses the iterations that a program reports, since its length is not known beforehand."""

from collections.abc import Sequence
from functools import lru_cache

_REPORT_ALL_UP_TO = 256
_REPORTS_PER_DOUBLING = 16
_MAX_ITERATIONS = 2**31


@lru_cache(16)
def program_steps(bands: tuple[int, ...]) -> Sequence[int]:
    """Return the iterations, from 0, that a program reports: all of the first, then ever fewer, and every band.

    A program that logs at every step then costs the controller little. The steps are the same for every trial, because
    pruners compare trials at equal steps.
    """
    counts = {*bands, *range(1, _REPORT_ALL_UP_TO)}
    start = _REPORT_ALL_UP_TO
    while start < _MAX_ITERATIONS:
        counts.update(range(start, 2 * start, start // _REPORTS_PER_DOUBLING))
        start *= 2
    return tuple(sorted(count - 1 for count in counts if count < _MAX_ITERATIONS))
