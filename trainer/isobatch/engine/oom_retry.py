"""Runs a rank's micro-batches, and runs the batch again in smaller ones when memory runs out."""

import logging

from isobatch.activation_checkpointing import can_recompute
from isobatch.batches.splitter import BatchSplitter, Split
from isobatch.engine.noise_scale import NoiseMeter
from isobatch.engine.planner import Planner
from isobatch.engine.probe import Probe
from isobatch.memory import is_out_of_memory
from isobatch.step.runner import MicroBatchResult, StepInput, StepRunner
from isobatch.step.snapshot import Snapshot

log = logging.getLogger("isobatch")

_FIRST_SHRINK_FACTORS = (0.85, 0.7)
"""The share of a failed micro-batch's rows to try next. Most failures are near misses, so these are close to 1."""
_LATER_SHRINK_FACTOR = 0.5


def run_with_oom_retry(
    runner: StepRunner,
    planner: Planner,
    splitter: BatchSplitter,
    step_input: StepInput,
    snapshot: Snapshot,
    noise_meter: NoiseMeter | None,
) -> list[MicroBatchResult]:
    """Run all of this rank's rows, and return the result of each micro-batch.

    A backward pass that fails leaves the gradients half added. So after an out-of-memory error, the module is restored
    from `snapshot` and the batch starts again from its first row. The splitter and the plan keep the smaller size.
    If a single row fails, activation checkpointing is turned on. Raises a `DoesNotFitError` if that is not enough.
    """
    shrink_factors = iter(_FIRST_SHRINK_FACTORS)
    is_retry = False
    while True:
        split = splitter.split(step_input.batch)
        runner.metrics.start_batch(is_split=planner.world_size > 1 or len(split) > 1)
        results = _run_until_out_of_memory(runner, step_input, split, noise_meter)
        if len(results) == len(split):
            break

        failed_rows = split[len(results)]
        results.clear()  # Free their tensors before the memory is released.
        if step_input.is_training:
            runner.clear_gradients()
        runner.memory.release()
        snapshot.restore()
        if len(failed_rows) > 1:
            splitter.shrink(step_input.batch, failed_rows, next(shrink_factors, _LATER_SHRINK_FACTOR))
        elif step_input.is_training and not runner.activation_checkpointing and can_recompute(runner.module):
            log.info("One example ran out of memory, so activation checkpointing is on. It costs time, not accuracy.")
            runner.activation_checkpointing = True
        else:
            raise Probe(runner, step_input, step_input.batch.subset(failed_rows)).does_not_fit_error()
        is_retry = True

    if is_retry and step_input.is_training:
        planner.replan_after_oom(splitter, step_input.batch)
        log.info("Ran out of memory, and ran the same batch again in %d micro-batches.", len(results))
    return results


def _run_until_out_of_memory(
    runner: StepRunner, step_input: StepInput, split: Split, noise_meter: NoiseMeter | None
) -> list[MicroBatchResult]:
    """Return the results of the micro-batches that ran before memory ran out, which is all of them if it did not.

    The error is not passed on, because its traceback keeps the failed pass's tensors alive.
    """
    results = []
    try:
        for rows in split:
            results.append(runner.run(step_input, rows))
            if noise_meter is not None and len(results) == 1:
                noise_meter.record_first_micro_batch(step_input.target_share(results[0].targets), runner.parameters())
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    return results
