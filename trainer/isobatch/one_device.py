"""Makes `torch.distributed` act as on one device while a step runs.

Ranks run different numbers of micro-batches, or all run the whole batch. So a step that gathers other ranks' rows would
hang, or get each row several times. With a world of one, it gets the rows that it was given, as on one device. If it
then mixes them, it is found to, like any other step, and is given the whole batch.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import distributed, nn

from isobatch import _compat
from isobatch.patching import replaced

_WORLD_SIZE = re.compile("world|^ws$|^n(um)?_?(gpus|devices|replicas|processes|procs)$")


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
def active(layers: Iterable[nn.Module], has_whole_batch: bool) -> Iterator[None]:
    """Send the block's collectives to this rank's own group, whichever group they name."""
    own_group = _own_group(os.getpid())

    def redirect(method: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method(own_group if _state.is_active else group, *args, **kwargs)

    copies = list(_stored_copies(layers, has_whole_batch))
    _state.is_active = True
    _state.has_whole_batch = has_whole_batch
    try:
        with ExitStack() as stack:
            stack.enter_context(_compat.intercept_process_groups(redirect))
            for attributes, name, value in copies:
                stack.callback(attributes.update, {name: attributes[name]})
                attributes[name] = value
            yield
    finally:
        _state.is_active = False


def suspended() -> AbstractContextManager[None]:
    """Let a block reach the other ranks, also from inside a step."""
    return replaced(_state, "is_active", False)


def _stored_copies(layers: Iterable[nn.Module], has_whole_batch: bool) -> Iterator[tuple[dict[str, Any], str, int]]:
    """Yield each attribute in which a layer has stored the world size, or the rank beside it, with its value on one."""
    world_size = distributed.get_world_size()
    for attributes in map(vars, layers):
        numbers = {name: value for name, value in attributes.items() if type(value) is int}
        sizes = [name for name, value in numbers.items() if value == world_size and _WORLD_SIZE.search(name)]
        yield from ((attributes, name, 1) for name in sizes)
        if sizes and has_whole_batch:
            yield from ((attributes, name, 0) for name in numbers if name in ("rank", "global_rank"))


@cache
def _own_group(process_id: int) -> Any:
    """Return this process's group of one. A forked child needs another, since a group has threads."""
    return _compat.process_group_of_one()
