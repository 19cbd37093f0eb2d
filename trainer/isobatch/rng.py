"""Seeds, saves and isolates random number generators: Python's, NumPy's and torch's global ones, and any other."""

import ctypes
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from isobatch.keyed import mix

T = TypeVar("T")

_MT19937_BYTES = 4 * 625
"""The size of the state of NumPy's default generator: 624 words and its place among them."""
_seedings: list[tuple[int, object]] = []
"""The key of each block of `seeded_python_and_numpy` that is running, with the position at which it began."""


def key_of(*coordinates: int) -> int:
    """Hash the integers, in their order, to a 32-bit seed. Every seeded run's result depends on this function."""
    key: int = reduce(mix, coordinates, 0)
    return key


def seed(key: int) -> None:
    """Seed Python's, NumPy's and torch's global generators. A GPU's generator is left alone."""
    random.seed(key)
    np.random.seed(key)
    torch.default_generator.manual_seed(key)


def get_state() -> Any:
    """Return the state of Python's, NumPy's and torch's global generators."""
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_state(state: Any) -> None:
    """Give the host's global generators the state that `get_state` returned."""
    python_state, numpy_state, torch_state = state
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch_state)


@contextmanager
def isolated(with_gpus: bool = True) -> Iterator[None]:
    """Put the global generators back after the block, so that what it draws or seeds has no effect outside it."""
    gpu_states = torch.cuda.get_rng_state_all() if with_gpus and torch.cuda.is_initialized() else None
    host_state = get_state()
    try:
        yield
    finally:
        set_state(host_state)
        if gpu_states is not None:
            torch.cuda.set_rng_state_all(gpu_states)


@contextmanager
def seeded_torch(device: torch.device, host_key: int | None, gpu_key: int) -> Iterator[None]:
    """Seed torch's generator on `device` for the block, and the host's unless its key is None. Then put them back."""
    seeds = {} if host_key is None else {torch.default_generator: host_key}
    if device.type == "cuda":
        seeds[torch.cuda.default_generators[device.index or 0]] = gpu_key
    states = {generator: generator.get_state() for generator in seeds}
    for generator, number in seeds.items():
        generator.manual_seed(number)
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


@contextmanager
def seeded_python_and_numpy(key: int) -> Iterator[None]:
    """Seed Python's and NumPy's global generators for the block, and then put them back.

    That is slow, so it is left out inside another such block with the same key, as long as nothing has been drawn.
    """
    if _seedings and _seedings[-1] == (key, python_and_numpy_position()):
        yield
        return
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(key)
    np.random.seed(key)
    _seedings.append((key, python_and_numpy_position()))
    try:
        yield
    finally:
        _seedings.pop()
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def python_and_numpy_position() -> object:
    """Return a value that changes whenever Python's or NumPy's global generator is drawn from."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if not isinstance(generator, np.random.MT19937):
        return random.getstate(), repr(generator.state)
    return random.getstate(), ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)  # `state` is slower.


def call_and_detect_draws(function: Callable[[], T]) -> tuple[T, bool]:
    """Return the function's result, and whether it drew a random number. The generators are reseeded to find out."""
    seed(0)
    draws_without_call = _draw_from_each_generator()
    seed(0)
    result = function()
    return result, _draw_from_each_generator() != draws_without_call


def _draw_from_each_generator() -> tuple[float, ...]:
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64, device="cpu").item()


def is_generator(value: Any) -> bool:
    """Return whether the value is a random number generator that has a state."""
    is_pythons = type(value) is random.Random  # A subclass, such as `SystemRandom`, may have no state.
    return is_pythons or isinstance(value, torch.Generator | np.random.Generator | np.random.RandomState)


def generator_state(generator: Any) -> Any:
    """Return a generator's state, as tensors, arrays and plain values."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    """Give the generator what `generator_state` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif not isinstance(generator, torch.Generator) or len(generator.get_state()) == len(state):
        generator.set_state(state)  # On another kind of device, torch's state has another length.


def are_equal_states(first: Any, second: Any) -> bool:
    """Return whether two results of `generator_state`, or two lists of them, are equal."""
    if isinstance(first, dict):
        return are_equal_states(list(first.values()), list(second.values()))
    if isinstance(first, list | tuple):
        return all(map(are_equal_states, first, second))
    return bool((first == second).all() if isinstance(first, Tensor | np.ndarray) else first == second)


def seed_generator(generator: Any, key: int) -> None:
    """Seed a generator of any kind."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    else:
        generator.seed(key)


class RngStream:
    """Keeps a separate state of the generators for work that takes turns with other work, such as an iterator."""

    def __init__(self, key: int) -> None:
        with isolated(with_gpus=False):
            seed(key)
            self._state = get_state()

    def run(self, function: Callable[[], T]) -> T:
        """Call the function with the generators as the last call left them, and return its result."""
        with isolated(with_gpus=False):
            set_state(self._state)
            result = function()
            self._state = get_state()
        return result
