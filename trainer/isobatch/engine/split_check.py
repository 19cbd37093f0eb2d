"""Checks that a module's result does not depend on the split, by running the same rows at two splits.

It compares the gradients, and the logged values that are merged as a mean, since such a value may not really be one.
No check leaves a trace in the module or in the random number generators.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from isobatch import _compat
from isobatch.batches.splitter import BatchSplitter, Split
from isobatch.engine.repeatable_passes import Gradient, RepeatablePasses, relative_distance, split_in_two
from isobatch.engine.split_diagnosis import BATCH_NORM, diagnose
from isobatch.errors import SplitWarning
from isobatch.memory import is_out_of_memory
from isobatch.step import logs
from isobatch.step.runner import MicroBatchResult, StepInput, StepRunner
from isobatch.step.snapshot import preserve_state

_SPOT_CHECK_ROWS = 8
_LOG_ABSOLUTE_TOLERANCE = 1e-6
_SPARE_SCALE_HALVINGS = 3
"""How much further to lower an fp16 loss scale that works for one split, so that other splits do not overflow."""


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
    """The first layer whose output differs, if any."""
    cause: str | None = None
    fix: str | None = None
    logged: tuple[str, ...] = ()
    """The names of the logged values that differ, although the gradients agree."""

    def __str__(self) -> str:
        coarse, fine = (" + ".join(map(str, row_counts)) for row_counts in self.splits)
        found = "cannot be compared"
        if self.gradient_difference is not None:
            found = f"differ by {self.gradient_difference:.1e}"
        summary = (
            f"Gradients at splits of {coarse} and {fine} rows {found} (relative; rounding is under {self.tolerance:g})."
        )
        if self.logged:
            return f"The weights do not depend on the split. {summary} {explain_differing_logs(self.logged)}"
        if self.split_invariant:
            return f"The result does not depend on the split. {summary}"
        where = f"The first layer whose output differs is {self.layer}." if self.layer else "No layer's output differs."
        return (
            f"The result depends on how the batch is split, and so on the machine. {summary} {where} "
            f"Likely cause: {self.cause}. Fix: {self.fix}"
        )


def compare_splits(
    runner: StepRunner, step_input: StepInput, coarse: Split, lower_scale: Callable[[], bool]
) -> SplitCheckResult | None:
    """Compare the split `coarse` with one in which each of its micro-batches is split in two.

    `lower_scale` lowers the fp16 loss scale and returns whether it could. The caller must restore that scale.
    Returns None if every micro-batch has only one row, or if no loss scale gives a finite gradient.
    """
    fine = [half for rows in coarse for half in split_in_two(rows)]
    if fine == coarse:
        return None
    splits = ([len(rows) for rows in coarse], [len(rows) for rows in fine])
    tolerance = _gradient_tolerance(runner)

    with preserve_state(runner.module) as snapshot:
        passes = RepeatablePasses(runner, step_input, snapshot)
        coarse_gradient = _finite_gradient(passes, coarse, lower_scale)
        if coarse_gradient is None:
            return None
        coarse_results = passes.latest_results
        try:
            difference = relative_distance(coarse_gradient, passes.gradient(fine))
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):  # This is how BatchNorm refuses a single row.
                raise
            layer = _first_batch_norm(runner.module)
            return SplitCheckResult(False, None, tolerance, splits, layer, BATCH_NORM.cause, BATCH_NORM.fix)
        if difference <= tolerance:
            names = _differing_logs(coarse_results, passes.latest_results, tolerance)
            return SplitCheckResult(True, difference, tolerance, splits, logged=names)
        layer, dependence = diagnose(passes, coarse, tolerance)
        return SplitCheckResult(False, difference, tolerance, splits, layer, dependence.cause, dependence.fix)


def spot_check(
    runner: StepRunner, step_input: StepInput, splitter: BatchSplitter, lower_scale: Callable[[], bool]
) -> SplitCheckResult | None:
    """Run `compare_splits` on a few rows of a training batch, and issue a `SplitWarning` if the gradients differ.

    Returns None if no two rows may run together, if memory runs out, or if no loss scale gives a finite gradient.
    """
    largest_micro_batch = max(splitter.split(step_input.batch), key=len)
    sample = _sample_rows(step_input, largest_micro_batch)
    try:
        result = compare_splits(runner, sample, [sample.rows], lower_scale)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None
    if result is not None and not result.split_invariant:
        warnings.warn(str(result), SplitWarning, stacklevel=1)
    return result


def spot_check_logs(runner: StepRunner, step_input: StepInput, micro_batch: list[int]) -> tuple[str, ...]:
    """Return the logged names whose values change when a few rows of `micro_batch` are run in two parts.

    This is the check for an evaluation step, which has no gradient. Returns no names if memory runs out.
    """
    sample = _sample_rows(step_input, micro_batch)
    try:
        with preserve_state(runner.module) as snapshot:
            passes = RepeatablePasses(runner, sample, snapshot)
            coarse_results = passes.run([sample.rows])
            fine_results = passes.run(split_in_two(sample.rows))
            return _differing_logs(coarse_results, fine_results, _gradient_tolerance(runner))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return ()


def is_logged_as_mean(name: str, results: Sequence[MicroBatchResult]) -> bool:
    """Return whether any micro-batch logged `name` as a plain number that is merged as a mean."""
    return any(call.name == name and call.is_averaged for call in _log_calls(results))


def explain_differing_logs(names: Sequence[str]) -> str:
    """Return the message that says why these logged values depend on the split, and how to log them instead."""
    return (
        f"What is logged as {', '.join(names)} depends on how the batch is split, and so on the machine: it is "
        "averaged over micro-batches, but is not a mean over their targets. Log a count with reduce_fx='sum', a mean "
        "over something else with batch_size=, and a function of a mean, such as RMSE or perplexity, as a torchmetric."
    )


def _sample_rows(step_input: StepInput, rows: list[int]) -> StepInput:
    """Return the same step on a few evenly spaced ones of `rows`."""
    stride = max(1, len(rows) // _SPOT_CHECK_ROWS)
    sampled_rows = rows[::stride][:_SPOT_CHECK_ROWS]
    return step_input.with_batch(step_input.batch.subset(sampled_rows))


def _finite_gradient(passes: RepeatablePasses, split: Split, lower_scale: Callable[[], bool]) -> Gradient | None:
    """Return the gradient at a loss scale that is well clear of overflow, or None if no scale makes it finite."""
    gradient = passes.gradient(split)
    while not all(bool(values.isfinite().all()) for values in gradient.values()):
        if not lower_scale():
            return None
        gradient = passes.gradient(split)
    was_lowered = [lower_scale() for _ in range(_SPARE_SCALE_HALVINGS)]
    if any(was_lowered):
        gradient = passes.gradient(split)
    return gradient


def _differing_logs(
    coarse_results: Sequence[MicroBatchResult], fine_results: Sequence[MicroBatchResult], gradient_tolerance: float
) -> tuple[str, ...]:
    """Return the names of the logged means that differ between two splits of the same rows."""
    tolerance = gradient_tolerance / 10  # One number gathers much less rounding than a gradient does.
    coarse_means = logs.merged_means(_log_calls(coarse_results))
    fine_means = logs.merged_means(_log_calls(fine_results))
    names = []
    for name, coarse_mean in coarse_means.items():
        if name not in fine_means or not math.isfinite(coarse_mean):
            continue
        if not math.isclose(coarse_mean, fine_means[name], rel_tol=tolerance, abs_tol=_LOG_ABSOLUTE_TOLERANCE):
            names.append(name)
    return tuple(names)


def _log_calls(results: Sequence[MicroBatchResult]) -> list[logs.LogCall]:
    return [call for result in results for call in result.log_calls]


def _first_batch_norm(module: torch.nn.Module) -> str | None:
    for name, layer in module.named_modules():
        if _compat.is_batch_norm(layer):
            return str(name)
    return None


def _gradient_tolerance(runner: StepRunner) -> float:
    """Return a relative difference that is well above the precision's rounding, and below a real dependence."""
    if "16" in str(runner.module.trainer.precision):
        return 5e-2
    backends = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)  # type: ignore[attr-defined]
    uses_tf32 = runner.module.device.type == "cuda" and any(backend.fp32_precision == "tf32" for backend in backends)
    return 1e-2 if uses_tf32 else 2e-4
