"""Computes a cut batch a second way, and compares the two. The checks only guess how to cut, and this decides.

The second way is the whole batch, with offloading, where that fits and the user has not limited a pass. Otherwise it is
another cut, of shuffled rows. Both are computed in at least 32 bits, with every draw keyed. If they differ there, they
are computed again in 64, where rounding no longer flips a ReLU or a maximum in one of them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass, replace

from isobatch import batch_norm, dependence, precision, rng
from isobatch.dependence import AuditFailed, Dependence, ModeRejected
from isobatch.engine.audit_schedule import MAX_PARTS_OF_WHOLE, MAX_ROUNDING, TOLERANCES
from isobatch.engine.batch_run import BatchResult, BatchRun
from isobatch.engine.comparison import Comparison, Key, Outcome
from isobatch.engine.oom_retry import start_again
from isobatch.engine.ways import Way, Ways
from isobatch.errors import UsageError
from isobatch.memory import unless_out_of_memory
from isobatch.step import logs
from isobatch.step.runner import StepRunner


@dataclass
class _Attempt:
    """Holds a comparison at one precision."""

    comparison: Comparison
    is_finite: bool
    result: BatchResult | None
    """The real update, if that is what was compared. Its gradient and its state are then in place."""


class Audit:
    """Audits one batch, which is to run in `way`. All ranks must do so together."""

    def __init__(self, runner: StepRunner, ways: Ways, way: Way, run: BatchRun) -> None:
        self.has_passed = False
        """Whether the audit has passed. It has not if neither way was finite, since nothing was then compared."""
        self._runner = runner
        self._ranks = runner.ranks
        self._ways = ways
        self._way = way
        self._run = run
        self._training_bits = runner.bits
        self._training_randomness = runner.randomness
        self._uses_tf32 = precision.uses_tf32(runner.device)

    def run(self) -> BatchResult | None:
        """Run the batch and return its result, or None if it must be cut. Raises `AuditFailed` if the ways differ."""
        run = self._run
        if not run.snapshot.is_thorough:
            run.snapshot = run.snapshot.retake(is_thorough=True)
        bits = max(32, self._training_bits)
        attempt = self._compare(bits)
        if attempt is None and self._training_bits == 16:
            bits = 16
            attempt = self._compare(bits)
        if attempt is None:
            return self._ways.run(self._way, run)

        found = self._judge(attempt.comparison, run.loader.audits.tolerance(bits))
        result = attempt.result
        if found is not None and bits == 32:
            result = None
            start_again(self._runner, run)
            found = self._judge_in_64_bits(attempt.comparison)
        if found is not None:
            raise AuditFailed(found)
        self.has_passed = attempt.is_finite
        return result or self._ways.run(self._way, run)

    def _judge_in_64_bits(self, in_32_bits: Comparison) -> Dependence | None:
        schedule = self._run.loader.audits
        had_news = schedule.has_news
        try:
            attempt = self._compare(64)
        except ModeRejected as rejection:
            raise AuditFailed(rejection.dependence) from None
        finally:
            schedule.has_news = had_news  # A branch that only 64 bits take does not explain a difference in 32.
        if attempt is None:
            return self._judge(in_32_bits, MAX_ROUNDING)
        found = self._judge(attempt.comparison, TOLERANCES[32])
        if found is None:
            schedule.rounding = max(schedule.rounding, in_32_bits.worst)
        return found

    def _judge(self, comparison: Comparison, tolerance: float) -> Dependence | None:
        """Return what differs on any rank, starting with what changes the weights."""
        found = _dependence_of(comparison.differing(tolerance), comparison)
        findings = [each for each in self._ranks.gather(found) if each is not None]
        return min(findings, key=lambda each: bool(each.logged), default=None)

    def _compare(self, bits: int) -> _Attempt | None:
        """Compute the batch both ways in that many bits. Return None if that does not fit, or the step refuses to."""
        if bits in self._run.loader.unusable_bits:
            return None
        try:
            with self._conditions(bits) as run:
                attempt = self._compare_both_ways(run)
        except ModeRejected as rejection:
            is_real = rejection.dependence is not None and not rejection.dependence.is_error
            if bits == self._training_bits or is_real:
                raise
            attempt = None
        if attempt is None and bits != self._training_bits:
            self._run.loader.unusable_bits.add(bits)
        if attempt is None or attempt.result is None:
            start_again(self._runner, self._run)
        return attempt

    def _compare_both_ways(self, run: BatchRun) -> _Attempt | None:
        if self._way is Way.STEP:
            self._ways.check_step(run)
        with rng.isolated():
            second = copy_context().run(self._run_second_way, run)
        if second is None:
            if self._way is Way.STEP and run is self._run and not run.step_input.is_training:
                self._ways.run(self._way, run)  # No probe has run. If one row does not fit, this says what is large.
            raise ModeRejected  # A cut that leaves no room for its audit does not fit.
        second_way, reference = second
        is_raised = run is not self._run
        # Wider numbers take more room, and offloading finds it without changing the cut.
        way = Way.OFFLOAD_WITH_LAYERS if is_raised and self._way.splits_layers else self._way
        result = self._ways.run(way, run)
        if result is None:
            return None
        outcome = self._outcome_of(result, run, second_way)
        comparison = unless_out_of_memory(lambda: Comparison.of(reference, outcome))
        comparison = comparison or Comparison.of(reference, outcome.on_host())
        is_finite = reference.is_finite()
        if self._runner.bits == 16 and not (is_finite and outcome.is_finite()):
            return None  # The loss scale is too high, and the engine will come back with a lower one.

        has_own_draws = self._training_randomness == "native" or self._runner.has_fused_draws
        is_keyed_alike = self._training_randomness == "exact" or not has_own_draws
        is_real = not is_raised and is_keyed_alike and not self._uses_tf32
        return _Attempt(comparison, is_finite, result if all(self._ranks.gather(is_real)) else None)

    def _run_second_way(self, run: BatchRun) -> tuple[Way, Outcome] | None:
        """Return the way that was used and its outcome, or None if none fits. Nothing is left of it."""
        unfit = self._run.loader.unfit_references
        is_limited = run.has_row_limit and self._way is not Way.WHOLE
        has_few_parts = run.step_input.total_rows <= MAX_PARTS_OF_WHOLE * run.max_rows
        candidates = []
        if not is_limited and has_few_parts and self._runner.bits not in unfit:
            candidates.append(Way.OFFLOAD)
        if self._way is not Way.WHOLE:
            candidates.append(Way.OFFLOAD_WITH_LAYERS if self._way.splits_layers else Way.STEP)
        for way in candidates:
            scratch = run.for_audit(shuffle_key=run.step_input.rng_key)
            try:
                result = self._ways.run(way, scratch)
                assert result is not None
                return way, self._outcome_of(result, scratch, way).on_host()
            except ModeRejected as rejection:
                if rejection.dependence is not None and way is not Way.OFFLOAD:
                    raise
                if way is Way.OFFLOAD:
                    unfit.add(self._runner.bits)
            finally:
                start_again(self._runner, scratch)
        return None

    def _outcome_of(self, result: BatchResult, run: BatchRun, second_way: Way) -> Outcome:
        """Return what a result and the module's present state hold, as far as the two ways can be compared."""
        runner = self._runner
        outcome = Outcome(loss_scale=runner.runtime.loss_scale)
        names = {id(parameter): name for name, parameter in runner.module.named_parameters()}
        for index, parameter in enumerate(runner.parameters() if run.step_input.is_training else ()):
            outcome.add("gradient", f"the gradient of {names.get(id(parameter), index)}", parameter.grad)
        outcome.add("state", "the loss", result.loss)
        totals = batch_norm.total_statistics(report.group_statistics for report in result.reports)
        for (name, number), statistics in totals.items():
            outcome.add("state", f"the statistics of {name}, call {number}", statistics)

        # A step that runs once for the batch makes its plain numbers alike in both ways, unless they are times.
        with_numbers = self._way is Way.STEP
        for path, value in run.snapshot.changes().items():
            outcome.add("state", path, value, with_numbers)
        calls = [call for call in result.log_calls if call.is_tensor or with_numbers]
        for name, value in logs.merged_values(calls).items():
            if name not in run.loader.inexact_logs:
                outcome.add("log", name, value)
        if self._ranks.size > 1 and (second_way is Way.STEP) != (self._way is Way.STEP):
            return outcome  # In one way a rank has seen only its own rows, and in the other all of them.
        for name, state in runner.metrics.copy_states().items():
            if name not in run.loader.inexact_logs:
                outcome.add("log", name, state)
        if not run.step_input.batch.counts_targets:
            outcome.add("output", "the step's output", _without_loss(result.output, run), with_numbers)
        return outcome

    @contextmanager
    def _conditions(self, bits: int) -> Iterator[BatchRun]:
        """Key every draw and use that many bits in the block, and yield the run for those."""
        runner = self._runner
        with ExitStack() as stack:
            stack.enter_context(precision.without_tf32())
            stack.callback(setattr, runner, "randomness", runner.randomness)
            runner.randomness = "exact"
            if bits == self._training_bits:
                yield self._run
                return
            try:
                yield stack.enter_context(widened(runner, self._run, bits))
            except (ModeRejected, UsageError):
                raise
            except Exception as error:  # The step may insist on its own dtype, or the wider weights may not fit.
                raise ModeRejected(dependence.fails_on_part(error)) from None


