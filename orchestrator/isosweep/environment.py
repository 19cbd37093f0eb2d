"""Sets environment variables for a while."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def variables_set(**variables: str | None) -> Iterator[None]:
    """Set those of the variables that have a value, for the length of the block."""
    given = {name: value for name, value in variables.items() if value}
    previous = {name: os.environ[name] for name in given if name in os.environ}
    os.environ.update(given)
    try:
        yield
    finally:
        for name in given:
            os.environ.pop(name, None)
        os.environ.update(previous)
