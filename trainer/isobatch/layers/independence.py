"""Finds out whether a layer treats its rows independently, by running a few of them together and in two parts."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isobatch import _compat, precision, rng
from isobatch.batches import containers
from isobatch.batches.splitter import Split, split_in_two
from isobatch.layers import outputs
from isobatch.layers.arguments import Arguments, InputCut
from isobatch.layers.gradient_check import GradientCheck
from isobatch.layers.hook_state import has_new_tensors, state_of_hooks
from isobatch.memory import is_out_of_memory, unless_out_of_memory
from isobatch.randomness.draws import Part, RowAxes, find_row_axes, has_merged_axis
from isobatch.step.changes import copy_changes
from isobatch.step.observer import Observation, Observer, find_mixing
from isobatch.step.preservation import without_gradients
from isobatch.step.row_flow import RowFlow, sample_rows
from isobatch.step.snapshot import Snapshot
from isobatch.step.trace import CodePath, Trace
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
    can_shuffle: bool
    """Whether every output that has rows has one index for each, so that they can be put back in order."""
    draw_axes: RowAxes
    harmless_changes: set[str]
    """The paths of the attributes that a call sets to the same value whatever its rows, such as a cache."""
    code_paths: set[CodePath] = field(default_factory=set)


@dataclass
class LayerCall:
    """Holds one call of a layer in a step."""

    layers: Mapping[str, nn.Module]
    """The layer, followed by all its submodules."""
    function: Callable[..., Any]
    arguments: Arguments
    log_calls: list[Any]
    """The step's calls of `self.log` so far."""
    outside_state: Mapping[str, Any]
    """What the layer may read or change outside itself, by name."""


@dataclass
class _Pass:
    """Holds what running some rows gave, at one split."""

    leaves: list[list[Any]]
    observations: list[Observation]
    changes: dict[str, Any]


class _HasSideEffect(Exception):
    """The layer changes its arguments or its own tensors, or its hooks keep tensors, however its rows are cut."""


