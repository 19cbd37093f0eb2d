"""Makes room for a batch that has run out of memory, so that it can be run again."""

import logging

from isobatch.activation_checkpointing import can_recompute
from isobatch.engine.batch_run import BatchRun
from isobatch.engine.planner import Planner
from isobatch.engine.probe import Probe
from isobatch.errors import DoesNotFitError
from isobatch.step.runner import StepRunner

log = logging.getLogger("isobatch")

_FIRST_SHRINK_FACTORS = (0.85, 0.7)
"""The share of a failed micro-batch's rows to try next. Most failures are near misses, so these are close to 1."""
_LATER_SHRINK_FACTOR = 0.5


def start_again(runner: StepRunner, run: BatchRun) -> None:
    """Undo what has been done of a batch. A backward pass that fails leaves the gradients half added."""
    if run.step_input.is_training:
        runner.clear_gradients()
    if run.noise_meter is not None:
        run.noise_meter.discard_update()
    run.snapshot.restore()


def turn_on_activation_checkpointing(runner: StepRunner, run: BatchRun) -> bool:
    """Turn activation checkpointing on, and return whether that changes anything."""
    if not run.step_input.is_training or runner.activation_checkpointing or not can_recompute(runner.module):
        return False
    log.info("Memory ran out, so activation checkpointing is on. It costs time, not accuracy.")
    runner.activation_checkpointing = True
    return True


class OomRetry:
    """Shrinks one batch's micro-batches after each out-of-memory error. The splitter and the plan keep the new size."""

    def __init__(self, runner: StepRunner, planner: Planner, run: BatchRun) -> None:
        self.has_retried = False
        self._runner = runner
        self._planner = planner
        self._run = run
        self._shrink_factors = iter(_FIRST_SHRINK_FACTORS)

    def make_room(self, failed_rows: list[int]) -> None:
        """Undo the batch, and allow fewer rows than those that failed, or else turn on activation checkpointing.

        Raises a `DoesNotFitError` if neither is possible.
        """
        runner = self._runner
        step_input = self._run.step_input
        splitter = self._run.splitter
        assert splitter is not None
        start_again(runner, self._run)
        runner.memory.release()
        self._run.loader.record_shortage(runner.memory.capacity(), may_have_passed=True)
        self.has_retried = True

        is_never_split = runner.options.split == "never"
        was_whole = len(failed_rows) == step_input.total_rows
        if len(failed_rows) > (1 if was_whole else splitter.group) and not is_never_split:
            splitter.shrink(step_input.batch, failed_rows, next(self._shrink_factors, _LATER_SHRINK_FACTOR))
            if step_input.is_training:
                self._planner.replan_after_oom(splitter, step_input.batch)
            else:
                self._planner.limit_evaluation(splitter)
        elif not turn_on_activation_checkpointing(runner, self._run):
            if is_never_split:
                raise DoesNotFitError(
                    'The batch does not fit in memory, and split="never" keeps it whole. Leave that out.'
                )
            if len(failed_rows) > 1:
                raise DoesNotFitError("One BatchNorm group does not fit in memory. Lower batch_norm_group.")
            raise Probe(runner, step_input, step_input.batch.subset(failed_rows)).does_not_fit_error()
