"""Catches torch's random operators during a step, and gives each draw its key and its rows' positions.

A draw's key follows from torch's seed, which the runner sets for each update, from the layer that draws, and from how
many times that layer has drawn in the step. A pass over the whole batch needs nothing more. A pass over a part must
also know which axis of each draw holds the rows, and `find_row_axes` learns that from passes of different sizes.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from isobatch import _compat, rng
from isobatch.batches import containers
from isobatch.randomness.hashing import HashedDraw, Positions
from isobatch.randomness.operators import HASHED_OPERATORS

Site = tuple[str, int]
"""The name of the layer that draws, and how many times it has drawn before in the pass."""

MadeDraws = MutableMapping[int, tuple[int, tuple[Positions, ...]]]
"""The key and the positions of each draw so far, by an id that the draw gets again if it is repeated."""

_FUSED_OPERATORS = ("attention", "sdp", "rnn", "cudnn", "mem_eff")
"""Parts of the names of the GPU operators that draw as they compute, and whose draws are left alone."""
_active: list["Draws"] = []


@dataclass(frozen=True)
class RowAxis:
    """Says which axis of a draw holds the rows. Each row may take several indices, as when heads are merged in."""

    axis: int
    indices_per_row: int = 1
    rows_vary_fastest: bool = False
    """Whether a merged axis is laid out as (time, rows), and not as (rows, heads)."""


RowAxes = dict[Site, RowAxis | None]
"""The row axis of each draw, or None for a draw that is made once for the whole batch."""


@dataclass
class Part:
    """Says which rows a pass runs, and collects what it draws."""

    rows: Sequence[int]
    """The rows' places in the whole batch."""
    total_rows: int
    axes: Mapping[Site, RowAxis | None] = field(default_factory=dict)
    shapes: dict[Site, tuple[int, ...]] = field(default_factory=dict)
    joint_sites: set[Site] = field(default_factory=set)
    """The draws whose elements depend on each other, as those of a permutation do."""
    has_unknown_draw: bool = False
    """Whether a draw was not among `axes`, or did not have the shape that its axis implies."""
    has_unkeyed_draw: bool = False
    """Whether the pass drew from Python's generator, NumPy's, or a `torch.Generator` of its own."""
    _draw_counts: Counter[str] = field(default_factory=Counter)

    def add_draw(self, layer_name: str, shape: Sequence[int], is_joint: bool) -> tuple[Positions, ...]:
        """Record a draw, and return its positions in the whole batch's tensor."""
        site = (layer_name, self._draw_counts[layer_name])
        self._draw_counts[layer_name] += 1
        self.shapes[site] = tuple(shape)
        if is_joint:
            self.joint_sites.add(site)

        positions: list[Positions] = [range(length) for length in shape]
        # A loop over time may run for longer than it did when the axes were learnt.
        known_site = site if site in self.axes else (layer_name, 0)
        if known_site not in self.axes:
            self.has_unknown_draw = True
        elif (row_axis := self.axes[known_site]) is not None:
            expected_length = len(self.rows) * row_axis.indices_per_row
            if row_axis.axis < len(shape) and shape[row_axis.axis] == expected_length:
                positions[row_axis.axis] = self._row_positions(row_axis)
            elif (merged := _as_merged_axis(row_axis, shape, len(self.rows))) is not None:
                positions[row_axis.axis] = self._row_positions(merged)
            else:
                self.has_unknown_draw = True
        elif known_site != site:
            self.has_unknown_draw = True
        return tuple(positions)

    def _row_positions(self, row_axis: RowAxis) -> Positions:
        count = row_axis.indices_per_row
        if count == 1:
            return tuple(self.rows)
        if row_axis.rows_vary_fastest:
            return tuple(index * self.total_rows + row for index in range(count) for row in self.rows)
        return tuple(row * count + index for row in self.rows for index in range(count))