class IndependenceCheck:
    """Checks one call of a layer, and leaves no trace."""

    def __init__(self, call: LayerCall, observer: Observer, tolerance: Tolerance, checks_gradients: bool) -> None:
        self.has_chained_outputs = False
        """Whether one of the layer's outputs has been seen to be computed from another."""
        self._checks_gradients = checks_gradients
        self._call = call
        self._observer = observer
        self._tolerance = tolerance

    def find_cut(self, row_counts: list[int], max_rows_by_count: Mapping[int, int]) -> LayerCut | None:
        """Return how to run the call in parts, or None if that would change its result.

        It tries each number of rows in `max_rows_by_count`, and runs no more rows together than that gives, or else 2.
        """
        # The hooks keep the check's graph from any activation checkpoint or offloader that is around the call.
        own_hooks = _compat.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with rng.isolated(), precision.without_tf32(), own_hooks if _compat.is_inside_checkpoint() else nullcontext():
            try:
                for row_count, max_rows in max_rows_by_count.items():
                    sample_size = min(row_count, max(2, max_rows), _MAX_SAMPLE_ROWS)
                    with suppress(_HasSideEffect):
                        if cut := self._try_guesses(row_count, row_counts.index(row_count), sample_size):
                            return cut
                return None
            finally:
                torch.clear_autocast_cache()  # It would hand the real pass weights whose graph has been used.

    def _try_guesses(self, row_count: int, row_count_index: int, sample_size: int) -> LayerCut | None:
        for guess in self._call.arguments.guesses(row_count):
            try:
                cut = copy_context().run(self._check_as_fits, guess, row_count_index, list(range(sample_size)))
            except _HasSideEffect:
                raise
            except Exception as error:  # Arguments that are cut wrongly may fail in any way.
                if is_out_of_memory(error):
                    raise
                continue
            if cut is not None or not guess.is_ambiguous:
                return cut
        return None

    def _check_as_fits(self, guess: InputCut, row_count_index: int, rows: list[int]) -> LayerCut | None:
        """Check with gradients, or without if not even two rows fit so. The audit is then left to compare them."""
        check = partial(self._check, guess, row_count_index, rows)
        if len(rows) > 2:
            return check()
        outcome = unless_out_of_memory(lambda: [check()])
        if outcome is None:
            with torch.no_grad():
                return check()
        return outcome[0]

    def _check(self, guess: InputCut, row_count_index: int, rows: list[int]) -> LayerCut | None:
        halves = split_in_two(rows)
        together = self._run(guess, [rows], {})
        if together.observations[0].find_dependence():
            return None
        apart = self._run(guess, halves, {})
        if find_mixing(together.observations[0], apart.observations):
            return None
        parts = [observation.part for observation in (*together.observations, *apart.observations)]
        for rows_vary_fastest in (False, True):
            draw_axes = find_row_axes(parts, rows_vary_fastest)
            if any(draw_axes.values()):
                apart = self._run(guess, halves, draw_axes)
            output_axes = self._compare(together, apart)
            if output_axes is not None or not has_merged_axis(draw_axes):
                break
        if output_axes is None or self._mixes_rows(guess, len(rows)):
            return None
        if not self._gradients_agree(guess, rows, halves, draw_axes, output_axes):
            return None

        with_rows = [pair for pair in zip(together.leaves[0], output_axes, strict=True) if pair[1] is not None]
        only_tensors = all(isinstance(leaf, Tensor) for leaf, _ in with_rows)
        can_shuffle = only_tensors and all(leaf.shape[axis] == len(rows) for leaf, axis in with_rows)
        harmless_changes = set(together.changes)
        return LayerCut(
            guess.axes, row_count_index, output_axes, only_tensors, can_shuffle, draw_axes, harmless_changes
        )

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
        has_rows = any(axis is not None for axis in axes)
        agrees = has_rows and self._tolerance.same(whole, joined)
        return axes if agrees and outputs.share_the_rest(apart.leaves, axes, self._tolerance.same) else None

    def _mixes_rows(self, guess: InputCut, max_rows: int) -> bool:
        """Return whether an output, or a loss that the layer hands on in some other way, depends on several rows."""
        flows = []
        for rows in sample_rows(guess.row_count, max_rows):
            flows.append(RowFlow(len(rows)))
            self._run(guess, [rows], {}, flow=flows[-1])
        found = flows[0].findings(flows[1])
        return found.reduces_with_gradient or any(found.marks.values())

    def _gradients_agree(
        self, guess: InputCut, rows: list[int], halves: Split, draw_axes: RowAxes, output_axes: outputs.OutputAxes
    ) -> bool:
        """Return False if the parts give other gradients. If none can be computed here, the audit is left to tell."""
        if not (self._checks_gradients and torch.is_grad_enabled()):
            return True
        check = GradientCheck(_compat.own_parameters(self._call.layers.values()), output_axes)
        with without_gradients(check.parameters):
            try:
                self._run(guess, [rows], {}, on_output=check.add)
                check.start_second_way()
                self._run(guess, halves, draw_axes, on_output=check.add)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                return True
            return check.agrees(self._tolerance)

    def _run(
        self,
        guess: InputCut,
        split: Split,
        draw_axes: RowAxes,
        flow: RowFlow | None = None,
        on_output: Callable[[list[Tensor], list[Any]], None] | None = None,
    ) -> _Pass:
        """Run each part of `split` from the present state, and then restore that.

        `on_output` gets each part's inputs that have rows, and its output's leaves with their graph.
        """
        calls, row_inputs = self._call.arguments.copy_parts(guess, split)
        snapshot = Snapshot(
            self._call.layers, others={"logged values": self._call.log_calls, **self._call.outside_state}
        )
        arguments = [each for call in calls for each in call]
        given = Snapshot({}, others={str(index): each for index, each in enumerate(arguments)})
        kept_by_hooks = Snapshot({}, others=state_of_hooks(self._call.layers))
        result = _Pass([], [], {})
        try:
            for rows, (args, kwargs), inputs in zip(split, calls, row_inputs, strict=True):
                observer = self._observer.for_check()
                trace = Trace(snapshot.before_write, follows_scalars=False)
                part = Part(rows, sum(map(len, split)), draw_axes)
                with observer.active():
                    with observer.running(part) as observation, trace, flow.recording() if flow else nullcontext():
                        leaves = outputs.leaves_of(self._call.function(*args, **kwargs))
                    if on_output is not None:
                        on_output(inputs, leaves)
                self.has_chained_outputs = self.has_chained_outputs or outputs.are_chained(leaves)
                for tensor in containers.tensors(leaves) if flow else ():
                    flow.mark("output", tensor)  # type: ignore[union-attr]
                leaves = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
                result.leaves.append(leaves)
                result.observations.append(observation)
            if given.changes() or has_new_tensors(kept_by_hooks) or snapshot.written_tensors():
                raise _HasSideEffect
            result.changes = copy_changes(snapshot.changes(with_metrics=True))
            return result
        finally:
            for each in (snapshot, given, kept_by_hooks):
                each.restore()
