"""Says whether module calls and backward passes are to be left alone for now, by every `CallSplitter`."""

from collections.abc import Iterator
from contextlib import contextmanager

_depth = 0


def is_suspended() -> bool:
    """Return whether a block of `passing_through` is running."""
    return _depth > 0


@contextmanager
def passing_through() -> Iterator[None]:
    """Leave the block's module calls and backward passes alone."""
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