class Draws:
    """Keys the draws of one run of a step, forward and backward.

    `calling_layer` returns the name of the layer that is running, and `call_counts` counts each layer's draws. While
    `part` is None, the pass is over the whole batch. A backward pass that runs later needs the forward pass's `made`.
    """

    def __init__(
        self, calling_layer: Callable[[], str], call_counts: Counter[Hashable], made: MadeDraws | None = None
    ) -> None:
        self.part: Part | None = None
        self.has_used_host_generator = False
        """Whether a draw has named torch's own host generator, and so was not keyed."""
        self._calling_layer = calling_layer
        self._call_counts = call_counts
        self._earlier_draws: MadeDraws = {} if made is None else made

    @contextmanager
    def active(self) -> Iterator[None]:
        """Key every draw in the block. Other operators are not slowed down."""
        _active.append(self)
        try:
            with _compat.intercepting_random_operators(), _compat.compiling_without_fused_draws():
                yield
        finally:
            _active.pop()

    def next_seed(self) -> int:
        """Return a number from the host generator, which counts as no draw of the step's."""
        had_used_it = self.has_used_host_generator
        seed = int(torch.randint(2**32, (), generator=torch.default_generator, device="cpu"))
        self.has_used_host_generator = had_used_it
        return seed

    def run_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the result of one of torch's random operators."""
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            if self.part is not None:
                self.part.has_unkeyed_draw = True
            host_state = torch.get_rng_state()
            result = operator(*args, **kwargs)
            self.has_used_host_generator |= not torch.equal(host_state, torch.get_rng_state())
            return result

        tensor = next(containers.tensors((args, kwargs)))
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta:  # A compiler is tracing, say.
            return operator(*args, **kwargs)
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():  # A CUDA graph would replay one key for ever.
            return operator(*args, **kwargs)
        is_joint = "randperm" in str(operator)
        hashed = HASHED_OPERATORS.get(str(operator))
        if hashed is not None and not tensor.is_complex():
            other_kwargs = {name: value for name, value in kwargs.items() if name != "generator"}
            result = hashed(lambda shape: self._next_draw(shape, tensor, is_joint), *args, **other_kwargs)
            if result is not NotImplemented:
                return result
        key = self._next_draw(tensor.shape, tensor, is_joint=True).key
        with rng.seeded_torch(tensor.device, key, key):
            return operator(*args, **kwargs)

    def _next_draw(self, shape: Sequence[int], like: Tensor, is_joint: bool) -> HashedDraw:
        # Activation checkpointing restores torch's generator before it runs a layer again. So a draw that is being
        # repeated gets the same id as before, and with it the same key and positions.
        draw_id = int(torch.randint(2**62, (), device="cpu"))
        if draw_id not in self._earlier_draws:
            layer_name = self._calling_layer()
            seed = torch.initial_seed()
            self._call_counts[seed, layer_name] += 1
            key = rng.key_of(seed, zlib.crc32(layer_name.encode()), self._call_counts[seed, layer_name])
            positions = () if self.part is None else self.part.add_draw(layer_name, shape, is_joint)
            self._earlier_draws[draw_id] = (key, positions)
        key, positions = self._earlier_draws[draw_id]
        if [len(axis) for axis in positions] != list(shape):
            positions = tuple(range(length) for length in shape)
        return HashedDraw(key, positions, like.device)


def find_row_axes(parts: Sequence[Part], rows_vary_fastest: bool) -> RowAxes:
    """Return the axis of each draw whose length is in proportion to the rows. The first part is the largest.

    Shapes cannot show how a merged axis is laid out, so that is the caller's guess.
    """
    axes: RowAxes = {}
    for site, shape in parts[0].shapes.items():
        others = [part for part in parts[1:] if len(part.shapes.get(site, ())) == len(shape) and site in part.shapes]
        if not others:
            continue
        found = []
        for axis, length in enumerate(shape):
            per_row, remainder = divmod(length, len(parts[0].rows))
            is_in_proportion = all(part.shapes[site][axis] == per_row * len(part.rows) for part in others)
            if per_row and not remainder and is_in_proportion:
                found.append(RowAxis(axis, per_row, rows_vary_fastest))
        axes[site] = min(found, key=lambda row_axis: row_axis.indices_per_row, default=None)
    return axes


def has_merged_axis(axes: RowAxes) -> bool:
    """Return whether any draw has its rows merged with another axis."""
    return any(row_axis is not None and row_axis.indices_per_row > 1 for row_axis in axes.values())


def _as_merged_axis(row_axis: RowAxis, shape: Sequence[int], row_count: int) -> RowAxis | None:
    """Return a merged axis with its present number of indices per row, which changes with a batch's length."""
    if row_axis.indices_per_row == 1 or row_axis.axis >= len(shape) or shape[row_axis.axis] % row_count:
        return None
    return RowAxis(row_axis.axis, shape[row_axis.axis] // row_count, row_axis.rows_vary_fastest)


def _register_operators() -> None:
    def run(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return _active[-1].run_operator(operator, args, kwargs)

    operators = _compat.random_operators()
    unfused = [operator for operator in operators if not any(word in str(operator) for word in _FUSED_OPERATORS)]
    _compat.register_random_operators(unfused, run)


# This takes a tenth of a second, so it is done on import, once for all the processes that are forked afterwards.
_register_operators()
