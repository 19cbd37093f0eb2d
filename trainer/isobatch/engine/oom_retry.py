"""Running a rank's micro-batches, and running them again cut finer when memory runs out."""

import logging

from isobatch.activation_checkpointing import can_recompute
from isobatch.batches.splitter import BatchSplitter
from isobatch.engine.noise_scale import NoiseMeter
from isobatch.engine.probe import Probe
from isobatch.memory import is_out_of_memory
from isobatch.step.runner import MicroBatchResult, StepInput, StepRunner
from isobatch.step.snapshot import Snapshot

log = logging.getLogger("isobatch")

_FIRST_SHRINKS = (0.85, 0.7)
"""Most failures are near misses. After these, each one halves the micro-batch."""


def run_until_it_fits(
    runner: StepRunner, work: StepInput, cutter: BatchSplitter, before: Snapshot, shared: bool, noise: NoiseMeter | None
) -> tuple[list[MicroBatchResult], bool]:
    """The parts of a complete pass, and whether it took more than one try.

    A failed backward leaves gradients half added, so each try starts from `before` and from the first row.
    """
    shrinks, failures = iter(_FIRST_SHRINKS), 0
    while True:
        cuts = cutter.split(work.batch)
        runner.metrics.begin(is_split=shared or len(cuts) > 1)
        parts: list[MicroBatchResult] = []
        try:
            for rows in cuts:
                parts.append(runner.run(work, rows))
                if noise is not None and len(parts) == 1:
                    noise.after_first(work, parts[0], runner.parameters())
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        else:
            return parts, failures > 0
        failures += 1
        failed = cuts[len(parts)]
        parts.clear()
        if work.backward is not None:
            runner.clear_gradients()
        runner.memory.release()
        before.restore()
        if len(failed) > 1:
            cutter.shrink(work.batch, failed, next(shrinks, 0.5))
        elif work.backward is not None and not runner.recompute and can_recompute(runner.module):
            log.info("One example ran out of memory, so activation checkpointing is on. It costs time, not accuracy.")
            runner.recompute = True
        else:
            raise Probe(runner, work, work.batch.like(work.batch.take(failed))).refusal()
