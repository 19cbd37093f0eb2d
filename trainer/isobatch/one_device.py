"""Makes `torch.distributed` act as on one device while a step runs.

Ranks run different numbers of micro-batches, or all run the whole batch. So a step that gathers other ranks' rows would
hang, or get each row several times. With a world of one, it gets the rows that it was given, as on one device. If it
then mixes them, it is found to, like any other step, and is given the whole batch.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from isobatch import _compat


@dataclass
class _State:
    is_active: bool = False
    has_whole_batch: bool = False


_state = _State()


def is_active() -> bool:
    """Return whether a step is running, and so the world has one rank."""
    return _state.is_active


def has_whole_batch() -> bool:
    """Return whether the step that is running has all the rows, so that its first row is the batch's first."""
    return _state.is_active and _state.has_whole_batch


@contextmanager
def active(has_whole_batch: bool) -> Iterator[None]:
    """Send the block's collectives to this rank's own group, whichever group they name."""
    own_group = _own_group(os.getpid())

    def redirect(method: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method(own_group if _state.is_active else group, *args, **kwargs)

    _state.is_active = True
    _state.has_whole_batch = has_whole_batch
    try:
        with _compat.intercept_process_groups(redirect):
            yield
    finally:
        _state.is_active = False


@contextmanager
def suspended() -> Iterator[None]:
    """Let the block reach the other ranks, also from inside a step."""
    was_active = _state.is_active
    _state.is_active = False
    try:
        yield
    finally:
        _state.is_active = was_active


@cache
def _own_group(process_id: int) -> Any:
    """Return this process's group of one. A forked child needs another, since a group has threads."""
    return _compat.process_group_of_one()
