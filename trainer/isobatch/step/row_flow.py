"""Finds the tensors that depend on several rows, from the shapes and the data flow of two passes.

The second pass repeats the rows of the first. So an axis holds rows exactly if it is longer there, whether it counts
examples, tokens or a graph's nodes. No value is read, and a dependence shows even if its weight is 0, at any precision.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from isobatch import _compat
from isobatch.batches import containers

_HIDDEN_FILES = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent) + "/")
"""The folders of torch and of this package. A call is reported at the nearest line outside them."""
_SELECTIONS = frozenset({"index", "index_select", "gather", "masked_select", "nonzero", "embedding", "cat", "stack"})
_LINEAR = frozenset({"sum", "mean", "add", "sub", "neg", "clone", "mul", "div", "to_copy"})
_REORDERINGS = frozenset({"flip", "roll"})
_RANKINGS = frozenset({"sort", "topk", "argmax", "argmin", "max", "min", "multinomial"})
_SCANS = frozenset({"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "softmax", "log_softmax", "sort", "topk"})
"""The operators that keep the shape, and make each element depend on the others along the axis they are given."""


class Mixing(IntEnum):
    """Says how far a tensor depends on several rows."""

    NONE = 0
    SCALAR = 1
    """The tensor follows from scalars to which the rows were reduced, as a loss does."""
    PARTIAL_SUM = 2
    """The tensor is a sum or a mean over the rows that still has other axes. Summing those too gives a `SCALAR`."""
    MIXED = 3
    """The tensor cannot be put together from parts of the batch."""
    REORDERED = 4
    """The tensor has the rows in another order, or picks among them, and so mixes them even as an index."""


class _Value(NamedTuple):
    storage: int
    shape: tuple[int, ...]
    is_real: bool


@dataclass
class _Call:
    """Holds one call of an operator."""

    operator: Any
    line: str
    """The file and line from which the operator was called."""
    site: Hashable
    inputs: list[_Value]
    outputs: list[_Value]
    axes: Sequence[int]
    """The axes of the operator's first input along which a scan or a reordering works."""
    has_gradient: bool
    counts_across_rows: bool


@dataclass
class Findings:
    """Holds how far each marked tensor depends on several rows."""

    marks: dict[Any, Mixing] = field(default_factory=dict)
    lines: dict[Any, str] = field(default_factory=dict)
    """Where the rows were first mixed, for each mark that is `MIXED` or more."""
    reduces_with_gradient: bool = False
    """Whether any value that needs a gradient was reduced over the rows, wherever the result went."""


def sample_rows(row_count: int, max_rows: int) -> tuple[list[int], list[int]]:
    """Return the rows for the two passes, of which neither has more than `max_rows`, or else 2."""
    if max_rows >= 4 and row_count >= 2:
        return [0, 1], [0, 1, 0, 1]
    return ([0, 0], [0, 0, 0]) if max_rows >= 3 else ([0], [0, 0])


