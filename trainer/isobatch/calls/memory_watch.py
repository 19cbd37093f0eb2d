"""Keeps a loop's forward passes, its own code and its backward passes within the device's memory.

The loop's code cannot be run again, so a lack of memory is mended in the operator that meets it: saved tensors are
offloaded, and that one operator is repeated. This slows every operator a little, so it is on only while memory is short
or has yet to be measured.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isobatch import _compat
from isobatch.allocation_counter import WrapperTensor, never_allocates
from isobatch.memory import RunOperator, is_out_of_memory, memory_of, run_operator
from isobatch.offload.offloader import Offloader

_WORKING_ROOM = 3
"""The memory that is kept free, in multiples of the largest tensor. An operator's backward pass needs about that."""
_MAX_RELAXED_SHARE = 0.6
"""The share of the memory up to which a loop may go unwatched."""
_FREED_SHARES = (1 / 16, 1 / 4, math.inf)
"""How much of the memory is freed before each repetition of an operator."""


class MemoryWatch:
    """Watches one device from a module's call until the next backward pass has ended.

    Attributes:
        is_short: Whether memory has run out or come close, so that every pass is watched.
        later_bytes: What the optimizers may add to a measured peak.
    """

    def __init__(self, device: torch.device, limit: int | None) -> None:
        self.device = device
        self.memory = memory_of(device, limit)
        self.offloader = Offloader(self.memory, device, (), _WORKING_ROOM)
        self.is_short = False
        self.later_bytes = 0
        self._retry = _OperatorRetry(self._make_room, self.offloader.note_size)
        self._started: ExitStack | None = None

    @property
    def is_needed(self) -> bool:
        """Return whether even a call that has been measured must be watched. Only a watch enforces a CPU's limit."""
        return self.is_short or (self.device.type == "cpu" and self.memory.limit is not None)

    @property
    def is_on(self) -> bool:
        """Return whether operators are being watched."""
        return self._started is not None

    def take_recomputed_bytes(self) -> int:
        """Return the most bytes that any activation checkpoint has made since the last call.

        The backward pass makes those again, and they cannot be offloaded.
        """
        by_checkpoint = self._retry.bytes_by_checkpoint
        most = max(by_checkpoint.values(), default=0)
        by_checkpoint.clear()
        return most

    def set_limit(self, limit: int | None) -> None:
        """Use that limit from the next watch on."""
        if limit != self.memory.limit:
            self.memory.limit = limit
            self.is_short = True

    @contextmanager
    def watching(self, stays_on: bool) -> Iterator[None]:
        """Watch a block. With `stays_on`, go on until `stop`, unless the loop has a dispatch mode of its own open."""
        was_on = self.is_on
        stays_on = stays_on and _compat.top_dispatch_mode() is None
        try:
            if not was_on:
                self._start()
            with self.memory.counting("all"):
                yield
        except BaseException:
            self.stop()
            raise
        if not was_on and not stays_on:
            self.stop()

    def stop(self) -> None:
        """Stop watching, and note how much memory was taken. Inside another dispatch mode, that must wait."""
        if self._started is None or _compat.top_dispatch_mode() is not self._retry:
            return
        started, self._started = self._started, None
        started.close()
        self._retry.bytes_by_checkpoint.clear()
        self.offloader.leave_store()
        self.offloader.set_weights(())
        if not self.is_needed:
            self.is_short = self.memory.peak() + self.later_bytes > _MAX_RELAXED_SHARE * self.memory.capacity()

    def _start(self) -> None:
        with ExitStack() as stack:
            self._retry.run_operator = stack.enter_context(self.memory.watch_operators(measure=not self.is_needed))
            stack.enter_context(self.memory.counting("derived"))  # What the loop loads between calls is on the host.
            stack.enter_context(self._retry)
            self._started = stack.pop_all()

    def _make_room(self, share: float) -> bool:
        self.is_short = True
        return self.offloader.free(share * self.memory.capacity())


class _OperatorRetry(_compat.CompilingDispatchMode):
    """Repeats an operator that has run out of memory, for as long as `make_room` frees some."""

    supports_higher_order_operators = True

    def __init__(self, make_room: Callable[[float], bool], note_size: Callable[[int], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._make_room = make_room
        self._note_size = note_size
        self.run_operator: RunOperator = run_operator
        self.bytes_by_checkpoint: Counter[object] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if types and any(issubclass(each, WrapperTensor) for each in types):
            return NotImplemented  # Torch then calls the subclass, with this mode still active.
        kind = _kind_of(func)
        if kind.is_view:
            return func(*args, **(kwargs or {}))
        result = self._run(func, kind, args, kwargs or {})
        checkpoint = _compat.innermost_checkpoint() if kind.makes_tensor else None
        if checkpoint is not None and isinstance(result, Tensor) and result.layout is torch.strided:
            size = 0 if result.is_nested else result.nbytes
            self.bytes_by_checkpoint[checkpoint] += size
            self._note_size(size)  # The offloader does not see what a checkpoint saves.
        return result

    def _run(self, operator: Any, kind: "_Kind", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        undo: Callable[[], None] | None = None
        if kind.is_random:
            undo = partial(torch.set_rng_state, torch.get_rng_state())
        elif kind.moves_statistics:
            undo = _save_statistics(operator, args, kwargs)
        for share in _FREED_SHARES if kind.can_repeat else ():
            try:
                return self._run_once(operator, kind, args, kwargs)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            if undo is not None:
                undo()
            with _compat.without_torch_functions():
                if not self._make_room(share):
                    break
        return self._run_once(operator, kind, args, kwargs)

    def _run_once(self, operator: Any, kind: "_Kind", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not kind.is_random:
            return self.run_operator(operator, args, kwargs)
        with _compat.reaching_random_kernels():
            return self.run_operator(operator, args, kwargs)


class _Kind(NamedTuple):
    """Describes an operator."""

    is_view: bool = False
    makes_tensor: bool = False
    can_repeat: bool = False
    is_random: bool = False
    moves_statistics: bool = False


@cache
def _kind_of(operator: Any) -> _Kind:
    name = str(operator)
    makes_tensor = not (getattr(operator, "is_view", True) or _compat.changes_arguments(operator))
    if not name.startswith("aten."):  # Nothing is known of what another library's operator does.
        return _Kind(makes_tensor=makes_tensor)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    moves_statistics = ("batch_norm" in name or "instance_norm" in name) and "backward" not in name
    can_repeat = is_random or moves_statistics or not _compat.changes_arguments(operator)
    return _Kind(never_allocates(operator), makes_tensor, can_repeat, is_random, moves_statistics)


def _save_statistics(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], None]:
    """Return a function that puts back the running statistics that a normalisation is about to move."""
    found = [_compat.argument_named(operator, name, args, kwargs) for name in ("running_mean", "running_var")]
    with _compat.without_dispatch_modes():
        saved = [(tensor, tensor.clone()) for tensor in found if isinstance(tensor, Tensor)]

    def restore() -> None:
        for tensor, values in saved:
            tensor.data.copy_(values)

    return restore
