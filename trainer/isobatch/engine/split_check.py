"""Running the same rows at two splits and comparing the gradients, and what is logged.

Logged values that depend on the split: those merged as a mean, though they are not one.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from isobatch.batches.splitter import BatchSplitter, Cuts
from isobatch.engine.split_diagnosis import BATCH_NORM, RepeatablePasses, SplitDependence, diagnose, distance, in_two
from isobatch.errors import SplitWarning
from isobatch.memory import is_out_of_memory
from isobatch.step import logs
from isobatch.step.runner import MicroBatchResult, StepInput, StepRunner
from isobatch.step.snapshot import preserve_state

_NEGLIGIBLE = 1e-6
_SPOT_ROWS = 8
_SPARE_HALVINGS = 3
"""Of an fp16 loss scale that only just serves one split, so that other splits do not overflow."""


def is_averaged(name: str, parts: Sequence[MicroBatchResult]) -> bool:
    return any(entry.name == name and logs.is_averaged(entry) for part in parts for entry in part.entries)


def differing(
    coarse: Sequence[MicroBatchResult], fine: Sequence[MicroBatchResult], tolerance: float
) -> tuple[str, ...]:
    """`tolerance` is a gradient's, which gathers much more rounding than one number does."""
    other = _means(fine)
    return tuple(
        name
        for name, value in _means(coarse).items()
        if math.isfinite(value)
        and not math.isclose(value, other.get(name, value), rel_tol=tolerance / 10, abs_tol=_NEGLIGIBLE)
    )


def explain_differing_logs(names: Sequence[str]) -> str:
    return (
        f"What is logged as {', '.join(names)} depends on how the batch is split, and so on the machine: it is "
        "averaged over micro-batches, but is not a mean over their targets. Log a count with reduce_fx='sum', a mean "
        "over something else with batch_size=, and a function of a mean, such as RMSE or perplexity, as a torchmetric."
    )


def _means(parts: Sequence[MicroBatchResult]) -> dict[str, float]:
    return logs.means([entry for part in parts for entry in part.entries])


@dataclass(frozen=True)
class SplitCheckResult:
    split_invariant: bool
    gradient_difference: float | None
    """|coarse - fine| / |coarse| over all parameters; None if the finer split could not be run at all."""
    tolerance: float
    splits: tuple[list[int], list[int]]
    """The rows in each micro-batch, at the two splits."""
    layer: str | None = None
    cause: str | None = None
    fix: str | None = None
    logged: tuple[str, ...] = ()
    """The names of logged values that differ, although the gradients agree."""

    def __str__(self) -> str:
        coarse, fine = (" + ".join(map(str, rows)) for rows in self.splits)
        found = (
            "cannot be compared" if self.gradient_difference is None else f"differ by {self.gradient_difference:.1e}"
        )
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


def spot_check(
    runner: StepRunner, work: StepInput, cutter: BatchSplitter, lower_scale: Callable[[], bool]
) -> SplitCheckResult | None:
    """Compare a few rows run together with the same rows in two parts, and warn if they differ.

    None if no two rows may run together.
    """
    small = _few_of(work, max(cutter.split(work.batch), key=len))
    try:
        verdict = compare_splits(runner, small, [small.rows], lower_scale)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None
    if verdict is not None and not verdict.split_invariant:
        warnings.warn(str(verdict), SplitWarning, stacklevel=1)
    return verdict


def spot_check_logs(runner: StepRunner, work: StepInput, together: list[int]) -> tuple[str, ...]:
    """For a step with no gradient: the logged values that differ when some of the rows `together` are run apart."""
    small = _few_of(work, together)
    try:
        with preserve_state(runner.module) as snapshot:
            trials = RepeatablePasses(runner, small, snapshot)
            return differing(trials.run([small.rows]), trials.run(in_two(small.rows)), _tolerance(runner))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return ()


def _few_of(work: StepInput, together: list[int]) -> StepInput:
    rows = together[:: max(1, len(together) // _SPOT_ROWS)][:_SPOT_ROWS]
    return work.only(work.batch.like(work.batch.take(rows)))


def compare_splits(
    runner: StepRunner, work: StepInput, coarse: Cuts, lower_scale: Callable[[], bool]
) -> SplitCheckResult | None:
    """Compare `coarse` with a finer split. None if there is none, or no loss scale gives a finite gradient."""
    fine = [half for rows in coarse for half in in_two(rows)]
    if fine == coarse:
        return None
    splits, tolerance = ([len(rows) for rows in coarse], [len(rows) for rows in fine]), _tolerance(runner)

    def failed(difference: float | None, layer: str | None, cause: SplitDependence) -> SplitCheckResult:
        return SplitCheckResult(False, difference, tolerance, splits, layer, cause.name, cause.fix)

    with preserve_state(runner.module) as snapshot:
        trials = RepeatablePasses(runner, work, snapshot)
        while not _finite(reference := trials.gradient(coarse)):
            if not lower_scale():
                return None
        if sum(lower_scale() for _ in range(_SPARE_HALVINGS)):
            reference = trials.gradient(coarse)
        coarse_parts = trials.parts
        try:
            difference = distance(reference, trials.gradient(fine))
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            layers = (
                n for n, m in runner.module.named_modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)
            )
            return failed(None, next(layers, None), BATCH_NORM)
        if difference <= tolerance:
            names = differing(coarse_parts, trials.parts, tolerance)
            return SplitCheckResult(True, difference, tolerance, splits, logged=names)
        return failed(difference, *diagnose(trials, coarse, tolerance))


def _finite(gradient: dict[int, torch.Tensor]) -> bool:
    return all(bool(values.isfinite().all()) for values in gradient.values())


def _tolerance(runner: StepRunner) -> float:
    """Well above the rounding of the arithmetic in use, and below what a real dependence gives."""
    if "16" in str(runner.module.trainer.precision):
        return 5e-2
    kinds = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)  # type: ignore[attr-defined]
    uses_tf32 = runner.module.device.type == "cuda" and any(kind.fp32_precision == "tf32" for kind in kinds)
    return 1e-2 if uses_tf32 else 2e-4


compare = compare_splits  # OLD NAME
