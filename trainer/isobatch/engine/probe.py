"""Finds the largest micro-batch that fits in memory: measures a small one, predicts the limit, and confirms it."""

import math
from dataclasses import dataclass, replace

import torch

from isobatch.batches.batch import Batch
from isobatch.engine.memory_breakdown import MemoryBreakdown, explain_memory, measure_fixed_memory
from isobatch.errors import DoesNotFitError
from isobatch.memory import is_out_of_memory, may_have_other_cause, total_bytes, trained
from isobatch.plan import ROUNDING
from isobatch.step.activation_checkpointing import can_recompute
from isobatch.step.runner import StepInput, StepRunner

_MAX_PASSES = 4
"""The most passes that a probe runs, not counting those that it took to turn on activation checkpointing."""
_BACKOFF = 0.85
"""The share of a number of rows that is still taken to fit when the number itself is in doubt."""


@dataclass(frozen=True)
class ProbeResult:
    """Holds what the probe found. Sizes are in the notional batch's unit."""

    predicted: float
    """The largest micro-batch that fits, which may exceed any batch, or the size of a first batch that ran whole."""
    max_micro_batch: float
    """The largest micro-batch that fits and is no larger than the batch that was probed."""
    row_elements: float
    """The tensor elements per row of the batch that was probed, with which a later batch's width is compared."""
    passes: int
    """How many sizes the probe ran, including those that ran out of memory. A GPU runs each twice."""
    recomputes: bool
    """Whether activation checkpointing is on."""
    memory: MemoryBreakdown
    """What took the memory in the largest micro-batch that was run."""


@dataclass(frozen=True)
class _Measurement:
    """Holds the memory that one micro-batch took."""

    row_count: int
    peak_bytes: int
    bytes_after_forward: int


