"""Runs one call again and again, cut finer each time, until it fits and leaves room for its backward pass."""

import math
import sys
from functools import partial
from typing import NamedTuple

from isobatch import _compat
from isobatch.calls.call import Undo
from isobatch.calls.runner import CallRunner, Pass
from isobatch.dependence import ModeRejected
from isobatch.engine.oom_retry import rejecting_errors
from isobatch.errors import DoesNotFitError, InexactSplitError
from isobatch.layers.splitter import PartLimits, RunStepAgain
from isobatch.memory import total_bytes, trained, unless_out_of_memory
from isobatch.units import format_bytes

_SHARE_OF_ROOM = 0.7
"""How much of the room for saved tensors one call may take. The rest is for what the loop itself computes."""
_MIN_SHRINK_FACTOR = 1.25
_MAX_SHRINK_FACTOR = 8
_MIN_SAVING = 0.2
"""The share of the saved bytes by which smaller parts must help, or else the rest is offloaded."""


class _Need(NamedTuple):
    """Says how much room a pass with parts of that size needed for its backward pass."""

    part_rows: int
    room_bytes: float


class NeedsWatch(Exception):
    """Memory has run out in a pass that was not watched. The pass has been undone."""


class NotRepeatable(BaseException):
    """A pass has been stopped before it did what must happen only once. No module's own handler is to catch this."""


