"""Describes one outermost call of a module, and undoes a pass of it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from isobatch import _compat, rng
from isobatch.batches import containers, objects
from isobatch.batches import rows as field_rows
from isobatch.calls.state import CallState
from isobatch.errors import UsageError
from isobatch.layers.arguments import Arguments
from isobatch.layers.hook_state import state_of_hooks
from isobatch.layers.weight_checksums import WeightChecksums
from isobatch.memory import total_bytes, trained
from isobatch.step.snapshot import Snapshot

_UNKNOWN_ROWS = -1


class Call:
    """Holds a call with all that is needed to make it several times."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], key: int) -> None:
        self.module = module
        self.args = args
        self.kwargs = kwargs
        self.key = key
        """What the call's random numbers are derived from."""
        self.layers = dict(module.named_modules())
        self.parameters = list(dict.fromkeys(_compat.own_parameters(self.layers.values())))
        self.inputs = list(containers.tensors((args, kwargs)))
        first = next(iter(self.parameters + self.inputs), None)
        self.device = torch.device("cpu") if first is None else first.device
        self.has_gradients = torch.is_grad_enabled()
        self.sets_up_layers = any(map(objects.is_lazy, self.layers.values()))
        """Whether it draws the weights of lazy layers, which only its first pass does."""

    @property
    def name(self) -> str:
        """Return the module's name for messages."""
        return type(self.module).__name__

    @property
    def elements(self) -> int:
        """Return the number of elements in the inputs."""
        return sum(tensor.numel() for tensor in self.inputs)

    @property
    def gradient_bytes(self) -> int:
        """Return the size of the gradients that a backward pass through the call adds."""
        return total_bytes(trained(self.parameters)) if self.has_gradients else 0

    @cached_property
    def row_counts(self) -> tuple[int, ...]:
        """Return the number of rows if the first input is batch-first, and then if it may be time-first."""
        fields = Arguments(self.args, self.kwargs, _UNKNOWN_ROWS).fields
        lengths = field_rows.lengths_of(fields[0]) if fields else (1,)
        return lengths[:2] if len(lengths) <= 3 else lengths[:1]

    def rows(self, state: CallState) -> int:
        """Return the number of rows, on the axis that earlier calls have shown."""
        return max(1, self.row_counts[min(state.row_axis or 0, len(self.row_counts) - 1)])

    def arguments_with(self, function: Callable[[Tensor], Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments with each tensor replaced. One that is given twice is replaced by the same one twice."""
        replacements = {id(tensor): function(tensor) for tensor in self.inputs}

        def replace(value: Any) -> Any:
            if all(replacements[id(tensor)] is tensor for tensor in containers.tensors(value)):
                return value
            return containers.map_tensors(value, lambda tensor: replacements[id(tensor)])

        return tuple(map(replace, self.args)), {name: replace(value) for name, value in self.kwargs.items()}


class Undo:
    """Saves what a call may change: its module, arguments, variables and generators, and what its hooks collect.

    Only with `is_thorough` are all the weights copied. `checks_weights` at least notices a change through `.data`.
    """

    def __init__(self, call: Call, state: CallState, is_thorough: bool, checks_weights: bool = False) -> None:
        others = {f"argument {name}": value for name, value in (*enumerate(call.args), *call.kwargs.items())}
        others |= state_of_hooks(call.layers)
        others |= state.outside.variables
        self.snapshot = Snapshot(call.layers, others, state.outside, state.written_paths, is_thorough)
        self._checksums = WeightChecksums(call.layers) if checks_weights and not is_thorough else None
        self._call = call
        self._generators = rng.get_state()
        self._versions = [(each, _compat.tensor_version(each)) for each in call.inputs if each.requires_grad]

    def restore(self) -> None:
        """Put everything back, or raise `UsageError` if that cannot be done."""
        lost = self.snapshot.lost_tensors()
        if any(_compat.tensor_version(tensor) != version for tensor, version in self._versions):
            lost.append("an input")
        self.snapshot.restore()
        if self._checksums is not None:
            lost += self._checksums.changed_weights()
        if lost:
            raise UsageError(
                f"{self._call.name} has begun to change {lost[0]} in place, in a call that must be run again, and "
                "there is no copy to put back. Give the run more memory, or make the change outside the module."
            )
        rng.set_state(self._generators)
