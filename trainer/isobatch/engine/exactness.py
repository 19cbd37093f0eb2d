"""Keeps the record of whether a run's results were the whole batch's, and refuses those that must be and are not."""

import logging
import warnings

from isobatch import dependence
from isobatch.dependence import Dependence
from isobatch.engine.batch_run import BatchResult, BatchRun
from isobatch.engine.probe import Probe
from isobatch.engine.ways import Way
from isobatch.errors import DoesNotFitError, InexactSplitError, LateAuditError, SplitWarning
from isobatch.step.runner import StepRunner
from isobatch.units import format_bytes

log = logging.getLogger("isobatch")

_OPTIONS = (
    "There are also the options batch_norm_group=N, which saves memory if there is BatchNorm, and require_exact=False, "
    "which accepts a result that depends on the machine. In a sweep file they go under `training`."
)


class Exactness:
    """Holds what is known of one `fit`, `validate` or `test`.

    Attributes:
        training_dependence: Why the weights depend on the split, if they do.
        is_training_checked: Whether every training batch so far is known to have been exact or not.
        split_dependent_logs: The logged names whose values may depend on the split.
    """

    def __init__(self, runner: StepRunner) -> None:
        self.training_dependence: Dependence | None = None
        self.is_training_checked = True
        self.split_dependent_logs: set[str] = set()
        self._runner = runner
        self._ranks = runner.ranks
        self._options = runner.options
        self._advice = runner.runtime.advice
        self._said: set[str] = set()
        self._doubts_evaluation = False

    def accept_or_refuse(self, run: BatchRun, found: Dependence) -> None:
        """Raise `InexactSplitError` for a batch that fits only inexactly, or warn if the options allow that."""
        changes_weights = run.step_input.is_training and not found.logged
        what = "The result" if changes_weights else "What is logged"
        if self._options.require_exact and self._may_change_objective(found):
            sentences = [
                f"No exact way to run the batch of {run.step_input.total_rows} rows fits in {self._capacity()}.",
                run.loader.offload_failure,
                f"{what} would depend on how each machine splits it.",
                found.explain(self._advice),
                _OPTIONS,
            ]
            raise InexactSplitError(" ".join(filter(None, sentences)))
        if changes_weights:
            self.training_dependence = found
        self.split_dependent_logs.update(found.logged)
        reason = found.explain(self._advice)
        self._warn(f"{what} depends on how the batch is split, because no exact way fits in memory. {reason}")

    def does_not_fit_error(self, run: BatchRun) -> DoesNotFitError:
        """Return the error for a batch that cannot even be run inexactly."""
        split = self._options.split
        rejections = run.loader.rejections.values()
        if split == "never":
            return DoesNotFitError(
                'The batch does not fit in memory, and split="never" keeps it whole. Leave that out.'
            )
        if shortage := next((each.shortage for each in rejections if each.shortage), None):
            return DoesNotFitError(shortage)
        found: Dependence | None = next((each.dependence for each in rejections if each.dependence), None)
        if found is None and run.loader.has_unfit_row:
            return DoesNotFitError(Probe(self._runner, run.part_input, run.step_input.batch).explain_shortage())
        remedy = "Use a device with more memory, or a smaller batch."
        if split != "auto":
            remedy = f'{remedy} Leave out split="{split}" to have the other modes tried.'
        elif run.step_input.batch.why_unsplittable:
            remedy = f"{remedy} {run.step_input.batch.why_unsplittable}"
        remedy = f"{run.loader.offload_failure} {remedy}".lstrip()
        if found is not None:
            return InexactSplitError(f"No exact way to run the batch is left, because {found.cause}. {remedy}")
        step = "training" if run.step_input.is_training else "evaluation"
        tried = "in any mode" if split == "auto" else f'with split="{split}"'
        return DoesNotFitError(f"The {step} step does not fit in memory ({self._capacity()}) {tried}. {remedy}")

    def go_back_if_possible(self, mode: str, run: BatchRun, found: Dependence) -> None:
        """Raise `LateAuditError` if a mode has failed after unaudited updates, and the caller can take those back."""
        can_go_back = self._options.failed_modes is not None and run.step_input.is_training
        if can_go_back and run.loader.audits.unaudited_since is not None and self._may_change_objective(found):
            raise self._late_audit_error(mode, run, found)

    def record_late_failure(self, mode: str, run: BatchRun, found: Dependence) -> None:
        """Act on a failed audit if batches before it were cut in the same way, and were not audited.

        That raises `LateAuditError`, unless the options allow an inexact result or the objective is not affected.
        """
        if run.loader.audits.unaudited_since is None:
            return
        self.go_back_if_possible(mode, run, found)
        if self._options.require_exact and self._may_change_objective(found):
            raise self._late_audit_error(mode, run, found)

        self.split_dependent_logs.update(found.logged)
        if not found.logged and run.step_input.is_training:
            self.training_dependence = found
        elif not found.logged:
            self._doubts_evaluation = True
        self._warn(f"{_late_failure_text(run, found)} Later ones are exact. {_late_failure_remedy(mode)}")
        run.loader.audits.unaudited_since = None

    def has_failed_earlier(self, mode: str, run: BatchRun) -> bool:
        """Return whether an audit has ruled out that mode for this kind of step, before the run was taken back."""
        return _failed_mode_name(mode, run) in (self._options.failed_modes or ())

    def record(self, way: Way, run: BatchRun, result: BatchResult) -> None:
        """Record what a batch that has run says of the run's exactness."""
        loader = run.loader
        is_cut = way not in (Way.WHOLE, Way.OFFLOAD) and run.step_input.total_rows > 0
        if not run.step_input.is_training:
            if (is_cut and loader.is_inexact) or self._doubts_evaluation:
                self.split_dependent_logs.update(call.name for call in result.log_calls)
                self.split_dependent_logs.update(filter(None, [self._options.objective_name]))
            return
        if not is_cut:
            return

        if way.splits_layers:
            has_drawn = loader.layer_splitter is not None and loader.layer_splitter.has_drawn
        else:
            has_drawn = any(loader.step_profile.draw_axes.values())
        if self._options.split == "step":
            self.is_training_checked = False
        if has_drawn and self._runner.randomness == "native" and self.training_dependence is None:
            self.training_dependence = dependence.NATIVE_RANDOMNESS
            reason = dependence.NATIVE_RANDOMNESS.explain(self._advice)
            self.say_once(f"The result depends on how the batch is split. {reason}")
        if self._runner.has_fused_draws and self._runner.randomness == "keyed":
            self.is_training_checked = False
            self.say_once(
                "Fused attention and cuDNN's RNNs draw their own dropout, which at another split is the same only in "
                'distribution. randomness="exact" keys those too, and is slower.'
            )

    def say_once(self, line: str) -> None:
        """Log a line on rank 0, unless it has been logged before."""
        if line not in self._said and self._ranks.rank == 0:
            self._said.add(line)
            log.info("%s", line)

    def _late_audit_error(self, mode: str, run: BatchRun, found: Dependence) -> LateAuditError:
        sentences = [
            _late_failure_text(run, found),
            _late_failure_remedy(mode),
            "Or set require_exact=False, which goes on and accepts a result that depends on the machine.",
            "In a sweep file these go under `training`.",
        ]
        # Checkpoints do not record which evaluations were audited, and any of them may have steered the training.
        audited_updates = (run.loader.audits.unaudited_since or 0) if run.step_input.is_training else 0
        failed_modes = (*(self._options.failed_modes or ()), _failed_mode_name(mode, run))
        return LateAuditError(" ".join(sentences), audited_updates, failed_modes, found.cause)

    def _capacity(self) -> str:
        return format_bytes(self._runner.memory.capacity())

    def _may_change_objective(self, found: Dependence) -> bool:
        objective = self._options.objective_name
        if objective is None or not found.logged:
            return True
        # Lightning adds these endings, and a torchmetric's state does not say under which name it is logged.
        names = {objective, objective.removesuffix("_epoch"), objective.removesuffix("_step")}
        metrics = self._runner.metrics
        return any(name in names or metrics.owns(name) for name in found.logged)

    def _warn(self, message: str) -> None:
        if self._ranks.rank == 0:
            warnings.warn(message, SplitWarning, stacklevel=1)


def _failed_mode_name(mode: str, run: BatchRun) -> str:
    """Name a mode for `failed_modes`. One that is wrong in evaluation may still be right in training."""
    return mode if run.step_input.is_training else f"{mode} in evaluation"


def _late_failure_text(run: BatchRun, found: Dependence) -> str:
    if not run.step_input.is_training:
        return f"A batch of an evaluation failed its audit, and earlier ones had none: {found.cause}."
    first = (run.loader.audits.unaudited_since or 0) + 1
    return f"Update {run.step.update + 1} failed its audit, and those from {first} on had none: {found.cause}."


def _late_failure_remedy(mode: str) -> str:
    options = 'split="layers"' if mode == "step" else 'split="offload" and no max_micro_batch'
    return f"For an exact run, start again with {options}."
