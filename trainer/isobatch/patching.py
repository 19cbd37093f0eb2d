"""Replaces an attribute of an object for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Give one instance or module that attribute in the block, past any `__setattr__`, and then what it had before."""
    previous = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if previous is _ABSENT:
            del vars(owner)[name]
        else:
            vars(owner)[name] = previous
