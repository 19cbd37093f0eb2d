"""Defines `keyed_dropout`, and the hash from which all seeds are derived.

A user's pickled module refers to `_name_next_call` and to the attribute that holds the seed, so both keep their names.
"""

from typing import Any, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)

_SEED_ATTRIBUTE = "_isobatch_dropout_seed"
_LOW_32_BITS = 0xFFFFFFFF


def keyed_dropout(module: M, seed: int | None = None) -> M:
    """Make `isobatch.Trainer` treat the module as under `randomness="exact"`, and return the module.

    `seed` is the seed of the step's random draws, and defaults to torch's current one.
    """
    setattr(module, _SEED_ATTRIBUTE, (torch.initial_seed() if seed is None else seed) & _LOW_32_BITS)
    return module


def seed_of(module: nn.Module) -> int | None:
    """Return the seed that `keyed_dropout` gave the module or a part of it, or None if it was never called."""
    seeds = (vars(layer)[_SEED_ATTRIBUTE] for layer in module.modules() if _SEED_ATTRIBUTE in vars(layer))
    return next(seeds, None)


def mix(key: Any, value: Any) -> Any:
    """Return a 32-bit hash of two integers or int64 tensors. No product exceeds 63 bits, so every device agrees."""
    mixed = (key * 0x3C6EF35F + (value & _LOW_32_BITS) + 0x7F4A7C15) & _LOW_32_BITS
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        mixed = ((mixed ^ (mixed >> 15)) * multiplier) & _LOW_32_BITS
    return mixed ^ (mixed >> 15)


def _name_next_call(name: str, layer: nn.Module, inputs: Any) -> None:
    """Do nothing. This function exists because stored pickles of modules name it as a hook of dropout layers."""
