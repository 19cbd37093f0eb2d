"""Finds out whether a layer treats its rows independently, by running a few of them together and in two parts."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isobatch import _compat, precision
from isobatch.batches import containers
from isobatch.batches.splitter import Split, split_in_two
from isobatch.layers import outputs
from isobatch.layers.arguments import Arguments, InputCut
from isobatch.memory import is_out_of_memory
from isobatch.randomness.draws import Part, RowAxes, find_row_axes, has_merged_axis
from isobatch.step.observer import Observation, Observer, find_mixing
from isobatch.step.snapshot import Snapshot, copy_changes, isolated_rng
from isobatch.step.trace import Trace
from isobatch.step.values import EXACT, Tolerance

_MAX_SAMPLE_ROWS = 16


@dataclass
class LayerCut:
    """Says how to run a layer in parts."""

    input_axes: tuple[Any, ...]
    row_count_index: int
    """Which of `Arguments.row_counts` is the number of rows."""
    output_axes: outputs.OutputAxes
    has_only_tensor_rows: bool
    """Whether every output that has rows is a tensor, so that ranks can gather it."""
    draw_axes: RowAxes
    harmless_changes: set[str]
    """The paths of the attributes that a call sets to the same value whatever its rows, such as a cache."""
    code_paths: set[Hashable] = field(default_factory=set)


@dataclass
class LayerCall:
    """Holds one call of a layer in a step."""

    layers: Mapping[str, nn.Module]
    """The layer, followed by all its submodules."""
    function: Callable[..., Any]
    arguments: Arguments
    log_calls: list[Any]
    """The step's calls of `self.log` so far."""

    def take_snapshot(self) -> Snapshot:
        """Save all that the call may change."""
        return Snapshot(self.layers, others={"logged values": self.log_calls})


@dataclass
class _Pass:
    """Holds what running some rows gave, at one split."""

    leaves: list[list[Any]]
    observations: list[Observation]
    changes: dict[str, Any]


class _HasSideEffect(Exception):
    """The layer changes its arguments or its own tensors, or its hooks keep tensors, however its rows are cut."""


class IndependenceCheck:
    """Checks one call of a layer. It runs without gradients, and leaves no trace."""

    def __init__(self, call: LayerCall, observer: Observer, tolerance: Tolerance) -> None:
        self._call = call
        self._observer = observer
        self._tolerance = tolerance

    def find_cut(self, row_counts: list[int], max_rows_by_count: Mapping[int, int]) -> LayerCut | None:
        """Return how to run the call in parts, or None if that would change its result.

        It tries each number of rows in `max_rows_by_count`, and runs no more rows together than that gives, or else 2.
        """
        with torch.no_grad(), isolated_rng(), precision.without_tf32():
            try:
                for row_count, max_rows in max_rows_by_count.items():
                    sample_rows = min(row_count, max(2, max_rows), _MAX_SAMPLE_ROWS)
                    with suppress(_HasSideEffect):
                        if cut := self._try_guesses(row_count, row_counts.index(row_count), sample_rows):
                            return cut
                return None
            finally:
                torch.clear_autocast_cache()  # It would hand the real pass weights that have no gradient.

    def _try_guesses(self, row_count: int, row_count_index: int, sample_rows: int) -> LayerCut | None:
        for guess in self._call.arguments.guesses(row_count):
            try:
                cut = self._check(guess, row_count_index, list(range(sample_rows)))
            except _HasSideEffect:
                raise
            except Exception as error:  # Arguments that are cut wrongly may fail in any way.
                if is_out_of_memory(error):
                    raise
                continue
            if cut is not None or not guess.is_ambiguous:
                return cut
        return None

    def _check(self, guess: InputCut, row_count_index: int, rows: list[int]) -> LayerCut | None:
        halves = split_in_two(rows)
        together = self._run(guess, [rows], {})
        apart = self._run(guess, halves, {})
        if find_mixing(together.observations[0], apart.observations, has_own_padding=False):
            return None
        parts = [observation.part for observation in (*together.observations, *apart.observations)]
        for rows_vary_fastest in (False, True):
            draw_axes = find_row_axes(parts, rows_vary_fastest)
            if any(draw_axes.values()):
                apart = self._run(guess, halves, draw_axes)
            output_axes = self._compare(together, apart)
            if output_axes is not None:
                with_rows = [
                    leaf for leaf, axis in zip(together.leaves[0], output_axes, strict=True) if axis is not None
                ]
                only_tensors = all(isinstance(leaf, Tensor) for leaf in with_rows)
                return LayerCut(
                    guess.axes, row_count_index, output_axes, only_tensors, draw_axes, set(together.changes)
                )
            if not has_merged_axis(draw_axes):
                break
        return None

    def _compare(self, together: _Pass, apart: _Pass) -> outputs.OutputAxes | None:
        """Return the output's row axes if the parts give what the rows gave together, and otherwise None."""
        (whole,) = together.leaves
        if not EXACT.same(together.changes, apart.changes):
            return None
        try:
            axes = outputs.find_output_axes(whole, apart.leaves[0])
            joined = outputs.join_leaves(apart.leaves, axes)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            return None
        shared = [index for index, axis in enumerate(axes) if axis is None]
        if len(shared) == len(axes) or not self._tolerance.same(whole, joined):
            return None
        return axes if all(self._tolerance.same(whole[index], apart.leaves[-1][index]) for index in shared) else None

    def _run(self, guess: InputCut, split: Split, draw_axes: RowAxes) -> _Pass:
        """Run each part of `split` from the present state, and then restore that."""
        calls = self._call.arguments.split(guess, split, copies=True)
        snapshot = self._call.take_snapshot()
        arguments = [each for call in calls for each in call]
        given = Snapshot({}, others={str(index): each for index, each in enumerate(arguments)})
        kept_by_hooks = Snapshot({}, others=_state_of_hooks(self._call.layers))
        if snapshot.has_iterator:
            raise _HasSideEffect
        result = _Pass([], [], {})
        try:
            for rows, (args, kwargs) in zip(split, calls, strict=True):
                observer = self._observer.for_check()
                trace = Trace(snapshot.before_write, follows_scalars=False, records_shapes=True)
                part = Part(rows, sum(map(len, split)), draw_axes)
                with observer.active(), observer.running(part) as observation, trace:
                    output = self._call.function(*args, **kwargs)
                observation.add_trace(trace)
                result.leaves.append(outputs.leaves_of(output))
                result.observations.append(observation)
            hooks_keep_tensors = any(True for _ in containers.tensors(list(kept_by_hooks.changes().values())))
            if given.changes() or hooks_keep_tensors or snapshot.written_tensors():
                raise _HasSideEffect
            result.changes = copy_changes(snapshot.changes(by_value=True, with_metrics=True))
            return result
        finally:
            for each in (snapshot, given, kept_by_hooks):
                each.restore()


def _state_of_hooks(layers: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Return the objects in which the layers' forward hooks could keep what they see."""
    state: list[Any] = []
    for layer in layers.values():
        for hook in _compat.forward_hooks(layer):
            if isinstance(hook, partial):
                state += [*hook.args, *hook.keywords.values()]
                hook = hook.func
            state += [hook, getattr(hook, "__self__", None)]
            if inspect.isfunction(hook) or inspect.ismethod(hook):
                with suppress(ValueError):  # One of its variables has no value yet.
                    variables = inspect.getclosurevars(hook)
                    state += [*variables.nonlocals.values(), *variables.globals.values()]
    return {str(index): value for index, value in enumerate(state)}