class RowFlow(_compat.TorchDispatchMode):
    """Records one pass, which runs `row_count` rows inside `recording`."""

    def __init__(self, row_count: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._row_count = row_count
        self._calls: list[_Call] = []
        self._marks: list[tuple[Hashable, int]] = []
        self._storages = WeakIdKeyDictionary()
        self._numbers = count()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the block's operators. Compiled code runs as it was written, so that its operators show too."""
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def mark(self, key: Hashable, tensor: Tensor) -> None:
        """Have `findings` report on this tensor. A key that is given several gets the worst."""
        self._marks += [(key, value.storage) for value in self._describe([tensor])]

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _name(func)
        axes: Any = None
        if name in _SCANS or name in _REORDERINGS:
            axes = _compat.argument_named(func, "dims" if name in _REORDERINGS else "dim", args, kwargs)
            axes = range(args[0].ndim) if axes == [] else axes  # `roll` then flattens its input.
        arguments = [*args, *kwargs.values()]
        inputs = self._describe(arguments)
        result = func(*args, **kwargs)
        frame = _calling_frame()
        self._calls.append(
            _Call(
                func,
                f"{frame.f_code.co_filename}:{frame.f_lineno}",
                (func, id(frame.f_code), frame.f_lasti),
                inputs,
                self._describe([result]),
                axes=[axes] if isinstance(axes, int) else axes or (),
                has_gradient=any(tensor.requires_grad for tensor in containers.tensors(arguments)),
                counts_across_rows=bool(_compat.argument_named(func, "scale_grad_by_freq", args, kwargs)),
            )
        )
        return result

    def findings(self, larger: "RowFlow") -> Findings:
        """Follow the rows through this pass, given the pass that repeats them."""
        found = Findings()
        mixing: dict[int, Mixing] = defaultdict(lambda: Mixing.NONE)
        lines: dict[int, str] = {}
        row_counts = (self._row_count, larger._row_count)
        for call, twin in _pair_up(self._calls, larger._calls):
            has_rows = any(_row_axes(*pair) for pair in zip(call.inputs, twin.inputs, strict=False))
            for output, larger_output in zip(call.outputs, twin.outputs, strict=False):
                level = _mixing_of(call, twin, output, larger_output, mixing, row_counts)
                if level >= Mixing.MIXED:
                    ranks_rows = _name(call.operator) in _RANKINGS and call.inputs[0].is_real
                    level = Mixing.REORDERED if ranks_rows else level
                    earlier_lines = (lines[value.storage] for value in call.inputs if value.storage in lines)
                    lines.setdefault(output.storage, next(earlier_lines, call.line))
                mixing[output.storage] = max(mixing[output.storage], level)
                if level and has_rows and call.has_gradient and output.is_real:
                    found.reduces_with_gradient = True
        for key, storage in self._marks:
            found.marks[key] = max(found.marks.get(key, Mixing.NONE), mixing[storage])
            if storage in lines:
                found.lines.setdefault(key, lines[storage])
        return found

    def _describe(self, values: Sequence[Any]) -> list[_Value]:
        described = []
        for tensor in containers.tensors(values):
            if tensor.layout is torch.strided and not tensor.is_nested and not torch.nn.parameter.is_lazy(tensor):
                storage = tensor.untyped_storage()
                if storage not in self._storages:
                    self._storages[storage] = next(self._numbers)
                is_real = tensor.is_floating_point() or tensor.is_complex()
                described.append(_Value(self._storages[storage], tuple(tensor.shape), is_real))
        return described


def _pair_up(calls: list[_Call], larger_calls: list[_Call]) -> Iterator[tuple[_Call, _Call]]:
    """Yield each call with the same call in the larger pass. One in a loop over the rows has only itself."""
    own: dict[Hashable, list[_Call]] = defaultdict(list)
    larger: dict[Hashable, list[_Call]] = defaultdict(list)
    for by_site, each_pass in ((own, calls), (larger, larger_calls)):
        for call in each_pass:
            by_site[call.site].append(call)
    twins = {site: iter(larger[site] if len(larger[site]) == len(own[site]) else own[site]) for site in own}
    for call in calls:
        yield call, next(twins[call.site])


def _mixing_of(
    call: _Call,
    twin: _Call,
    output: _Value,
    larger_output: _Value,
    mixing: dict[int, Mixing],
    row_counts: tuple[int, int],
) -> Mixing:
    """Return how far one of a call's outputs depends on several rows."""
    name = _name(call.operator)
    if name.endswith("_like") or name.startswith("new_") or 0 in output.shape:
        return Mixing.NONE
    inherited = _inherited(call, mixing)
    row_axes = _row_axes(output, larger_output)
    if call.operator.is_view:  # It has the storage of its base, and with that its base's level.
        drops_rows = name == "slice" and output.is_real and _drops_rows(call, twin, row_counts)
        return Mixing.MIXED if drops_rows else Mixing.NONE

    input_row_axes = [_row_axes(*pair) for pair in zip(call.inputs, twin.inputs, strict=False)]
    if call.axes and input_row_axes and call.inputs[0].shape:
        works_along_rows = any(axis % len(call.inputs[0].shape) in input_row_axes[0] for axis in call.axes)
        if works_along_rows and name in _REORDERINGS:
            return Mixing.REORDERED
        if works_along_rows and call.inputs[0].is_real:
            return Mixing.MIXED
    if row_axes:
        is_mixed = any(inherited) or len(row_axes) > 1 or call.counts_across_rows
        return max(Mixing.MIXED, *inherited, Mixing.NONE) if is_mixed else Mixing.NONE

    level = max(inherited, default=Mixing.NONE)
    is_scalar = all(length == 1 for length in output.shape)
    if any(input_row_axes) and name not in _SELECTIONS:
        reduced = Mixing.PARTIAL_SUM if name in ("sum", "mean") else Mixing.MIXED
        return max(level, Mixing.SCALAR if is_scalar else reduced)
    if level is Mixing.PARTIAL_SUM:
        is_product = name in ("mul", "div") and (sum(map(bool, inherited)) > 1 or (name == "div" and not inherited[0]))
        if name not in _LINEAR or is_product:
            return Mixing.MIXED
        return Mixing.SCALAR if is_scalar else level
    return level


def _drops_rows(call: _Call, twin: _Call, row_counts: tuple[int, int]) -> bool:
    """Return whether a slice takes all the rows but some, as `x[1:]` does. One of flattened tokens is let pass."""
    shapes = (call.inputs[0].shape, twin.inputs[0].shape, call.outputs[0].shape, twin.outputs[0].shape)
    for length, larger_length, kept, larger_kept in zip(*shapes, strict=False):
        if (length, larger_length) == row_counts and length - kept == larger_length - larger_kept > 0:
            return True
    return False


def _inherited(call: _Call, mixing: dict[int, Mixing]) -> list[Mixing]:
    """Return what each input passes on. Whole numbers that serve as indices or sizes pass on nothing.

    A mixture of experts, say, counts each expert's tokens over all rows, and still treats each row by itself.
    """
    uses_values = torch.Tag.pointwise in call.operator.tags or _name(call.operator) in _LINEAR
    levels = [mixing[value.storage] for value in call.inputs]
    return [
        level if value.is_real or uses_values or level is Mixing.REORDERED else Mixing.NONE
        for value, level in zip(call.inputs, levels, strict=True)
    ]


def _row_axes(value: _Value, larger: _Value) -> list[int]:
    if len(value.shape) != len(larger.shape):
        return []
    return [axis for axis, length in enumerate(value.shape) if length != larger.shape[axis]]


def _name(operator: Any) -> str:
    name: str = operator.overloadpacket.__name__
    return name.strip("_")


def _calling_frame() -> Any:
    frame = _compat.caller_frame(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_HIDDEN_FILES):
        frame = frame.f_back
    return frame
