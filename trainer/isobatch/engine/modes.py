"""Chooses how to run each batch: whole, a step for each micro-batch, or one step with its layers in parts."""

import logging
import warnings
from functools import partial

from isobatch import dependence, precision
from isobatch.dependence import Dependence, ModeRejected
from isobatch.distributed import Ranks
from isobatch.engine.batch_run import BatchResult, BatchRun, RankReport
from isobatch.engine.gradients import NonFiniteGuard
from isobatch.engine.layers_mode import LayersMode
from isobatch.engine.oom_retry import OomRetry, start_again
from isobatch.engine.planner import Planner
from isobatch.engine.step_mode import StepMode
from isobatch.errors import DoesNotFitError, InexactSplitError, SplitWarning, UsageError
from isobatch.memory import unless_out_of_memory
from isobatch.step.runner import StepRunner

log = logging.getLogger("isobatch")


class Modes:
    """Runs batches in the cheapest way that is exact and fits. If there is none, it says so and runs them by steps.

    Attributes:
        training_dependence: Why the weights depend on the split, if they do.
        is_training_checked: Whether every training batch so far is known to have been exact or not.
        split_dependent_logs: The logged names whose values may depend on the split.
        objective_name: The logged value that matters to `require_exact`. It may be logged after the step.
    """

    def __init__(self, runner: StepRunner, planner: Planner, ranks: Ranks, guard: NonFiniteGuard) -> None:
        self.training_dependence: Dependence | None = None
        self.is_training_checked = True
        self.split_dependent_logs: set[str] = set()
        self.objective_name: str | None = None
        self._runner = runner
        self._planner = planner
        self._ranks = ranks
        self._guard = guard
        self._options = runner.options
        self._said: set[str] = set()

    def run(self, run: BatchRun) -> BatchResult:
        """Run a batch on all ranks, and leave this rank's share of its gradient on the parameters."""
        retry = OomRetry(self._runner, self._planner, run)
        result = None
        while result is None:
            mode = self._choose(run)
            try:
                result = self._run_as(mode, run, retry)
            except ModeRejected as rejection:
                self._reject(mode, run, rejection.dependence)
            if result is None:
                start_again(self._runner, run)
                # The new snapshot also copies any parameter that the step was seen to write.
                run.snapshot = self._runner.take_snapshot()
        if retry.has_retried and run.step_input.is_training:
            log.info("Ran out of memory, and ran the same batch again in %d micro-batch(es).", result.micro_batches)
        self._record_exactness(run, result)
        if run.step_input.is_training and precision.could_be_faster(self._runner.module):
            self._say_once(precision.FASTER_PRECISIONS)
        return result

    def choose_without_running(self, run: BatchRun, world_size: int) -> str:
        """Return the mode that a batch would start with on that many ranks. Only the check is run."""
        mode = self._choose(run)
        if world_size > 1 and mode == "whole" and self._options.split != "never":
            mode = self._choose_cut(run)
        if mode == "step" and self._options.split == "auto":
            retry = OomRetry(self._runner, self._planner, run)
            try:
                StepMode(self._runner, self._ranks, self._guard, run, retry, is_forced=False).check_first_part()
            except ModeRejected:
                return "layers"
        return self._options.split if self._options.split in ("step", "layers") else mode

    def _choose(self, run: BatchRun) -> str:
        if self._ranks.size == 1:
            splitter = run.splitter
            if splitter is None:
                return "step"  # The batch is empty.
            batch = run.step_input.batch
            run.max_rows = splitter.max_rows(batch)
            is_one_part = len(splitter.split(batch)) == 1 and (splitter.group == 1 or run.max_rows >= len(batch))
            if is_one_part:
                return "whole"
        return self._choose_cut(run)

    def _choose_cut(self, run: BatchRun) -> str:
        loader = run.loader
        batch = run.step_input.batch
        if self._options.split == "step":
            if not run.is_splittable:
                raise UsageError(batch.why_unsplittable or "Another rank cannot split its batch.")
            return "step"
        if self._options.split != "auto" or not run.is_splittable:
            return "layers"
        if not loader.layers_fit:
            return "step"
        # Without backward, splitting by layers costs nothing more, needs no check of the step, and runs it only once.
        is_adapted = batch.counts_targets or batch.has_split_batch
        prefers_layers = (
            not run.step_input.is_training and self._ranks.size == 1 and not is_adapted and not batch.has_graphs
        )
        cannot_be_checked = run.has_lone_row and not batch.counts_targets
        return "layers" if loader.dependence or prefers_layers or cannot_be_checked else "step"

    def _run_as(self, mode: str, run: BatchRun, retry: OomRetry) -> BatchResult | None:
        """Return None if a whole batch has run out of memory."""
        if mode == "layers":
            return LayersMode(self._runner, self._ranks, run).run()
        if mode == "step":
            is_forced = self._options.split == "step" or run.loader.dependence is not None
            return StepMode(self._runner, self._ranks, self._guard, run, retry, is_forced).run()

        rows = run.step_input.rows
        self._runner.start_batch(is_split=False)
        result = unless_out_of_memory(partial(self._runner.run, run.step_input, rows, measure=run.needs_measuring))
        if result is None:
            retry.make_room(rows)
            return None
        run.read_results([result], self._runner)
        report = RankReport.of([result], self._runner, self._ranks)
        return BatchResult("whole", 1, result.output, report.loss, report.log_calls, [report])

    def _reject(self, mode: str, run: BatchRun, found: Dependence | None) -> None:
        """Record that a mode cannot be used for the loader, and act on it if no exact one is left."""
        loader = run.loader
        if mode == "step":
            loader.dependence = found
            if loader.layers_fit and found is not None and run.step_input.is_training:
                self._say_once(f"The step runs on the whole batch, with its layers in parts, because {found.cause}.")
        elif self._options.split != "auto" or not run.is_splittable:
            reason = run.step_input.batch.why_unsplittable or f'Leave out split="{self._options.split}".'
            raise DoesNotFitError(f"The step does not fit in memory when it runs on the whole batch. {reason}")
        elif loader.dependence is not None and any(self._ranks.gather(self._runner.memory.wait_for_other_processes())):
            loader.layer_splitter = None
        else:
            loader.layers_fit = False
        if loader.dependence is not None and not loader.layers_fit:
            self._accept_dependence(run, loader.dependence)

    def _accept_dependence(self, run: BatchRun, found: Dependence) -> None:
        """Warn that the batch will be cut inexactly, or refuse to if the result matters and must be exact."""
        changes_weights = run.step_input.is_training and not found.logged
        may_change_objective = self.objective_name in found.logged or not found.logged
        what = "The result" if changes_weights else "What is logged"
        message = (
            f"{what} depends on how the batch is split, and so on the machine: no exact way fits in memory. {found}"
        )
        if self._options.require_exact and (changes_weights or may_change_objective):
            raise InexactSplitError(message)
        if changes_weights:
            self.training_dependence = found
        self.split_dependent_logs.update(found.logged)
        if self._ranks.rank == 0:
            warnings.warn(message, SplitWarning, stacklevel=1)

    def _record_exactness(self, run: BatchRun, result: BatchResult) -> None:
        loader = run.loader
        if result.mode == "whole":
            return
        if result.mode == "step":
            has_drawn = any(loader.step_profile.draw_axes.values())
            is_checked = loader.step_profile.is_checked or run.splitter is None
        else:
            has_drawn = loader.layer_splitter is not None and loader.layer_splitter.has_drawn
            is_checked = True

        if not run.step_input.is_training:
            if result.mode == "step" and loader.dependence is not None and not loader.dependence.logged:
                self.split_dependent_logs.update(call.name for call in result.log_calls)
                self.split_dependent_logs.update(filter(None, [self.objective_name]))
            return
        if not is_checked:
            self._say_once("No two rows can run together, so it is not known whether the result depends on the split.")
        if not is_checked or (result.mode == "step" and self._options.split == "step"):
            self.is_training_checked = False
        if has_drawn and self._runner.randomness == "native" and self.training_dependence is None:
            self.training_dependence = dependence.NATIVE_RANDOMNESS
            self._say_once(f"The result depends on how the batch is split. {dependence.NATIVE_RANDOMNESS}")
        if self._runner.has_fused_draws and self._runner.randomness == "keyed":
            self.is_training_checked = False
            self._say_once(
                "Fused attention and cuDNN's RNNs draw their own dropout, which at another split is the same only in "
                'distribution. randomness="exact" keys those too, and is slower.'
            )

    def _say_once(self, line: str) -> None:
        if line not in self._said and self._ranks.rank == 0:
            self._said.add(line)
            log.info("%s", line)
