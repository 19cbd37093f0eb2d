"""Undoes a batch that could not be finished, and makes room for one that has run out of memory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from isobatch import dependence
from isobatch.dependence import ModeRejected
from isobatch.engine.batch_run import BatchRun
from isobatch.engine.planner import Planner
from isobatch.engine.probe import Probe
from isobatch.errors import DoesNotFitError, UsageError
from isobatch.memory import is_out_of_memory
from isobatch.step.activation_checkpointing import can_recompute
from isobatch.step.runner import StepRunner

log = logging.getLogger("isobatch")

_FIRST_SHRINK_FACTORS = (0.85, 0.7)
"""The share of a failed micro-batch's rows to try next. Most failures are near misses, so these are close to 1."""
_LATER_SHRINK_FACTOR = 0.5


def start_again(runner: StepRunner, run: BatchRun) -> None:
    """Undo what has been done of a batch. A backward pass that fails leaves the gradients half added."""
    if lost := run.snapshot.lost_tensors():
        raise UsageError(
            f"The step has begun to change {lost[0]} in place, in a batch that must be run again, and there is no copy "
            "to put back. Resume from the last checkpoint with more memory, or move the change to "
            f"{runner.runtime.advice.between_updates}."
        )
    if run.step_input.is_training:
        runner.clear_gradients()
    if run.noise_meter is not None:
        run.noise_meter.discard_update()
    run.snapshot.restore()


@contextmanager
def rejecting_errors(is_altered: bool) -> Iterator[None]:
    """If the block runs the step otherwise than as it was written, have an error in it reject that way of running it.

    If the module itself is at fault, it fails again in the last way, which alters nothing.
    """
    try:
        yield
    except (UsageError, DoesNotFitError, ModeRejected):
        raise
    except Exception as error:
        if not is_altered or is_out_of_memory(error):
            raise
        log.debug("The step raised an error.", exc_info=True)
        raise ModeRejected(dependence.fails_on_part(error)) from None


class OomRetry:
    """Shrinks one batch's micro-batches after each out-of-memory error. The splitter and the plan keep the new size."""

    def __init__(self, runner: StepRunner, planner: Planner, run: BatchRun) -> None:
        self._runner = runner
        self._planner = planner
        self._run = run
        self._shrink_factors = iter(() if run.is_audit else _FIRST_SHRINK_FACTORS)

    def make_room(self, failed_rows: list[int]) -> None:
        """Undo the batch, and run the probe, allow fewer rows than those that failed, or recompute activations.

        Raises `ModeRejected` if none of those is possible.
        """
        runner = self._runner
        run = self._run
        step_input = run.step_input
        splitter = run.splitter
        assert splitter is not None
        start_again(runner, run)
        runner.memory.release()
        if not run.is_audit and self._planner.probe_once(run.loader, step_input):
            return
        run.record_shortage(runner)

        was_whole = len(failed_rows) == step_input.total_rows
        if len(failed_rows) > (1 if was_whole else splitter.group) and runner.options.split != "never":
            splitter.shrink(step_input.batch, failed_rows, next(self._shrink_factors, _LATER_SHRINK_FACTOR))
            if not step_input.is_training:
                self._planner.limit_evaluation(splitter)
            elif not run.is_audit:
                self._planner.replan_after_oom(splitter, step_input.batch)
        elif step_input.is_training and not run.loader.recomputes and can_recompute(runner.module):
            run.loader.recomputes = True
            if not run.is_audit:
                log.info("Memory ran out, so activation checkpointing is on. It costs time, not accuracy.")
        elif run.is_audit or runner.options.split == "never":
            raise ModeRejected
        elif len(failed_rows) > 1:
            raise ModeRejected(shortage="One BatchNorm group does not fit in memory. Lower batch_norm_group.")
        else:
            probe = Probe(runner, run.part_input, step_input.batch.subset(failed_rows))
            raise ModeRejected(shortage=probe.explain_shortage())
