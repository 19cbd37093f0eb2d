"""Gives each module call the key of its random draws, and keeps those draws for the backward passes that repeat them.

A key follows from the state of torch's host generator, which moves on only if the call has drawn. So a loop that saves
or seeds that generator is repeatable, and a module without dropout leaves the loop's own random numbers as they were.
"""

import weakref
from collections import ChainMap
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isobatch.layers import outputs
from isobatch.randomness.draws import MadeDraws

_KEY_RANGE = 2**32


def next_key() -> int:
    """Return a key that follows from the host generator's state, and leave that as it is."""
    generator = torch.Generator()
    generator.set_state(torch.get_rng_state())
    return int(torch.randint(_KEY_RANGE, (), generator=generator, device="cpu"))


def use_up_key() -> None:
    """Move the host generator on, so that `next_key` gives another key."""
    torch.randint(_KEY_RANGE, (), generator=torch.default_generator, device="cpu")


@dataclass(eq=False)
class _Record:
    module_id: int
    key: int
    made: MadeDraws


class RepeatableDraws:
    """Holds the draws of the calls that a backward pass may run again, in whole or in part.

    A call's draws are kept until the next backward pass has ended, and after that for as long as its graph lives.
    """

    def __init__(self) -> None:
        self.of_loop: MadeDraws = {}
        """The draws that the loop has made between its calls, if an adapter keys those."""
        self._recent: list[_Record] = []
        self._records: weakref.WeakKeyDictionary[_Record, None] = weakref.WeakKeyDictionary()

    def add(self, module: nn.Module, key: int, made: MadeDraws, output: Any) -> None:
        """Keep what an outermost call has drawn."""
        record = _Record(id(module), key, made)
        self._recent.append(record)
        self._records[record] = None
        for leaf in outputs.leaves_of(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.grad_fn.metadata.setdefault(__name__, []).append(record)  # type: ignore[attr-defined]

    def is_repeating(self, module: nn.Module) -> bool:
        """Return whether a call in a backward pass repeats an outermost one, as the loop's own checkpoint does."""
        keys = [record.key for record in list(self._records) if record.module_id == id(module)]
        return bool(keys) and next_key() in keys

    def for_backward(self, new: MadeDraws) -> MadeDraws:
        """Return all the draws that are kept. Any that a backward pass adds go into `new`."""
        kept: dict[Any, Any] = {}
        for record in list(self._records):
            kept |= record.made
        return ChainMap(new, kept, self.of_loop)

    def end_backward(self) -> None:
        """Let go of the draws whose graphs are gone."""
        self._recent.clear()
