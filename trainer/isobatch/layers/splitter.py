"""Runs the largest layers that treat rows independently in parts, and runs each part again in backward.

The choice is made from the top down, as the step calls each layer. One that fails the check runs whole, and its own
submodules are then tried. On several ranks, each runs its share of a layer's rows, and the outputs are gathered.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchmetrics import Metric

from isobatch import _compat, batch_norm, keyed, rng
from isobatch.batches.splitter import Split, split_evenly
from isobatch.distributed import Ranks
from isobatch.layers import outputs
from isobatch.layers.arguments import Arguments, InputCut
from isobatch.layers.independence import IndependenceCheck, LayerCall, LayerCut
from isobatch.memory import is_out_of_memory
from isobatch.randomness.draws import Part
from isobatch.step.observer import Observer
from isobatch.step.snapshot import Snapshot
from isobatch.step.trace import Trace
from isobatch.step.values import Tolerance

_MAX_VIEWS = 4
"""An input with up to this many times the batch's rows is taken to hold views of them, and a longer one tokens."""
_FAILED = object()


class RunStepAgain(BaseException):
    """The splitter has changed its mind about something that the step has already done.

    It is no `Exception`, so that the module's own handlers let it pass. All ranks raise it together.
    """


class LayerSplitter:
    """Holds how one loader's steps are split by layers. It is in the same state on every rank.

    Attributes:
        max_rows: The most rows in one part.
        max_row_limit: What out-of-memory errors have lowered `max_rows` to.
        keeps_last_part: Whether a layer's last part keeps its activations, which saves time and takes more memory.
        splits_simple_layers: Whether to split a layer such as `nn.Linear` by itself, which saves no memory.
        is_in_part: Whether a part or its check is running, or was when an error was raised.
        has_begun_backward: Whether the loss is being backpropagated. The caller must set it.
        has_drawn: Whether any layer that is split draws random numbers for each row.
    """

    def __init__(self, ranks: Ranks, tolerance: Tolerance, max_rows: int, splits_simple_layers: bool) -> None:
        self.max_rows = max_rows
        self.max_row_limit = sys.maxsize
        self.keeps_last_part = True
        self.splits_simple_layers = splits_simple_layers
        self.is_in_part = False
        self.has_drawn = False
        self.has_begun_backward = False
        self._shares_rows = ranks.size > 1
        self._ranks = ranks
        self._tolerance = tolerance
        self._cuts: dict[Hashable, LayerCut | None] = {}

    def forget_checks(self) -> None:
        """Have every layer checked again at its next call."""
        self._cuts.clear()

    @contextmanager
    def active(self, batch_rows: int, observer: Observer, log_calls: list[Any]) -> Iterator[None]:
        """Split the layers that are called in the block, which runs one step forward and backward."""
        self.is_in_part = False
        self._batch_rows = batch_rows
        self._observer = observer
        self._log_calls = log_calls
        self._cuts_made: dict[Hashable, LayerCut] = {}
        self._names = {id(layer): name for name, layer in observer.layers.items()}
        candidates = [layer for layer in observer.layers.values() if self._is_worth_splitting(layer)]
        with _compat.intercept_calls(candidates, self._call):
            yield

    def _is_worth_splitting(self, layer: nn.Module) -> bool:
        if isinstance(layer, Metric):
            return False
        if _is_simple(layer):
            return self.splits_simple_layers and bool(_compat.own_parameters([layer]))
        return True

    def _call(self, layer: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_part or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        name = self._names[id(layer)]
        call = LayerCall(dict(layer.named_modules(prefix=name)), function, Arguments(args, kwargs), self._log_calls)
        row_counts = call.arguments.row_counts(self._batch_rows)
        group = self._group_rows(call)
        limits = {count: self._part_rows(count) for count in row_counts}
        limits = {count: rows for count, rows in limits.items() if group <= rows and self._needs_cut(count, rows)}
        if not limits:
            return function(*args, **kwargs)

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
                self._cuts_made[key, *row_counts] = cut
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

    def _needs_cut(self, row_count: int, part_rows: int) -> bool:
        return row_count > part_rows or (self._shares_rows and row_count >= self._ranks.size)

    def _part_rows(self, row_count: int) -> int:
        """Return the most rows in a part, for an input that has `row_count`."""
        if row_count <= _MAX_VIEWS * self._batch_rows:
            return self.max_rows
        return math.ceil(row_count * self.max_rows / self._batch_rows)

    def _group_rows(self, call: LayerCall) -> int:
        """Return the rows of a BatchNorm group if the layer has any, and otherwise 1."""
        group = self._observer.batch_norm_group
        return group if group is not None and batch_norm.training_layers(call.layers.values()) else 1

    def _find_cut(self, call: LayerCall, row_counts: list[int], limits: dict[int, int]) -> LayerCut | None:
        self.is_in_part = True
        cut = IndependenceCheck(call, self._observer, self._tolerance).find_cut(row_counts, limits)
        self.is_in_part = False
        layouts = self._ranks.exchange(cut and (cut.row_count_index, cut.input_axes, cut.output_axes))
        if cut is None or len(set(layouts)) > 1:
            return None
        self.has_drawn = self.has_drawn or any(cut.draw_axes.values())
        return cut

    def _run_in_parts(self, layer: nn.Module, call: LayerCall, cut: LayerCut, row_count: int, is_trusted: bool) -> Any:
        """Return the layer's output, or undo the call and return `_FAILED` if it did what the check had not seen."""
        group = self._group_rows(call)
        shares = split_evenly(row_count, self._ranks.size, group)
        is_shared = self._shares_rows and all(shares) and cut.has_only_tensor_rows
        own_rows = shares[self._ranks.rank] if is_shared else list(range(row_count))
        part_count = math.ceil(math.ceil(len(own_rows) / group) / (self._part_rows(row_count) // group))
        parts = [[own_rows[index] for index in part] for part in split_evenly(len(own_rows), part_count, group)]

        snapshot = call.take_snapshot()
        counts = self._observer.call_counts.copy()
        statistics = dict(self._observer.statistics)
        self.is_in_part = True
        try:
            first_output, leaves = self._run_parts(layer, call, cut, row_count, parts, snapshot, is_trusted)
        except Exception as error:  # If the layer itself is at fault, it fails again when it runs whole.
            if is_out_of_memory(error) or _compat.is_in_backward():
                raise
            leaves = None
        self.is_in_part = False

        shapes = outputs.shapes_of(leaves, cut.output_axes) if leaves is not None and is_shared else []
        by_rank = self._ranks.exchange(None if leaves is None else shapes)
        all_shapes = [each for each in by_rank if each is not None]
        if leaves is None or None in by_rank or (is_shared and not outputs.can_gather(all_shapes, cut.output_axes)):
            snapshot.restore()
            _refill(self._observer.call_counts, counts)
            _refill(self._observer.statistics, statistics)
            return _FAILED
        if is_shared:
            leaves = outputs.gather_leaves(leaves, cut.output_axes, all_shapes, self._ranks)
            for leaf in leaves:
                if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                    leaf.register_hook(self._stop_sharing_unless_final)
        return outputs.with_leaves(first_output, leaves)

    def _stop_sharing_unless_final(self, gradient: torch.Tensor) -> None:
        """Have every rank run all the rows if the step takes a gradient itself, which would be only this rank's."""
        if not self.has_begun_backward:
            self._shares_rows = False
            raise RunStepAgain

    def _run_parts(
        self,
        layer: nn.Module,
        call: LayerCall,
        cut: LayerCut,
        row_count: int,
        parts: Split,
        snapshot: Snapshot,
        is_trusted: bool,
    ) -> tuple[Any, list[Any] | None]:
        """Return the first part's output, and the leaves of all joined. Those are None if the guard objects."""
        observer = self._observer
        counts_before = observer.call_counts.copy()
        counts_after: Counter[Hashable] = Counter()
        base_key = int(torch.randint(2**32, (), generator=torch.default_generator, device="cpu"))
        part_outputs = []
        calls = call.arguments.split(InputCut(row_count, cut.input_axes, is_ambiguous=False), parts)
        for rows, (args, kwargs) in zip(parts, calls, strict=True):
            _refill(observer.call_counts, counts_before)
            run = partial(self._run_part, call, snapshot, keyed.mix(base_key, rows[0]), args, kwargs)
            is_kept = _is_simple(layer) or (self.keeps_last_part and rows is parts[-1])
            if torch.is_grad_enabled() and not is_kept:
                # `checkpoint` restores the random state only of the devices that it sees among its arguments.
                device_marker = torch.empty(0, device=observer.device)
                run = partial(checkpoint, lambda _, run=run: run(), device_marker, use_reentrant=False)
            trace = Trace(snapshot.before_write, follows_scalars=False, records_shapes=False)
            with observer.running(Part(rows, row_count, cut.draw_axes)) as observation:  # noqa: SIM117
                with trace if rows is parts[0] else nullcontext():
                    part_outputs.append(run())
            counts_after |= observer.call_counts

            has_new_code = not is_trusted and not trace.code_paths <= cut.code_paths
            cut.code_paths |= trace.code_paths
            is_new = has_new_code or observation.part.has_unknown_draw or observation.find_dependence()
            if is_new and not _compat.is_in_backward():
                return None, None
        _refill(observer.call_counts, counts_after)
        changed = snapshot.changes(with_metrics=True).keys() - cut.harmless_changes
        if changed and not _compat.is_in_backward():
            return None, None
        return part_outputs[0], outputs.join_leaves([outputs.leaves_of(each) for each in part_outputs], cut.output_axes)

    def _run_part(self, call: LayerCall, snapshot: Snapshot, key: int, args: Any, kwargs: Any) -> Any:
        """Run one part, forward or again in backward. `key` seeds only the draws that are not keyed."""
        was_in_part = self.is_in_part
        self.is_in_part = True
        host_key = key if self._observer.randomness == "native" else None
        try:
            with rng.seeded_torch(self._observer.device, host_key, key), _as_in_forward(call, snapshot):
                return call.function(*args, **kwargs)
        finally:
            self.is_in_part = was_in_part


@contextmanager
def _as_in_forward(call: LayerCall, snapshot: Snapshot) -> Iterator[None]:
    """In backward, undo for a block whatever the step has since done to the layer, such as switching its mode."""
    if not _compat.is_in_backward() or not snapshot.is_outdated():
        yield
        return
    present = call.take_snapshot()
    snapshot.restore()
    try:
        yield
    finally:
        present.restore()


def _is_simple(layer: nn.Module) -> bool:
    """Return whether it is one of torch's layers that keep nothing for backward but their input or output."""
    is_torchs = type(layer).__module__.startswith("torch.nn.modules")
    return is_torchs and not isinstance(layer, nn.RNNBase) and next(layer.children(), None) is None


def _refill(target: dict[Any, Any], items: dict[Any, Any]) -> None:
    target.clear()
    target.update(items)
