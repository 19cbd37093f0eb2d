"""Replaces an attribute of the user's or a library's object for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Give one instance or module that attribute in the block, past any `__setattr__`, and then what it had before."""
    previous = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if previous is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = previous
