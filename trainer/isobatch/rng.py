"""The host's global random number generators (Python's, NumPy's and torch's), set from a key or set aside."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import torch

from isobatch.keyed import mix

T = TypeVar("T")


def key_of(*coordinates: int) -> int:
    key: int = reduce(mix, coordinates, 0)
    return key


def seed(key: int) -> None:
    random.seed(key)
    np.random.seed(key)
    torch.default_generator.manual_seed(key)


def state() -> Any:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_state(saved: Any) -> None:
    random.setstate(saved[0])
    np.random.set_state(saved[1])
    torch.set_rng_state(saved[2])


@contextmanager
def preserve_rng() -> Iterator[None]:
    """What the block draws or seeds is not seen after it."""
    outer = state()
    try:
        yield
    finally:
        set_state(outer)


def watched(call: Callable[[], T]) -> tuple[T, bool]:
    """The call's result, and whether it drew a random number."""
    seed(0)
    untouched = _next_draws()
    seed(0)
    return call(), _next_draws() != untouched


def _next_draws() -> tuple[float, ...]:
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64, device="cpu").item()


class RngStream:
    """Random numbers of its own for a piece of work that takes turns with others, such as an iterator."""

    def __init__(self, key: int) -> None:
        with preserve_rng():
            seed(key)
            self._state = state()

    def run(self, call: Callable[[], T]) -> T:
        with preserve_rng():
            set_state(self._state)
            result = call()
            self._state = state()
        return result