class CallFitter:
    """Finds the cut with which one call fits. The call's state keeps it for later calls."""

    def __init__(self, runner: CallRunner, undo: Undo) -> None:
        self._runner = runner
        self._undo = undo
        self._call = runner.call
        self._state = runner.state
        self._watch = runner.watch
        self._options = runner.options

    @property
    def part_rows(self) -> int:
        """Return the most rows that the next pass will run together."""
        rows = self._call.rows(self._state)
        if not self._may_cut:
            return rows
        by_steps = math.ceil(rows / self._options.min_steps)
        return max(1, int(min(by_steps, self._state.max_rows, self._options.max_micro_batch or rows)))

    def run(self) -> Pass:
        """Return the pass that fits. Raises `NeedsWatch`, or `DoesNotFitError` if none does."""
        earlier: _Need | None = None
        while True:
            result = self._try_planned_cut()
            if result is None:
                self.cut_after_failure()
            else:
                need = self._need_of(result)
                if not self._cut_to_make_room(result, need, earlier):
                    return result
                earlier = need
            result = None
            self.start_again()

    def start_again(self) -> None:
        """Undo the latest pass, to which the caller must no longer refer."""
        if not self._state.is_repeatable:
            raise InexactSplitError(
                f"A call of {self._call.name} has run out of memory. It cannot be cut or repeated, because "
                f"{self._state.why_not_cut}. Give the run more memory, or make the batch smaller."
            )
        self._undo.restore()
        self._watch.offloader.set_weights(self._call.parameters)

    @property
    def _may_cut(self) -> bool:
        options = self._options
        is_allowed = options.split != "never" and (options.split != "offload" or options.limits_rows)
        return is_allowed and self._state.why_not_cut is None

    def _try_planned_cut(self) -> Pass | None:
        while True:
            try:
                if self._state.row_axis is None and self._needs_row_axis():
                    self._find_row_axis()
                return self._try(self.part_rows)
            except RunStepAgain:
                pass
            except NotRepeatable as stop:
                self.start_again()
                self._state.why_not_cut = str(stop)
                self._state.is_repeatable = False
                continue
            self.start_again()

    def _try(self, part_rows: int) -> Pass | None:
        """Return a pass, or None if memory runs out. Raises `RunStepAgain` if it must be run in another way."""
        is_cut = part_rows < self._call.rows(self._state)
        try:
            with rejecting_errors(is_altered=is_cut):
                return unless_out_of_memory(partial(self._runner.run, PartLimits(part_rows) if is_cut else None))
        except ModeRejected as rejection:
            if rejection.dependence is None:
                self._state.can_offload = False
            else:
                self._state.why_not_cut = rejection.dependence.cause
            raise RunStepAgain from None

    def _needs_row_axis(self) -> bool:
        if self.part_rows < self._call.rows(self._state):
            return True
        is_limited = self._may_cut and max(self._call.row_counts) > (self._options.max_micro_batch or math.inf)
        return is_limited and any(getattr(layer, "batch_first", True) is False for layer in self._call.layers.values())

    def _find_row_axis(self) -> None:
        """Take the rows to be on whichever of the input's first two axes lets the most weights run in parts."""
        state = self._state
        counts = self._call.row_counts
        share = min(0.5, self.part_rows / counts[0]) if counts[0] else 0.5
        scores: list[int] = []
        try:
            for axis, count in enumerate(counts if len(counts) > 1 else ()):
                state.row_axis = axis
                score = self._weights_in_parts(max(1, math.floor(count * share))) if count > 1 else 0
                scores.append(score)
                if score >= total_bytes(self._call.parameters):
                    break
        finally:
            state.row_axis = None
        state.row_axis = scores.index(max(scores)) if scores else 0
        if state.row_axis and state.max_rows < sys.maxsize:
            state.max_rows = max(1, math.floor(counts[1] * share))

    def _weights_in_parts(self, part_rows: int) -> int:
        """Return the bytes of the weights whose layers run in parts, at the largest size up to this one that fits."""
        while True:
            try:
                result = self._try(part_rows)
            except RunStepAgain:  # Starting from a size that does not fit would forget what this one has shown.
                self.start_again()
                continue
            names = None if result is None else result.cut_layers
            del result
            self.start_again()
            if names is not None or part_rows == 1:
                layers = [each for name in names or () for each in self._call.layers[name].modules()]
                return total_bytes(dict.fromkeys(_compat.own_parameters(layers)))
            self._watch.memory.release()
            self._require_watch()
            part_rows //= 2

    def _require_watch(self) -> None:
        self._watch.is_short = True
        if not self._watch.is_on:
            self.start_again()
            raise NeedsWatch

    def cut_after_failure(self) -> None:
        """Halve the parts after memory has run out though all was offloaded that could be."""
        memory = self._watch.memory
        memory.release()
        self._require_watch()
        part_rows = self.part_rows
        fixed_bytes = memory.used() - self._watch.offloader.bytes_on_device + self._missing_gradient_bytes()
        if self._may_cut and part_rows > 1 and fixed_bytes < memory.capacity():
            self._state.max_rows = math.ceil(part_rows / 2)
            self._state.is_settled = False
        elif not memory.wait_for_other_processes():
            self.start_again()
            raise self._does_not_fit_error()

    def _missing_gradient_bytes(self) -> int:
        without_gradient = [each for each in trained(self._call.parameters) if each.is_leaf and each.grad is None]
        return total_bytes(without_gradient) if self._call.has_gradients else 0

    def _need_of(self, result: Pass) -> _Need:
        rows = self._call.rows(self._state)
        part_count = math.ceil(rows / self.part_rows)
        room_bytes = result.needed_bytes / _SHARE_OF_ROOM + self._watch.offloader.working_bytes
        return _Need(math.ceil(rows / part_count), room_bytes)

    def _cut_to_make_room(self, result: Pass, need: _Need, earlier: _Need | None) -> bool:
        """Make the parts smaller if what the pass has saved leaves too little room, and return whether they are."""
        state = self._state
        offloader = self._watch.offloader
        if not (self._watch.is_on and self._call.has_gradients and state.can_offload):
            return False
        spare_bytes = offloader.spare_bytes() - self._call.gradient_bytes
        if spare_bytes >= result.recomputed_bytes and not result.has_offloaded:
            return False
        self._watch.is_short = True
        room_bytes = spare_bytes + offloader.bytes_on_device + offloader.working_bytes
        if state.is_settled or not self._may_cut or need.part_rows == 1:
            return False
        if not result.needed_bytes or need.room_bytes <= room_bytes:
            return False
        bytes_of_part = need.room_bytes
        if earlier is not None and earlier.part_rows > need.part_rows:
            bytes_per_row = (earlier.room_bytes - need.room_bytes) / (earlier.part_rows - need.part_rows)
            bytes_of_part = min(bytes_of_part, bytes_per_row * need.part_rows)
        bytes_of_rest = need.room_bytes - bytes_of_part
        fits_a_part_again = room_bytes - offloader.working_bytes >= result.recomputed_bytes
        must_offload_anyway = bytes_of_rest >= room_bytes and fits_a_part_again
        if must_offload_anyway or bytes_of_part < _MIN_SAVING * need.room_bytes:
            state.is_settled = True
            if not result.cut_layers:
                state.max_rows = sys.maxsize
            return False
        factor = min(1 / _MIN_SHRINK_FACTOR, max(1 / _MAX_SHRINK_FACTOR, (room_bytes - bytes_of_rest) / bytes_of_part))
        state.max_rows = max(1, math.floor(need.part_rows * factor))
        return True

    def _does_not_fit_error(self) -> DoesNotFitError:
        memory = self._watch.memory
        call = self._call
        start = (
            f"A call of {call.name} on {call.rows(self._state)} rows needs more than {format_bytes(memory.capacity())}"
        )
        remedy = "Give the run more memory, or make the batch smaller."
        if self._options.split == "never":
            return memory.does_not_fit(f"{start}, and split='never' forbids cutting it. {remedy}")
        if self._state.why_not_cut is not None:
            cause = self._state.why_not_cut
            return InexactSplitError(
                f"{start}, even with offloading. It cannot run in parts, because {cause}. {remedy}"
            )
        weights = format_bytes(total_bytes(call.parameters))
        return memory.does_not_fit(
            f"{start}, however it is cut or offloaded. Its weights take {weights}, and so do their gradients. Its "
            f"inputs and outputs, and each layer that mixes rows, must fit for the whole batch. {remedy}"
        )