@contextmanager
def widened(runner: StepRunner, run: BatchRun, bits: int) -> Iterator[BatchRun]:
    """Run steps in that many bits in the block, and yield a copy of the run for that."""
    with ExitStack() as stack:
        stack.callback(setattr, runner, "bits", runner.bits)
        runner.bits = bits
        stack.enter_context(rng.isolated())
        with runner.ranks.failing_together():
            stack.enter_context(runner.runtime.without_autocast())
            stack.enter_context(precision.raised(runner.module, bits))
            snapshot = runner.take_snapshot(is_thorough=True)
            runner.ranks.exchange(None)
        stack.callback(snapshot.restore)
        # Training in 16 bits goes by what checks find in 32. But a layer that refuses the wider type is not at fault.
        assert run.loader.layer_splitter is not None
        stack.enter_context(run.loader.layer_splitter.undoing_checks(always=bits == 64))
        batch = run.step_input.batch
        step_input = replace(run.step_input, batch=batch.with_data(precision.widen(batch.data, bits)))
        yield replace(run.for_audit(shuffle_key=None), step_input=step_input, snapshot=snapshot)


def _without_loss(output: object, run: BatchRun) -> object:
    """Return a step's output without its loss, which micro-batches' outputs do not hold for the whole batch."""
    if not run.step_input.is_training:
        return output
    return {name: value for name, value in output.items() if name != "loss"} if isinstance(output, dict) else None


def _dependence_of(keys: list[Key], comparison: Comparison) -> Dependence | None:
    for kinds in (("gradient", "state"), ("output",)):
        for key in keys:
            if key[0] in kinds:
                return dependence.audit_differs(key[1], comparison.errors[key])
    return dependence.logs_differ(tuple(name for _, name in keys)) if keys else None
