"""The probe: measure a small worst-case batch, predict the largest that fits, and confirm it."""

import math
from dataclasses import dataclass, replace

import torch

from isobatch.batches.batch import Batch
from isobatch.errors import DoesNotFitError
from isobatch.memory.base import is_out_of_memory, total_bytes
from isobatch.memory.recompute import can_recompute
from isobatch.plan import ROUNDING
from isobatch.probe.footprint import Footprint, explain, fixed_footprint
from isobatch.step.runner import Runner, Work
from isobatch.step.snapshot import unseen

MAX_PASSES = 4


@dataclass(frozen=True)
class Fit:
    """What the probe found. Sizes are in the notional batch's unit."""

    predicted: float
    """The largest micro-batch that fits, which may be more than any batch holds."""
    max_micro_batch: float
    """The same, but no more than the batch that was probed."""
    row_elements: float
    passes: int
    recomputes: bool
    memory: Footprint


@dataclass(frozen=True)
class _Point:
    rows: int
    peak: int
    held: int


class Probe:
    """Passes over copies of the widest row of `worst`, with gradients and optimizer state in place."""

    def __init__(self, runner: Runner, work: Work, worst: Batch) -> None:
        self._runner, self._work, self._worst = runner, work, worst
        self._row = worst.widest_row()
        self._width = worst.sizes[self._row] or 1
        self._training = work.backward is not None
        self._points: list[_Point] = []
        self._passes = 0

    def run(self, most: float) -> Fit:
        """Find what fits, never running a micro-batch larger than `most`. Turns on recomputation if a row needs it."""
        most_rows = max(1, int(most / self._width * (1 + ROUNDING)))
        with unseen(self._runner.module):
            self._footprint = fixed_footprint(self._runner, self._training)
            too_many = self._first_pass(most_rows)
            rows = self._search(most_rows, too_many)
        predicted = max(self._width, math.floor(rows * self._width * 100) / 100) if self._worst.has_sizes else int(rows)
        activations = max(0, self._points[-1].peak - self._footprint.fixed)
        return Fit(
            predicted=predicted,
            max_micro_batch=min(predicted, round(most, 6)),
            row_elements=self._worst.row_elements,
            passes=self._passes,
            recomputes=self._runner.recompute,
            memory=replace(self._footprint, activations=activations),
        )

    def refusal(self) -> DoesNotFitError:
        """Measure one row with the limit lifted, to say what takes the room."""
        memory = self._runner.memory
        with unseen(self._runner.module):
            self._footprint = fixed_footprint(self._runner, self._training)
            limit, memory.limit = memory.limit, None
            try:
                measured = self._try(1)
            finally:
                memory.limit = limit
        needed = self._points[-1].peak if measured else self._footprint.limit
        footprint = replace(self._footprint, activations=max(0, needed - self._footprint.fixed))
        return DoesNotFitError(explain(footprint, self._runner.module, measured, self._runner.recompute))

    def _first_pass(self, most_rows: int) -> float:
        """Get one measurement. Returns the fewest rows known not to fit."""
        if self._try(min(2, most_rows)):  # two, since BatchNorm refuses one
            return math.inf
        if most_rows > 1 and self._try(1):
            return 2
        if self._training and not self._runner.recompute and can_recompute(self._runner.module):
            self._runner.recompute = True
            if self._try(1):
                return math.inf
        raise self.refusal()

    def _search(self, most_rows: int, too_many: float) -> float:
        """How many rows fit, with a fraction that narrower rows can use."""
        last_pass = MAX_PASSES + (self._passes - 1 if self._runner.recompute else 0)
        while True:
            known, estimate = self._points[-1].rows, self._estimate()
            if estimate >= too_many:  # the line was wrong: memory grows faster than it seemed to
                estimate = max(known, min(too_many - 1, 0.85 * too_many))
            rows = min(int(estimate), most_rows)
            if len(self._points) == 1 and rows <= known and too_many == math.inf:
                rows = min(known + 1, most_rows)  # a single point gives only a cautious bound
            if rows <= known:
                return max(estimate, known) if known == most_rows else max(1, estimate)
            if self._passes >= last_pass:
                return known
            if not self._try(rows):
                too_many = rows

    def _estimate(self) -> float:
        """Extend the line through the last two measurements to the limit, less the headroom."""
        last = self._points[-1]
        before = self._points[-2] if len(self._points) > 1 else _Point(0, self._footprint.fixed, last.held)
        # In small batches the peak can be a weight gradient, which hides the slope; saved activations do not.
        per_row = max(last.peak - before.peak, last.held - before.held, 1) / (last.rows - before.rows)
        exact = last.rows + (self._footprint.limit - last.peak) / per_row
        # Among a handful of rows, giving up a whole one would be far more than the headroom.
        return max(exact * (1 - self._runner.memory.headroom), math.ceil(0.85 * math.floor(exact)))

    def _try(self, rows: int) -> bool:
        self._passes += 1
        try:
            self._points.append(self._measure(rows))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        else:
            return True
        finally:
            self._runner.clear_gradients()
        self._runner.memory.release()
        return False

    def _measure(self, rows: int) -> _Point:
        runner = self._runner
        work = self._work.only(self._worst.like(self._worst.take([self._row] * rows)))
        runner.metrics.begin(is_split=True)
        with runner.memory.watch(runner.parameters, measure=True):
            # From the second micro-batch on, gradients are there during forward; from the second update, so is state.
            for parameter in runner.parameters() if self._training else ():
                if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                    parameter.grad = torch.zeros_like(parameter)
            missing = max(0, self._footprint.optimizer - total_bytes(runner.optimizer_state()))
            ballast = torch.empty(missing, dtype=torch.uint8, device=runner.module.device)
        part = runner.run(work, work.rows, measure=True)
        del ballast
        return _Point(rows, runner.memory.peak(), part.held)
