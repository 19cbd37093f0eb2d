"""Compares one update at two splits, for `Trainer.verify`."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace

from isobatch import precision
from isobatch.batches.splitter import BatchSplitter
from isobatch.dependence import GRADIENT_DIFFERS, Dependence, ModeRejected
from isobatch.engine.audit import widened
from isobatch.engine.batch_run import BatchRun
from isobatch.engine.comparison import Comparison, Outcome
from isobatch.engine.engine import Engine
from isobatch.engine.oom_retry import start_again
from isobatch.engine.ways import Ways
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
    """The gradients' relative difference, |coarse - fine| / |coarse|, or None if the finer split could not run."""
    tolerance: float
    splits: tuple[list[int], list[int]]
    """The number of rows in each micro-batch, at the coarse split and at the fine one."""
    layer: str | None = None
    """The layer that makes the result depend on the split, if one is known to."""
    cause: str | None = None
    fix: str | None = None
    logged: tuple[str, ...] = ()
    """The names of the logged values that differ, although the gradients agree."""
    mode: str = ""
    """How the batch was cut at the fine split: `step`, `layers` or `offload`."""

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
    fine_run = replace(run, splitter=fine_splitter)
    tolerance = Tolerance.of(engine.runner.bits).gradient
    exactness = engine.modes.exactness
    engine.runner.options.require_exact = False  # What would be refused is to be measured and explained.

    with (
        warnings.catch_warnings(),
        precision.without_tf32(),
        engine.guard.preserve_loss_scale(),
        engine.runner.leaving_no_trace(),
    ):
        warnings.simplefilter("ignore", SplitWarning)
        coarse, _ = _run_batch(engine, run)
        while not coarse.is_finite():
            if not engine.guard.lower_scale():
                return None
            coarse, _ = _run_batch(engine, run)
        fine, mode = _run_batch(engine, fine_run)
        comparison = Comparison.of(coarse, fine)
        if comparison.gradient_error > tolerance and not exactness.training_dependence:
            with suppress(Exception):  # The step may cast to 32 bits itself, or not fit.
                comparison = _compare_in_64_bits(engine, run, fine_run)
        difference = comparison.gradient_error
        if difference <= tolerance and not exactness.training_dependence:
            logged = tuple(name for kind, name in comparison.differing(tolerance) if kind == "log")
            return SplitCheckResult(True, difference, tolerance, splits, logged=logged, mode=mode)
        found = exactness.training_dependence or _find_dependence(engine, fine_run)
    fix = found.fix_for(engine.runner.runtime.advice)
    return SplitCheckResult(False, difference, tolerance, splits, found.layer, found.cause, fix, mode=mode)


def _run_batch(engine: Engine, run: BatchRun) -> tuple[Outcome, str]:
    """Return the gradients and the logged values of a run, and its mode."""
    start_again(engine.runner, run)
    result = engine.modes.run(run)
    outcome = Outcome()
    for index, parameter in enumerate(engine.runner.parameters()):
        outcome.add("gradient", str(index), parameter.grad)
    for name, value in logs.merged_values(result.log_calls).items():
        outcome.add("log", name, value)
    return outcome.on_host(), result.mode


def _compare_in_64_bits(engine: Engine, *runs: BatchRun) -> Comparison:
    """Compare the two splits again where rounding no longer flips a ReLU or a maximum in one of them."""
    start_again(engine.runner, runs[0])
    with widened(engine.runner, runs[0], 64) as wide:
        coarse, fine = (_run_batch(engine, replace(wide, splitter=run.splitter))[0] for run in runs)
    return Comparison.of(coarse, fine)


def _find_dependence(engine: Engine, run: BatchRun) -> Dependence:
    """Run the check whose verdict naming a mode has set aside."""
    run.loader.step_profile.is_checked = False
    try:
        Ways(engine.runner, engine.planner).check_step(run)
    except ModeRejected as rejection:
        return rejection.dependence or GRADIENT_DIFFERS
    return GRADIENT_DIFFERS
