"""Finds the memory that an optimizer's step takes on a GPU, and makes sure of it before the step changes anything.

By default torch steps all of a group's parameters at once there, with temporaries as large as all of them. Stepping
them one at a time gives the same result to rounding, and is slower.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isobatch import _compat
from isobatch.batches import containers
from isobatch.memory import CpuMemory, Memory, total_bytes, trained
from isobatch.units import format_bytes

_DUMMY_SHAPE = (64, 64)
_DUMMY_BYTES = 4 * 64 * 64


class _Cost(NamedTuple):
    """Holds the bytes that a step takes for each byte of parameters."""

    state: float
    temporaries_of_all: float
    temporaries_of_largest: float


_UNKNOWN_COST = _Cost(state=2, temporaries_of_all=0, temporaries_of_largest=2)
"""The cost that is assumed of an optimizer that cannot be measured: Adam's, one parameter at a time."""


class OptimizerStepMemory:
    """Measures each parameter group's step once, on small dummies on the host, and scales that to its parameters."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._costs: dict[tuple[Optimizer, int, bool], _Cost] = {}

    def least_bytes(self, optimizer: Optimizer) -> int:
        """Return the temporaries of a step that takes the parameters one at a time, if the optimizer can."""
        return self._temporary_bytes(optimizer, one_at_a_time=True)

    @contextmanager
    def reserved(self, optimizer: Optimizer) -> Iterator[None]:
        """Hold the memory for a step in the block. If it is short, the parameters are stepped one at a time.

        Raises a `DoesNotFitError` if that does not fit either.
        """
        new_state = self._new_state_bytes(optimizer)
        with ExitStack() as stack:
            if not self._reserve(optimizer, new_state + self._temporary_bytes(optimizer, one_at_a_time=False)):
                self._require(optimizer, new_state + self.least_bytes(optimizer))
                for group in filter(_can_step_all_at_once, optimizer.param_groups):
                    stack.callback(group.update, foreach=group["foreach"])
                    group["foreach"] = False
            yield

    def _reserve(self, optimizer: Optimizer, size: int) -> bool:
        """Reserve the bytes in pieces like the parameters, as the step will ask for them. Free memory has gaps."""
        parameter_sizes = [each for group in optimizer.param_groups for each in _trained_sizes(group) if each]
        pieces = []
        for piece in cycle(sorted(parameter_sizes, reverse=True)):
            if size <= 0:
                break
            pieces.append(min(piece, size))
            size -= piece
        return self._memory.reserve(pieces)

    def _require(self, optimizer: Optimizer, size: int) -> None:
        memory = self._memory
        if self._reserve(optimizer, size) or (memory.wait_for_other_processes() and self._reserve(optimizer, size)):
            return
        message = f"The optimizer step needs {format_bytes(size)} more than the weights and gradients, and has no room."
        raise memory.does_not_fit(f"{message} Use a device with more memory, or an optimizer with less state.")

    def _new_state_bytes(self, optimizer: Optimizer) -> int:
        total = 0.0
        for index, group in enumerate(optimizer.param_groups):
            stepped = (parameter for parameter in group["params"] if parameter.grad is not None)
            new = [parameter for parameter in stepped if not optimizer.state.get(parameter)]
            total += self._cost(optimizer, index, one_at_a_time=True).state * total_bytes(new)
        return int(total)

    def _temporary_bytes(self, optimizer: Optimizer, one_at_a_time: bool) -> int:
        """Return the temporaries of the dearest group, since groups are stepped in turn."""
        most = 0.0
        for index, group in enumerate(optimizer.param_groups):
            sizes = _trained_sizes(group)
            cost = self._cost(optimizer, index, one_at_a_time)
            most = max(most, cost.temporaries_of_all * sum(sizes) + cost.temporaries_of_largest * max(sizes, default=0))
        return int(most)

    def _cost(self, optimizer: Optimizer, group_index: int, one_at_a_time: bool) -> _Cost:
        key = (optimizer, group_index, one_at_a_time)
        if key not in self._costs:
            options = dict(optimizer.param_groups[group_index])
            if _can_step_all_at_once(options):
                options["foreach"] = not one_at_a_time
            self._costs[key] = _measure_cost(optimizer, options)
        return self._costs[key]


def state_bytes_after_step(optimizer: Optimizer, options: dict[str, Any], dummies: list[Tensor]) -> int:
    """Step a copy of the optimizer on dummy parameters that have gradients, and return the size of its state.

    Raises a `TypeError` for an optimizer that wraps another, since its copy would step the real one.
    """
    copy = _compat.copy_optimizer_without_hooks(optimizer)
    if any(isinstance(value, Optimizer) for value in vars(copy).values()):
        raise TypeError("The optimizer wraps another.")
    copy.state = defaultdict(dict)
    copy.param_groups = [{**options, "params": dummies}]
    type(copy).step(copy)  # A scheduler sets `step` on the instance, and that one would step the real optimizer.
    return total_bytes(containers.tensors(list(copy.state.values())))


def _trained_sizes(group: dict[str, Any]) -> list[int]:
    return [parameter.nbytes for parameter in trained(group["params"])]


def _can_step_all_at_once(group: dict[str, Any]) -> bool:
    return group.get("foreach", False) is not False and not group.get("fused")


def _measure_cost(optimizer: Optimizer, options: dict[str, Any]) -> _Cost:
    """Step four dummies and then eight. What grows with their number is held for all, and the rest for one."""
    try:
        with torch.inference_mode(False):
            _, temporaries_of_four = _step_dummies(optimizer, options, 4)
            state_of_eight, temporaries_of_eight = _step_dummies(optimizer, options, 8)
    except Exception:  # It needs a closure, sparse gradients or a GPU.
        return _UNKNOWN_COST
    of_all = max(0, temporaries_of_eight - temporaries_of_four) / 4
    return _Cost(state_of_eight / 8, of_all, max(0, temporaries_of_four - 4 * of_all))


def _step_dummies(optimizer: Optimizer, options: dict[str, Any], count: int) -> tuple[float, float]:
    """Return the state and the temporaries of a first step, in multiples of one dummy's size."""
    dummies: list[Tensor] = []
    for _ in range(count):
        dummies.append(nn.Parameter(torch.ones(_DUMMY_SHAPE, dtype=torch.float32, device="cpu")))
        dummies[-1].grad = torch.ones_like(dummies[-1])
    counter = CpuMemory(limit=None)
    with counter.watch(list, measure=True):
        state_bytes = state_bytes_after_step(optimizer, options, dummies)
    return state_bytes / _DUMMY_BYTES, (counter.peak() - state_bytes) / _DUMMY_BYTES
