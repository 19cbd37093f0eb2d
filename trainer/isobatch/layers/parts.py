"""Runs the parts of one layer's call, guards against what its check has not seen, and joins their outputs."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from isobatch import _compat, keyed, rng
from isobatch.batches.containers import refill
from isobatch.batches.splitter import Split
from isobatch.errors import InexactSplitError
from isobatch.layers import outputs
from isobatch.layers.arguments import InputCut
from isobatch.layers.independence import LayerCall, LayerCut
from isobatch.layers.weight_checksums import WeightChecksums
from isobatch.randomness.draws import Part
from isobatch.step.activation_checkpointing import call_checkpointed
from isobatch.step.observer import Observer, find_variations
from isobatch.step.snapshot import Snapshot
from isobatch.step.trace import CodePath, Trace
from isobatch.step.values import EXACT

InsidePart = Callable[[], AbstractContextManager[None]]
"""A function that gives the context in which a part runs, forward or again in backward."""


@dataclass
class PartRunner:
    """Runs one call of a layer, which has `row_count` rows, in parts.

    Attributes:
        snapshot: The layer's state before the call, which each part gets again in backward.
        is_trusted: Whether the parts may run code that the layer's check has not seen.
        keeps_all_parts: Whether every part keeps its activations, so that none runs again.
        variations: The code paths in which the parts have differed.
    """

    call: LayerCall
    cut: LayerCut
    row_count: int
    snapshot: Snapshot
    observer: Observer
    inside_part: InsidePart
    is_trusted: bool
    keeps_all_parts: bool
    keeps_last_part: bool
    copies_inputs: bool
    checks_weights: bool
    variations: set[CodePath] = field(default_factory=set)

    def run(self, parts: Split, only_norms: bool) -> tuple[Any, list[Any] | None]:
        """Return the first part's output, and the leaves of all joined. Those are None if the guard objects."""
        call, cut, observer = self.call, self.cut, self.observer
        counts_before = observer.call_counts.copy()
        counts_after: Counter[Hashable] = Counter()
        log_count = len(call.log_calls)
        base_key = observer.next_seed()
        first_output = None
        leaves_by_part = []
        passes = []
        calls = call.arguments.split(InputCut(self.row_count, cut.input_axes, False), parts, self.copies_inputs)
        checksums = WeightChecksums(call.layers) if self.checks_weights and torch.is_grad_enabled() else None
        for rows, (args, kwargs) in zip(parts, calls, strict=True):
            refill(observer.call_counts, counts_before)
            is_kept = self.keeps_all_parts or (self.keeps_last_part and rows is parts[-1])
            trace = Trace(self.snapshot.before_write, follows_scalars=False)
            function = call.function
            if checksums is not None and rows is parts[0]:  # One part's check serves for all.
                function = partial(_checking_weights, checksums, function)
            key = keyed.mix(base_key, rows[0])
            run = partial(_run_part, function, key, weakref.ref(trace), observer, self.inside_part)
            with observer.running(Part(rows, self.row_count, cut.draw_axes)) as observation:
                if torch.is_grad_enabled() and not is_kept:
                    output = call_checkpointed(run, args, kwargs, self.snapshot, observer.device)
                else:
                    output = run(*args, **kwargs)
            first_output = output if rows is parts[0] else first_output
            leaves = outputs.leaves_of(output)
            leaves_by_part.append(outputs.row_norms(leaves, cut.output_axes) if only_norms else leaves)
            counts_after |= observer.call_counts
            passes.append((len(rows), trace.shapes))

            has_new_code = not self.is_trusted and not trace.shapes.keys() <= cut.code_paths
            cut.code_paths.update(trace.shapes)
            is_new = has_new_code or observation.part.has_unknown_draw or observation.find_dependence()
            if is_new and not _compat.is_in_backward():
                return None, None
        refill(observer.call_counts, counts_after)
        if not _compat.is_in_backward():
            if self._has_done_more_than_checked(log_count, leaves_by_part):
                return None, None
            self.variations |= find_variations(passes)
        joined = outputs.join_leaves(leaves_by_part, cut.output_axes)
        return first_output, outputs.in_batch_order(joined, cut.output_axes, parts)

    def _has_done_more_than_checked(self, log_count: int, leaves_by_part: list[list[Any]]) -> bool:
        """Return whether the parts have changed state, logged, or differed in an output that has no rows."""
        changed = self.snapshot.changes(with_metrics=True).keys() - self.cut.harmless_changes
        if changed or len(self.call.log_calls) > log_count:
            return True
        return not outputs.share_the_rest(leaves_by_part, self.cut.output_axes, _is_same_unless_tensor)


def _run_part(
    function: Callable[..., Any],
    key: int,
    trace: "weakref.ref[Trace]",
    observer: Observer,
    inside_part: InsidePart,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run one part, forward or again in backward. `key` seeds only the draws that are not keyed.

    The trace refers to the snapshot, and so the graph, which keeps this call, must not keep the trace.
    """
    host_key = key if observer.randomness == "native" else None
    tracing = None if _compat.is_in_backward() else trace()
    # Calls that share a backward pass and a seed have draws with the same ids, so each must look up its own.
    own_draws = observer.keying_draws() if _compat.is_in_backward() else nullcontext()
    with inside_part(), rng.seeded_torch(observer.device, host_key, key), own_draws, tracing or nullcontext():
        return function(*args, **kwargs)


def _checking_weights(checksums: WeightChecksums, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _compat.is_in_backward() and (changed := checksums.changed_weights()):
        raise InexactSplitError(
            f"{changed[0]} has been changed between a call that ran in parts and its backward pass, which runs them "
            "again. Change the weights only after the backward pass, or use split='offload' and no max_micro_batch."
        )
    return function(*args, **kwargs)


def _is_same_unless_tensor(first: Any, second: Any) -> bool:
    """Compare plain values. The check has shown that a tensor without rows follows from none of them."""
    return not isinstance(first, int | float | str) or EXACT.same(first, second)
