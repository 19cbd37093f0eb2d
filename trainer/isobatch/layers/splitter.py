"""Runs the largest layers that treat rows independently in parts, and runs each part again in backward.

The choice is made from the top down, as the step calls each layer. One that fails the check runs whole, and its own
submodules are then tried. On several ranks, each runs its share of a layer's rows, and the outputs are gathered.
"""

import copy
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from isobatch import _compat, batch_norm, libraries, rng
from isobatch.batches.containers import refill
from isobatch.batches.splitter import Split, split_evenly, split_otherwise
from isobatch.distributed import Ranks
from isobatch.layers import outputs
from isobatch.layers.arguments import Arguments
from isobatch.layers.hook_state import has_new_tensors, state_of_hooks
from isobatch.layers.independence import IndependenceCheck, LayerCall, LayerCut
from isobatch.layers.parts import PartRunner
from isobatch.memory import is_out_of_memory
from isobatch.patching import replaced
from isobatch.step.changes import is_cache
from isobatch.step.observer import Observer
from isobatch.step.snapshot import Snapshot
from isobatch.step.trace import CodePath
from isobatch.step.values import Tolerance

_MAX_VIEWS = 4
"""An input with up to this many times the batch's rows is taken to hold views of them, and a longer one tokens."""
_FAILED = object()


class RunStepAgain(BaseException):
    """The splitter has changed its mind about something that the step has already done.

    It is no `Exception`, so that the module's own handlers let it pass. All ranks raise it together.
    """


@dataclass
class PartLimits:
    """Says how layers are run in parts. Running out of memory tightens it."""

    max_rows: int = sys.maxsize
    keeps_last_part: bool = True
    """Whether a layer's last part keeps its activations, which saves time and takes more memory."""
    shuffle_key: int | None = None
    """If set, each layer's rows are shuffled by this key, and cut otherwise than they would be without it."""
    repeats_calls: bool = False
    """Whether each call that is split is also computed by another cut. That audits a step that has no backward pass."""