class Probe:
    """Runs micro-batches of copies of the widest row of `worst_batch`, with gradients and optimizer state in place.

    It leaves no trace in the module or in the random number generators. Use each `Probe` once.
    """

    def __init__(self, runner: StepRunner, step_input: StepInput, worst_batch: Batch) -> None:
        self._runner = runner
        self._step_input = replace(step_input, watch=None, skips_backward=False)
        self._worst_batch = worst_batch
        self._widest_row = worst_batch.widest_row()
        self._row_size = worst_batch.sizes[self._widest_row] or 1
        self._measurements: list[_Measurement] = []
        self._passes = 0
        self._is_on_gpu = runner.device.type == "cuda"

    def run(self, max_size: float) -> ProbeResult | None:
        """Find what fits, without running a micro-batch larger than `max_size`.

        It uses activation checkpointing if one row needs it, and returns None if that is not enough. Raises a
        `DoesNotFitError` if there is no room even for the weights and the optimizer.
        """
        max_rows = max(1, int(max_size / self._row_size * (1 + ROUNDING)))
        with self._runner.leaving_no_trace():
            self._breakdown = measure_fixed_memory(self._runner, self._step_input.is_training)
            step_peak = self._breakdown.fixed + self._breakdown.optimizer_step
            if step_peak > self._breakdown.limit:
                raise DoesNotFitError(self.explain_shortage())
            too_many_rows = self._take_first_measurement(max_rows)
            if not self._measurements:
                return None
            rows_that_fit = self._search(max_rows, too_many_rows)
        if self._worst_batch.has_example_sizes:
            rounded_down = math.floor(rows_that_fit * self._row_size * 100) / 100
            predicted = max(self._row_size, rounded_down)
        else:
            predicted = int(rows_that_fit)
        return ProbeResult(
            predicted=predicted,
            max_micro_batch=min(predicted, round(max_size, 6)),
            row_elements=self._worst_batch.row_elements,
            passes=self._passes,
            recomputes=self._step_input.recomputes,
            memory=self._breakdown_at_peak(self._measurements[-1].peak_bytes),
        )

    def explain_shortage(self) -> str:
        """Return a message that says what takes the memory, after measuring one row without the user's limit.

        Raises the step's own error if that row fails in a way that need not be for lack of memory.
        """
        memory = self._runner.memory
        with self._runner.leaving_no_trace():
            self._breakdown = measure_fixed_memory(self._runner, self._step_input.is_training)
            limit = memory.limit
            memory.limit = None
            try:
                is_measured = self._try_rows(1, is_last_try=True)
            except Exception as error:  # BatchNorm, say, refuses one row.
                if may_have_other_cause(error):
                    raise
                is_measured = False
            finally:
                memory.limit = limit
        peak_bytes = self._measurements[-1].peak_bytes if is_measured else self._breakdown.limit
        breakdown = self._breakdown_at_peak(peak_bytes)
        return explain_memory(breakdown, self._runner.module, is_measured, self._step_input.recomputes)

    def _take_first_measurement(self, max_rows: int) -> float:
        """Measure the smallest micro-batch. Return the fewest rows that are known not to fit, or infinity."""
        runner = self._runner
        if self._try_rows(min(2, max_rows)):  # Start with two rows, since BatchNorm refuses one.
            return math.inf
        if max_rows > 1 and self._try_rows(1):
            return 2
        if self._step_input.is_training and not self._step_input.recomputes and can_recompute(runner.module):
            self._step_input = replace(self._step_input, recomputes=True)
            if self._try_rows(1):
                return math.inf
        return 1

    def _search(self, max_rows: int, too_many_rows: float) -> float:
        """Predict how many rows fit, and try that many, until the prediction is no more than what has been run.

        The result may have a fraction, which rows that are narrower than the widest can use.
        """
        last_pass = _MAX_PASSES
        if self._step_input.recomputes:
            last_pass += self._passes - 1
        while True:
            confirmed_rows = self._measurements[-1].row_count
            if self._is_on_gpu:  # Another process may have come or gone.
                self._breakdown = replace(self._breakdown, limit=self._runner.memory.capacity())
            estimate = self._predict_rows()
            if estimate >= too_many_rows:  # The prediction is wrong: memory grows faster than it seemed to.
                fewer_rows = min(too_many_rows - 1, _BACKOFF * too_many_rows)
                estimate = max(confirmed_rows, fewer_rows)
            next_rows = min(int(estimate), max_rows)
            if next_rows <= confirmed_rows and len(self._measurements) == 1 and too_many_rows == math.inf:
                next_rows = min(confirmed_rows + 1, max_rows)  # One measurement gives only a cautious bound.

            if next_rows <= confirmed_rows:
                min_rows = confirmed_rows if confirmed_rows == max_rows else 1
                return max(estimate, min_rows)
            if self._passes >= last_pass:
                return confirmed_rows
            if not self._try_rows(next_rows):
                too_many_rows = next_rows

    def _predict_rows(self) -> float:
        """Extend the line through the last two measurements to the memory limit, and take off the headroom."""
        last = self._measurements[-1]
        if len(self._measurements) > 1:
            previous = self._measurements[-2]
        else:
            previous = _Measurement(0, self._breakdown.fixed, last.bytes_after_forward)
        # In a small batch the peak can be a weight's gradient, which hides the slope. Saved activations still show it.
        peak_growth = last.peak_bytes - previous.peak_bytes
        activation_growth = last.bytes_after_forward - previous.bytes_after_forward
        bytes_per_row = max(peak_growth, activation_growth, 1) / (last.row_count - previous.row_count)
        rows_at_limit = last.row_count + (self._breakdown.limit - last.peak_bytes) / bytes_per_row
        rows_with_headroom = rows_at_limit * (1 - self._runner.memory.headroom)
        # When only a handful of rows fit, giving up a whole one would be far more than the headroom.
        min_whole_rows = math.ceil(_BACKOFF * math.floor(rows_at_limit))
        return max(rows_with_headroom, min_whole_rows)

    def _try_rows(self, row_count: int, is_last_try: bool = False) -> bool:
        """Run a micro-batch of that many rows, and return whether it fitted. If it did, keep its measurement."""
        self._passes += 1
        try:
            if self._is_on_gpu:  # At each new shape, `cudnn.benchmark` tries algorithms in all the memory there is.
                self._measure(row_count)
                self._runner.clear_gradients()
            self._measurements.append(self._measure(row_count))
        except Exception as error:
            if not is_out_of_memory(error) or (is_last_try and may_have_other_cause(error)):
                raise
        else:
            return True
        finally:
            self._runner.clear_gradients()
        self._runner.memory.release()  # Only here is the error gone, whose traceback keeps the pass's tensors alive.
        return False

    def _measure(self, row_count: int) -> _Measurement:
        runner = self._runner
        batch = self._worst_batch.subset([self._widest_row] * row_count)
        step_input = self._step_input.with_batch(batch)
        runner.start_batch(is_split=True)
        # In real training, the gradients are already there during the second micro-batch's forward pass, and so is the
        # optimizer's state during the second update. Allocate as much now.
        with runner.memory.watch(runner.parameters, measure=True):
            if step_input.is_training:
                for parameter in trained(runner.parameters()):
                    parameter.grad = torch.zeros_like(parameter)
            missing_state_bytes = max(0, self._breakdown.optimizer - total_bytes(runner.optimizer_state()))
            state_placeholder = torch.empty(missing_state_bytes, dtype=torch.uint8, device=runner.device)
        result = runner.run(step_input, step_input.rows, measure=True)
        del state_placeholder
        return _Measurement(row_count, runner.memory.peak(), result.bytes_after_forward)

    def _breakdown_at_peak(self, peak_bytes: int) -> MemoryBreakdown:
        """Return the breakdown in which the activations are all of the peak that is not fixed."""
        return replace(self._breakdown, activations=max(0, peak_bytes - self._breakdown.fixed))
