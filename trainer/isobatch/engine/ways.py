"""Runs a batch in one given way, and makes room until that fits."""

from enum import Enum
from functools import partial

from isobatch.engine.batch_run import BatchResult, BatchRun, RankReport
from isobatch.engine.layers_mode import LayersMode
from isobatch.engine.oom_retry import OomRetry, rejecting_errors
from isobatch.engine.planner import Planner
from isobatch.engine.step_mode import StepMode
from isobatch.memory import unless_out_of_memory
from isobatch.step.runner import StepRunner


class Way(Enum):
    """Names a way to run a batch. Each value starts with the mode that the plan shows."""

    WHOLE = "whole"
    STEP = "step"
    FORCED_STEP = "step, exact or not"
    LAYERS = "layers"
    OFFLOAD = "offload"
    OFFLOAD_WITH_LAYERS = "offload, with layers"

    @property
    def mode(self) -> str:
        """Return the name of the mode."""
        return self.value.partition(",")[0]

    @property
    def audited_mode(self) -> str:
        """Return the mode that a failed audit of this way rules out."""
        return "layers" if self.splits_layers else self.mode

    @property
    def splits_layers(self) -> bool:
        """Return whether the step runs once, with its layers in parts."""
        return self in (Way.LAYERS, Way.OFFLOAD_WITH_LAYERS)


class Ways:
    """Runs batches on all ranks."""

    def __init__(self, runner: StepRunner, planner: Planner) -> None:
        self._runner = runner
        self._planner = planner
        self._ranks = runner.ranks

    def run(self, way: Way, run: BatchRun) -> BatchResult | None:
        """Leave the whole batch's gradient on the parameters of every rank, and return the rest.

        Returns None if the batch was to run whole, and must now be cut. Raises `ModeRejected` on every rank if the way
        is not exact or cannot fit.
        """
        retry = OomRetry(self._runner, self._planner, run)
        if way is Way.WHOLE:
            result = self._run_whole(run, retry)
        elif way.mode == "step":
            result = StepMode(self._runner, run, retry, is_forced=way is Way.FORCED_STEP).run()
        else:
            result = LayersMode(self._runner, run, way.splits_layers, way.mode == "offload").run()
        if result is not None and run.step_input.is_training:
            kinds = [report.gradient_kinds for report in result.reports]
            self._ranks.sum_gradients(self._runner.parameters(), kinds)
        return result

    def check_step(self, run: BatchRun) -> None:
        """Raise `ModeRejected` on every rank if the check of `step` fails. It does not run if it has passed before."""
        with self._ranks.failing_together():
            retry = OomRetry(self._runner, self._planner, run)
            StepMode(self._runner, run, retry, is_forced=False).check_unless_checked()
            self._ranks.exchange(None)

    def _run_whole(self, run: BatchRun, retry: OomRetry) -> BatchResult | None:
        runner = self._runner
        step_input = run.part_input
        measures = run.needs_measuring
        runner.start_batch(is_split=False)
        with rejecting_errors(step_input.recomputes):
            result = unless_out_of_memory(partial(runner.run, step_input, step_input.rows, measure=measures))
        if result is None:
            retry.make_room(step_input.rows)
            return None
        run.read_results([result], runner)
        if measures and not run.is_audit:
            self._planner.record_whole_step(run.loader, step_input, result.bytes_after_forward)
        report = RankReport.of([result], runner)
        return BatchResult("whole", 1, result.output, report.loss, report.log_calls, [report])
