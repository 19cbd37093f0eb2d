"""Running the same rows at two splits and comparing the gradients, and what is logged."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from isobatch.batches.cutter import Cuts, Cutter
from isobatch.errors import SplitWarning
from isobatch.invariance import logged
from isobatch.invariance.causes import BATCH_NORM, Cause, diagnose
from isobatch.invariance.trials import Trials, distance, in_two
from isobatch.memory.base import is_out_of_memory
from isobatch.step.runner import Runner, Work
from isobatch.step.snapshot import unseen

_SPOT_ROWS = 8
_SPARE_HALVINGS = 3
"""Of an fp16 loss scale that only just serves one split, so that other splits do not overflow."""


@dataclass(frozen=True)
class Verdict:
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
            return f"The weights do not depend on the split. {summary} {logged.explain(self.logged)}"
        if self.split_invariant:
            return f"The result does not depend on the split. {summary}"
        where = f"The first layer whose output differs is {self.layer}." if self.layer else "No layer's output differs."
        return (
            f"The result depends on how the batch is split, and so on the machine. {summary} {where} "
            f"Likely cause: {self.cause}. Fix: {self.fix}"
        )


def spot_check(runner: Runner, work: Work, cutter: Cutter, lower_scale: Callable[[], bool]) -> Verdict | None:
    """Compare a few rows run together with the same rows in two parts, and warn if they differ.

    None if no two rows may run together.
    """
    small = _few_of(work, max(cutter.cut(work.batch), key=len))
    try:
        verdict = compare(runner, small, [small.rows], lower_scale)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None
    if verdict is not None and not verdict.split_invariant:
        warnings.warn(str(verdict), SplitWarning, stacklevel=1)
    return verdict


def spot_check_logs(runner: Runner, work: Work, together: list[int]) -> tuple[str, ...]:
    """For a step with no gradient: the logged values that differ when some of the rows `together` are run apart."""
    small = _few_of(work, together)
    try:
        with unseen(runner.module) as snapshot:
            trials = Trials(runner, small, snapshot)
            return logged.differing(trials.run([small.rows]), trials.run(in_two(small.rows)), _tolerance(runner))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return ()


def _few_of(work: Work, together: list[int]) -> Work:
    rows = together[:: max(1, len(together) // _SPOT_ROWS)][:_SPOT_ROWS]
    return work.only(work.batch.like(work.batch.take(rows)))


def compare(runner: Runner, work: Work, coarse: Cuts, lower_scale: Callable[[], bool]) -> Verdict | None:
    """Compare `coarse` with a finer split. None if there is none, or no loss scale gives a finite gradient."""
    fine = [half for rows in coarse for half in in_two(rows)]
    if fine == coarse:
        return None
    splits, tolerance = ([len(rows) for rows in coarse], [len(rows) for rows in fine]), _tolerance(runner)

    def failed(difference: float | None, layer: str | None, cause: Cause) -> Verdict:
        return Verdict(False, difference, tolerance, splits, layer, cause.name, cause.fix)

    with unseen(runner.module) as snapshot:
        trials = Trials(runner, work, snapshot)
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
            names = logged.differing(coarse_parts, trials.parts, tolerance)
            return Verdict(True, difference, tolerance, splits, logged=names)
        return failed(difference, *diagnose(trials, coarse, tolerance))


def _finite(gradient: dict[int, torch.Tensor]) -> bool:
    return all(bool(values.isfinite().all()) for values in gradient.values())


def _tolerance(runner: Runner) -> float:
    """Well above the rounding of the arithmetic in use, and below what a real dependence gives."""
    if "16" in str(runner.module.trainer.precision):
        return 5e-2
    kinds = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)  # type: ignore[attr-defined]
    uses_tf32 = runner.module.device.type == "cuda" and any(kind.fp32_precision == "tf32" for kind in kinds)
    return 1e-2 if uses_tf32 else 2e-4
