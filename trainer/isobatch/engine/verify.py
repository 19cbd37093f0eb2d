"""Compares one update at two splits, for `Trainer.verify`."""

import math
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import Tensor

from isobatch import precision
from isobatch.batches.splitter import BatchSplitter
from isobatch.dependence import GRADIENT_DIFFERS, Dependence, ModeRejected
from isobatch.engine.batch_run import BatchResult, BatchRun
from isobatch.engine.engine import Engine
from isobatch.engine.gradients import copy_gradients, relative_distance
from isobatch.engine.oom_retry import OomRetry
from isobatch.engine.step_mode import StepMode
from isobatch.errors import SplitWarning
from isobatch.step import logs
from isobatch.step.values import Tolerance


@dataclass(frozen=True)
class SplitCheckResult:
    """Says whether the gradient depends on the split, and if so why. Printing it gives an explanation.

    The fields' names are keys in the output of `sweep verify --json`.
    """

    split_invariant: bool
    """Whether the gradients at the two splits agree to within `tolerance`."""
    gradient_difference: float | None
    """|coarse - fine| / |coarse| over all parameters. None if the finer split could not be run at all."""
    tolerance: float
    splits: tuple[list[int], list[int]]
    """The number of rows in each micro-batch, at the coarse split and at the fine one."""
    layer: str | None = None
    """The layer that is the cause, if one is known to be."""
    cause: str | None = None
    fix: str | None = None
    logged: tuple[str, ...] = ()
    """The names of the logged values that differ, although the gradients agree."""
    mode: str = ""
    """How the batch was cut at the fine split: `step` or `layers`."""

    def __str__(self) -> str:
        coarse, fine = (" + ".join(map(str, row_counts)) for row_counts in self.splits)
        found = "cannot be compared"
        if self.gradient_difference is not None:
            found = f"differ by {self.gradient_difference:.1e}"
        summary = (
            f"Gradients at splits of {coarse} and {fine} rows, by {self.mode}, {found} "
            f"(relative; rounding is under {self.tolerance:g})."
        )
        if self.logged:
            names = ", ".join(self.logged)
            return f"The weights do not depend on the split, but what is logged as {names} does. {summary}"
        if self.split_invariant:
            return f"The result does not depend on the split. {summary}"
        reason = Dependence(self.cause or "", self.fix or "", self.layer)
        return f"The result depends on how the batch is split, and so on the machine. {summary} {reason}"


def verify(engine: Engine, run: BatchRun) -> SplitCheckResult | None:
    """Run a batch as planned and in micro-batches of half the size, and compare. Nothing is changed.

    Returns None if the plan runs one row at a time, or if no loss scale gives a finite gradient.
    """
    batch = run.step_input.batch
    assert run.splitter is not None
    coarse_split = run.splitter.split(batch)
    largest = max(map(len, coarse_split))
    if largest == 1:
        return None
    # The halves are unequal where that is possible, since equal ones would hide a wrong weighting.
    fine_splitter = BatchSplitter(largest - max(1, largest * 3 // 8), group=run.splitter.group, counts_rows=True)
    splits = ([len(rows) for rows in coarse_split], [len(rows) for rows in fine_splitter.split(batch)])
    tolerance = Tolerance.of(engine.runner.module)

    with (
        warnings.catch_warnings(),
        precision.without_tf32(),
        engine.guard.preserve_loss_scale(),
        engine.runner.leaving_no_trace(),
    ):
        warnings.simplefilter("ignore", SplitWarning)
        coarse_gradient, coarse = _run_batch(engine, run)
        while not all(values.isfinite().all() for values in coarse_gradient.values()):
            if not engine.guard.lower_scale():
                return None
            coarse_gradient, coarse = _run_batch(engine, run)
        fine_run = replace(run, splitter=fine_splitter)
        fine_gradient, fine = _run_batch(engine, fine_run)
        difference = relative_distance(coarse_gradient, fine_gradient)
        if difference > tolerance.gradient and not engine.modes.training_dependence:
            with suppress(Exception):  # The step may cast to 32 bits itself, or not fit.
                difference = _difference_in_float64(engine, run, fine_run)
        if math.isfinite(difference) and difference <= tolerance.gradient and not engine.modes.training_dependence:
            coarse_logs, fine_logs = (logs.merged_values(result.log_calls) for result in (coarse, fine))
            names = [name for name, value in coarse_logs.items() if not tolerance.same(value, fine_logs.get(name))]
            return SplitCheckResult(True, difference, tolerance.gradient, splits, logged=tuple(names), mode=fine.mode)
        found = engine.modes.training_dependence or _find_dependence(engine, fine_run)
    return SplitCheckResult(
        False, difference, tolerance.gradient, splits, found.layer, found.cause, found.fix, mode=fine.mode
    )


def _run_batch(engine: Engine, run: BatchRun) -> tuple[dict[int, Tensor], BatchResult]:
    run.snapshot.restore()
    engine.runner.clear_gradients()
    result = engine.modes.run(run)
    return copy_gradients(engine.runner.parameters()), result


def _difference_in_float64(engine: Engine, coarse: BatchRun, fine: BatchRun) -> float:
    """Compare the two splits again where rounding no longer flips a ReLU or a maximum in one of them."""
    coarse.snapshot.restore()
    with precision.in_float64(engine.runner.module):
        step_input = coarse.step_input.in_float64()
        snapshot = engine.runner.take_snapshot()
        coarse_gradient, _ = _run_batch(engine, replace(coarse, step_input=step_input, snapshot=snapshot))
        fine_gradient, _ = _run_batch(engine, replace(fine, step_input=step_input, snapshot=snapshot))
    return relative_distance(coarse_gradient, fine_gradient)


def _find_dependence(engine: Engine, run: BatchRun) -> Dependence:
    """Run the check that naming a mode has skipped."""
    retry = OomRetry(engine.runner, engine.planner, run)
    try:
        StepMode(engine.runner, engine.ranks, engine.guard, run, retry, is_forced=False).check_first_part()
    except ModeRejected as rejection:
        return rejection.dependence or GRADIENT_DIFFERS
    return GRADIENT_DIFFERS