class LayerSplitter:
    """Holds how one loader's steps are split by layers. It is in the same state on every rank.

    Attributes:
        splits_simple_layers: Whether to split a layer such as `nn.Linear` by itself, which saves no memory.
        copies_inputs: Whether parts get copies of their rows, because the step goes on to change those in place.
        checks_gradients: Whether a layer's check runs backward passes, which call the hooks on its weights.
        checks_weights: Whether to make sure, in backward, that a split layer's weights still have the same values.
        cuts_chained_outputs: Whether to split a layer with an output that is computed from another. Once they are
            joined it no longer is, so a hook on that other one would miss some of its gradient.
        outside_state: What the layers may read or change outside themselves. It is treated like their own state.
        follows_surroundings: Whether to treat the state of a layer's hooks and of its arguments in that way too.
        may_cut: Says of each layer, as it is called, whether it may be split. Its submodules are asked in turn.
        is_in_part: Whether a part or its check is running, or was when an error was raised.
        has_begun_backward: Whether the loss is being backpropagated. The caller must set it.
        has_drawn: Whether any layer that is split draws random numbers for each row.
        has_new_cut: Whether the latest step split a call that no earlier one did.
        variations: The code paths in which the parts of a call differed in the latest step.
        differing_layers: The split layers that gave another output when repeated. The caller clears the set.
    """

    def __init__(self, ranks: Ranks, splits_simple_layers: bool, hides_ranks: bool) -> None:
        self.splits_simple_layers = splits_simple_layers
        self.copies_inputs = False
        self.checks_gradients = True
        self.checks_weights = False
        self.cuts_chained_outputs = True
        self.outside_state: Mapping[str, Any] = {}
        self.follows_surroundings = False
        self.may_cut: Callable[[nn.Module], bool] = lambda layer: True
        self.is_in_part = False
        self.has_drawn = False
        self.has_begun_backward = False
        self.has_new_cut = False
        self.variations: set[CodePath] = set()
        self.differing_layers: set[str] = set()
        self._may_share_rows = ranks.size > 1
        self._ranks = ranks
        self._hides_ranks = hides_ranks
        self._cuts: dict[tuple[Any, ...], LayerCut | None] = {}
        self._snapshots: list[Snapshot] = []
        """The snapshots taken before the present step's split calls, which their parts need in backward."""
        self._keeps_snapshots = False
        self._cuts_made: dict[tuple[Any, ...], LayerCut] = {}

    def for_one_call(self) -> "LayerSplitter":
        """Return a splitter that shares this one's checks, for a block whose backward pass comes after it.

        The block's graph keeps that splitter, and with it all that the parts need to run again.
        """
        splitter = copy.copy(self)
        splitter._snapshots = []
        splitter._keeps_snapshots = True
        return splitter

    def apart(self) -> "LayerSplitter":
        """Return a splitter that starts from this one's checks, and keeps its own to itself."""
        splitter = copy.copy(self)
        splitter._cuts = dict(self._cuts)
        return splitter

    @property
    def cut_layers(self) -> set[str]:
        """Return the names of the layers that the latest step ran in parts."""
        return {name for (name, *_), *_ in self._cuts_made}

    @property
    def has_cut_a_layer(self) -> bool:
        """Return whether the latest step ran any layer in parts."""
        return bool(self._cuts_made)

    @property
    def uncut_layers(self) -> set[str]:
        """Return the names of the layers that have failed the check in some call."""
        return {name for (name, *_), cut in self._cuts.items() if cut is None}

    @contextmanager
    def checking_afresh(self) -> Iterator[None]:
        """Check every layer again in the block, and afterwards forget what that found."""
        with self.undoing_checks(always=True):
            self._cuts = {}
            yield

    @contextmanager
    def undoing_checks(self, always: bool) -> Iterator[None]:
        """Forget what the block's checks find: always, or only if it raises an error."""
        cuts = dict(self._cuts)
        is_kept = False
        try:
            yield
            is_kept = not always
        finally:
            if not is_kept:
                self._cuts = cuts

    @contextmanager
    def active(
        self, batch_rows: int, limits: PartLimits, tolerance: Tolerance, observer: Observer, log_calls: list[Any]
    ) -> Iterator[None]:
        """Split the layers that are called in the block, which runs one step forward and backward."""
        self.is_in_part = False
        self.variations = set()
        self._batch_rows = batch_rows
        self._limits = limits
        self._tolerance = tolerance
        self._observer = observer
        self._log_calls = log_calls
        self._cuts_made = {}
        self._names = {id(layer): name for name, layer in observer.layers.items()}
        # What a parametrization is given is a weight, whatever its shape.
        candidates = [
            layer
            for name, layer in observer.layers.items()
            if "parametrizations" not in name.split(".") and self._is_worth_splitting(layer)
        ]
        # The snapshots hold what intercepts the layers. A cycle would keep their tensors until garbage collection.
        call = partial(_call_weakly, weakref.ref(self))
        try:
            with _compat.intercept_calls(candidates, call):
                yield
        finally:
            if not self._keeps_snapshots:
                self._snapshots.clear()

    def _is_worth_splitting(self, layer: nn.Module) -> bool:
        if libraries.is_metric(layer):
            return False
        if is_simple(layer):
            return self.splits_simple_layers and bool(_compat.own_parameters([layer]))
        return True

    def _call(self, layer: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_part or not self.may_cut(layer):
            return function(*args, **kwargs)
        name = self._names[id(layer)]
        arguments = Arguments(args, kwargs, self._batch_rows)
        call = LayerCall(
            dict(layer.named_modules(prefix=name)), function, arguments, self._log_calls, self.outside_state
        )
        row_counts = arguments.row_counts()
        group = self._group_rows(call)
        limits = {count: self._part_rows(count) for count in row_counts}
        limits = {count: rows for count, rows in limits.items() if group <= rows and self._needs_cut(count, rows)}
        if not limits:
            return function(*args, **kwargs)

        if self.follows_surroundings:
            call.outside_state = {**self.outside_state, **state_of_hooks(call.layers), **arguments.shared_objects()}
        modes = tuple(each.training for each in call.layers.values())
        key = (name, modes, call.arguments.pattern(row_counts), tuple(map(row_counts.index, limits)))
        if _compat.is_in_backward():  # An activation checkpoint is repeating the call, and must see the same again.
            made = self._cuts_made.get((key, *row_counts))
            return function(*args, **kwargs) if made is None else self._repeat(layer, call, made, row_counts)

        was_checked_now = False
        while not was_checked_now:
            if key not in self._cuts:
                self._cuts[key] = self._find_cut(call, row_counts, limits)
                was_checked_now = True
            cut = self._cuts[key]
            if cut is None:
                break
            output = self._run_in_parts(layer, call, cut, row_counts[cut.row_count_index], was_checked_now)
            if output is not _FAILED:
                self._cuts_made[(key, *row_counts)] = cut
                return output
            if was_checked_now:
                self._cuts[key] = None
            else:
                del self._cuts[key]
            if _compat.is_inside_checkpoint():  # In backward it could not repeat the parts that were thrown away.
                raise RunStepAgain
        return function(*args, **kwargs)

    def _repeat(self, layer: nn.Module, call: LayerCall, cut: LayerCut, row_counts: list[int]) -> Any:
        try:
            return self._run_in_parts(layer, call, cut, row_counts[cut.row_count_index], is_trusted=True)
        finally:  # The checkpoint raises an exception to stop as soon as it has what it needs.
            self.is_in_part = False

    @property
    def shares_rows(self) -> bool:
        """Return whether each rank runs only its share of a layer's rows in the present step. An audit's does not."""
        return self._may_share_rows and self._limits.shuffle_key is None

    def _needs_cut(self, row_count: int, part_rows: int) -> bool:
        return row_count > part_rows or (self.shares_rows and row_count >= self._ranks.size)

    def _part_rows(self, row_count: int) -> int:
        """Return the most rows in a part, for an input that has `row_count`."""
        if row_count <= _MAX_VIEWS * self._batch_rows:
            return self._limits.max_rows
        return math.ceil(row_count * self._limits.max_rows / self._batch_rows)

    def _group_rows(self, call: LayerCall) -> int:
        """Return the rows of a BatchNorm group if the layer has any, and otherwise 1."""
        group = self._observer.batch_norm_group
        return group if group is not None and batch_norm.training_layers(call.layers.values()) else 1

    def _find_cut(self, call: LayerCall, row_counts: list[int], limits: dict[int, int]) -> LayerCut | None:
        self.is_in_part = True
        check = IndependenceCheck(call, self._observer, self._tolerance, self.checks_gradients)
        cut = check.find_cut(row_counts, limits)
        if check.has_chained_outputs and not self.cuts_chained_outputs:
            cut = None
        self.is_in_part = False
        changes = () if cut is None else cut.harmless_changes
        if self._hides_ranks and not all(is_cache(path, call.layers) for path in changes):
            cut = None
        layouts = self._ranks.exchange(cut and (cut.row_count_index, cut.input_axes, cut.output_axes))
        if cut is None or len(set(layouts)) > 1:
            return None
        self.has_new_cut = True
        self.has_drawn = self.has_drawn or any(cut.draw_axes.values())
        return cut

    def _run_in_parts(self, layer: nn.Module, call: LayerCall, cut: LayerCut, row_count: int, is_trusted: bool) -> Any:
        """Return the layer's output, or undo the call and return `_FAILED` if it did what the check had not seen."""
        group = self._group_rows(call)
        shares = split_evenly(row_count, self._ranks.size, group)
        is_shared = self.shares_rows and all(shares) and cut.has_only_tensor_rows
        own_rows = shares[self._ranks.rank] if is_shared else list(range(row_count))
        parts = self._parts_of(own_rows, row_count, group, cut, self._limits.shuffle_key)

        # The step goes on to log. If the snapshot held that, each part would have to restore it in backward.
        snapshot = Snapshot(call.layers, call.outside_state)
        self._snapshots.append(snapshot)
        kept_by_hooks = Snapshot({}, state_of_hooks(call.layers))
        log_count = len(call.log_calls)
        counts = self._observer.call_counts.copy()
        statistics = dict(self._observer.statistics)

        def undo() -> None:
            snapshot.restore()
            kept_by_hooks.restore()
            del call.log_calls[log_count:]
            refill(self._observer.call_counts, counts)
            refill(self._observer.statistics, statistics)

        runner = PartRunner(
            call,
            cut,
            row_count,
            snapshot,
            self._observer,
            self._inside_part,
            is_trusted,
            keeps_all_parts=is_simple(layer),
            keeps_last_part=self._limits.keeps_last_part,
            copies_inputs=self.copies_inputs,
            checks_weights=self.checks_weights,
        )
        self.is_in_part = True
        try:
            expected = None
            if self._limits.repeats_calls:
                other_parts = self._parts_of(own_rows, row_count, group, cut, shuffle_key=row_count)
                with rng.isolated():
                    _, expected = runner.run(other_parts, only_norms=True)
                undo()
            first_output, leaves = runner.run(parts, only_norms=False)
            if not _compat.is_in_backward() and has_new_tensors(kept_by_hooks):  # A hook may be newer than the check.
                leaves = None
            if self._limits.repeats_calls and leaves is not None:
                agrees = self._tolerance.same(expected, outputs.row_norms(leaves, cut.output_axes))
                leaves = leaves if agrees else None
                if not agrees and expected is not None and not is_trusted:
                    self.differing_layers.add(self._names[id(layer)])
        except Exception as error:  # If the layer itself is at fault, it fails again when it runs whole.
            if is_out_of_memory(error) or _compat.is_in_backward():
                raise
            leaves = None
        self.is_in_part = False
        self.variations |= runner.variations

        shapes = outputs.shapes_of(leaves, cut.output_axes) if leaves is not None and is_shared else []
        by_rank = self._ranks.exchange(None if leaves is None else shapes)
        all_shapes = [each for each in by_rank if each is not None]
        if leaves is None or None in by_rank or (is_shared and not outputs.can_gather(all_shapes, cut.output_axes)):
            undo()
            return _FAILED
        if is_shared:
            leaves = outputs.gather_leaves(leaves, cut.output_axes, all_shapes, self._ranks)
            for leaf in leaves:
                if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                    leaf.register_hook(self._stop_sharing_unless_final)
        return outputs.with_leaves(first_output, leaves)

    def _parts_of(self, rows: list[int], row_count: int, group: int, cut: LayerCut, shuffle_key: int | None) -> Split:
        """Return this rank's `rows` of a call that has `row_count` in parts. With a key, they are an audit's parts."""
        part_count = math.ceil(math.ceil(len(rows) / group) / (self._part_rows(row_count) // group))
        if shuffle_key is None:
            parts = split_evenly(len(rows), part_count, group)
        else:
            parts = split_otherwise(len(rows), part_count, group, shuffle_key if cut.can_shuffle else None, True)
        return [[rows[index] for index in part] for part in parts]

    def _stop_sharing_unless_final(self, gradient: torch.Tensor) -> None:
        """Have every rank run all the rows if the step takes a gradient itself, which would be only this rank's."""
        if not self.has_begun_backward:
            self._may_share_rows = False
            raise RunStepAgain

    def _inside_part(self) -> AbstractContextManager[None]:
        return replaced(self, "is_in_part", True)


def _call_weakly(
    reference: weakref.ref[LayerSplitter], layer: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Hand a layer's call to the splitter, which lives while its block runs or a graph has one of its parts."""
    if torch.compiler.is_compiling():  # Compiled code is not cut, and must not depend on the reference.
        return function(*args, **kwargs)
    splitter = reference()
    assert splitter is not None
    return splitter._call(layer, function, *args, **kwargs)


def is_simple(layer: nn.Module) -> bool:
    """Return whether the layer is one of torch's layers that keep nothing for backward but their input or output."""
    is_torchs = type(layer).__module__.startswith("torch.nn.modules")
    return is_torchs and not isinstance(layer, nn.RNNBase) and next(layer.children(), None) is None
