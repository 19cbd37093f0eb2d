"""Runs the module's step on each micro-batch, and guards against anything that would make that inexact.

For an update with n targets, of which a micro-batch has n_i:

    gradient = sum over ranks and micro-batches of the gradient of (the micro-batch's mean loss * n_i / n)

The counts come from the module's `count_targets`, or else from the loss's expression, which covers sums, several terms
and functions of means too.
"""

import math
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from isobatch import dependence, rng, transfer
from isobatch.batches.padding import unequal_padding
from isobatch.batches.splitter import Split
from isobatch.dependence import Dependence, ModeRejected
from isobatch.engine.batch_run import BatchResult, BatchRun, RankReport
from isobatch.engine.gradients import are_gradients_finite, scale_gradients
from isobatch.engine.held_outputs import HeldOutputs
from isobatch.engine.oom_retry import OomRetry, rejecting_errors, start_again
from isobatch.engine.row_keeping import find_kept_rows
from isobatch.engine.step_check import StepCheck
from isobatch.errors import UsageError
from isobatch.memory import unless_out_of_memory
from isobatch.step.expression import LOSS_OUTPUT, Evaluation, Sample, merge
from isobatch.step.inferred_loss import InferredLoss, Rules, whole_batch_logs, whole_batch_output
from isobatch.step.observer import find_variations
from isobatch.step.outputs import merge_outputs
from isobatch.step.runner import MicroBatchResult, StepInput, StepRunner, Watch
from isobatch.step.trace import Shapes

_MAX_CHECKS = 200
"""A step that has needed this many checks keeps changing, and cannot be trusted."""


@dataclass
class _Samples:
    """Holds one rank's share of the loss's expression."""

    expressions: set[tuple[Hashable, Rules | None] | None] = field(default_factory=set)
    """The signature and the rules of each micro-batch's expression, or None for one that was weighted by its rows."""
    by_micro_batch: list[list[Sample]] = field(default_factory=list)
    inferred_loss: InferredLoss | None = None
    passes: list[tuple[int, Shapes]] = field(default_factory=list)
    """Each micro-batch's number of rows, and the shapes that its trace recorded."""

    def add(self, result: MicroBatchResult, rules: dict[Hashable, Rules]) -> None:
        """Add a micro-batch's expression and its values."""
        assert result.observation is not None
        self.passes.append((len(result.rows), result.observation.shapes))
        expression = result.expression
        if expression is None:
            self.expressions.add(None)
        else:
            self.expressions.add((expression.signature, rules.get(expression.signature)))
            self.by_micro_batch.append(expression.samples(len(result.rows)))


class StepMode:
    """Runs one batch. Raises `ModeRejected` on every rank if that would not be exact, unless `is_forced`."""

    def __init__(self, runner: StepRunner, run: BatchRun, retry: OomRetry, is_forced: bool) -> None:
        self._runner = runner
        self._ranks = runner.ranks
        self._run = run
        self._retry = retry
        self._is_forced = is_forced
        self._profile = run.loader.step_profile
        self._checked_parts: list[list[int]] = []

    def run(self) -> BatchResult:
        """Leave this rank's share of the gradient on the parameters, and return the rest."""
        step_input = self._run.step_input
        coefficients = None
        while True:
            skips_backward = self._profile.needs_totals_first and coefficients is None
            with self._ranks.failing_together():
                results, samples = self._run_own_rows(coefficients, skips_backward)
                exchanged = self._ranks.exchange((RankReport.of(results, self._runner), samples))
            reports = [report for report, _ in exchanged]
            self._check_metrics(reports)
            all_samples = [each for _, each in exchanged]
            self._note_variations(results, all_samples)
            expressions = set().union(*(each.expressions for each in all_samples))
            if expressions <= {None}:
                return self._result_by_targets(results, reports)

            if len(expressions) > 1:
                self._reject_unless_forced(dependence.KEEPS_CHANGING)
                self._profile.weights_by_rows = True
                self._profile.needs_totals_first = False
            else:
                evaluation = self._evaluate(results, all_samples)
                if not step_input.is_training or coefficients is not None:
                    return self._result_of(evaluation, results, reports)
                if not skips_backward and self._correct_gradient(evaluation, all_samples):
                    return self._result_of(evaluation, results, reports)
                self._profile.needs_totals_first = True
                coefficients = evaluation.coefficients
            start_again(self._runner, self._run)

    def check_unless_checked(self) -> None:
        """Check the step on this rank's first micro-batch, unless some check has run."""
        run = self._run
        if run.splitter is None:
            return
        if run.splitter.group > run.splitter.max_rows(run.step_input.batch):
            self._reject_unless_forced(dependence.GROUP_DOES_NOT_FIT)
        if not self._profile.is_checked and not self._checked_parts:
            self._check(run.splitter.split(run.step_input.batch)[0])

    def _run_own_rows(
        self, coefficients: list[float] | None, skips_backward: bool
    ) -> tuple[list[MicroBatchResult], _Samples]:
        """Run this rank's micro-batches until they fit and the guard has seen nothing new in them."""
        run = self._run
        if run.splitter is None:
            self._runner.start_batch(is_split=True)
            run.read_results([], self._runner)
            return [], _Samples()
        if not self._profile.check_count:
            self.check_unless_checked()

        while True:
            infers = self._profile.is_checked and not self._profile.weights_by_rows
            infers = infers and not run.step_input.batch.counts_targets
            inferred = None
            if infers:
                total_rows = run.step_input.total_rows
                inferred = InferredLoss(self._profile.rules, total_rows, coefficients, self._profile.reads_weights)
            watch = Watch(run.snapshot, self._profile.draw_axes, infers, inferred, self._profile.target_guess)
            samples = _Samples(inferred_loss=inferred)
            results = self._run_parts(replace(run.part_input, watch=watch, skips_backward=skips_backward), samples)
            if results is not None:
                if inferred is not None:
                    samples.inferred_loss = replace(inferred, rules_by_signature={})  # The rules need not be sent.
                return results, samples

    def _run_parts(self, step_input: StepInput, samples: _Samples) -> list[MicroBatchResult] | None:
        """Return the result of each micro-batch. If they must run again, undo them and return None."""
        run = self._run
        assert run.splitter is not None
        split = run.splitter.split(step_input.batch)
        self._runner.start_batch(is_split=self._ranks.size > 1 or len(split) > 1)
        with rng.seeded_python_and_numpy(step_input.rng_key):  # Each micro-batch then finds that done.
            results = self._run_and_read(step_input, split, samples.inferred_loss)
        if results is None:
            return None
        if self._profile.has_unfit_pair:
            self._reject_unless_forced(dependence.CANNOT_BE_CHECKED)
        for result in results:
            if not self._is_familiar(result):
                self._check(result.rows)
                return None
            samples.add(result, self._profile.rules)
        if self._has_empty_mean_spoilt_gradient(samples):
            self._profile.reads_weights = True
            start_again(self._runner, run)
            return None

        changed = run.snapshot.changes().keys() - self._profile.harmless_changes
        if changed and not self._is_forced:
            if split[0] in self._checked_parts:
                raise ModeRejected(dependence.changes_state(min(changed)))
            self._check(split[0])
            return None
        if self._runner.options.hides_ranks:
            self._reject_kept_rows(results)
        return results

    def _reject_kept_rows(self, results: list[MicroBatchResult]) -> None:
        """Reject the mode if the script's hooks would find only this rank's rows. If it is forced, refuse to go on."""
        found = find_kept_rows(self._runner, self._run, results, self._is_forced)
        if found is not None and self._is_forced:
            remedy = 'Leave out split="step"' if self._runner.options.split == "step" else "Use more memory"
            raise UsageError(f"The step cannot run on each device's rows: {found.cause}. {remedy}, or use one device.")
        if found is not None:
            raise ModeRejected(found)

    def _run_and_read(
        self, step_input: StepInput, split: Split, inferred: InferredLoss | None
    ) -> list[MicroBatchResult] | None:
        """Run every micro-batch, and only then wait for the device. If memory runs out, make room and return None."""
        run = self._run
        runner = self._runner
        results: list[MicroBatchResult] = []
        outputs = HeldOutputs(runner)
        for rows in split:
            result = self._run_part(step_input, rows)
            if result is None:
                del results, outputs  # Free their tensors before the memory is released.
                self._retry.make_room(rows)
                return None
            results.append(result)
            outputs.add(result)
            if run.noise_meter is not None and len(results) == 1 and not step_input.skips_backward:
                run.noise_meter.record_first_micro_batch(step_input.target_share(result.targets), runner.parameters())
        if inferred is not None:
            inferred.move_coefficients(transfer.start_copy_to_host)
        run.snapshot.start_comparing(transfer.start_copy_to_host)
        run.read_results(results, runner)
        outputs.return_to_device()
        return results

    def _has_empty_mean_spoilt_gradient(self, samples: _Samples) -> bool:
        """Return whether a mean over nothing was backpropagated with a weight of 0, and the gradient is not finite."""
        inferred = samples.inferred_loss
        if inferred is None or inferred.reads_weights or len(samples.expressions) > 1:
            return False
        has_empty_mean = inferred.find_empty_leaves(samples.by_micro_batch)
        return has_empty_mean and not are_gradients_finite(self._runner.parameters())

    def _run_part(self, step_input: StepInput, rows: list[int]) -> MicroBatchResult | None:
        """Run one micro-batch, and return None if it runs out of memory."""
        with rejecting_errors(not self._is_forced or self._run.loader.is_inexact):
            return unless_out_of_memory(partial(self._runner.run, step_input, rows, measure=self._run.needs_measuring))

    def _is_familiar(self, result: MicroBatchResult) -> bool:
        """Return whether a micro-batch did only what the checks have seen."""
        profile = self._profile
        observation = result.observation
        assert observation is not None
        if found := observation.find_dependence():
            self._reject_unless_forced(found)

        logged_names = {call.name for call in result.log_calls}
        has_new_code = not (observation.shapes.keys() <= profile.code_paths and logged_names <= profile.logged_names)
        has_no_rules = False
        if (expression := result.expression) is not None:
            has_no_rules = expression.signature not in profile.rules
            values = expression.samples(len(result.rows))
            nonzero = {index for index, sample in enumerate(values) if sample.value}
            has_new_code = has_new_code or not nonzero <= profile.nonzero_leaves.get(expression.signature, set())

        cannot_be_merged = has_no_rules or observation.part.has_unknown_draw
        if result.rows not in self._checked_parts and profile.is_checked and profile.check_count < _MAX_CHECKS:
            return not cannot_be_merged and (self._is_forced or not has_new_code)
        if profile.is_checked and (cannot_be_merged or (has_new_code and profile.check_count >= _MAX_CHECKS)):
            self._reject_unless_forced(dependence.KEEPS_CHANGING)
        if has_no_rules:
            profile.weights_by_rows = True
            return False
        profile.code_paths.update(observation.shapes)
        profile.logged_names.update(logged_names)
        return True

    def _check(self, rows: list[int]) -> None:
        """Undo what has been done of the batch, and check the step on the rows of one micro-batch."""
        run = self._run
        start_again(self._runner, run)
        run.loader.audits.has_news = True
        is_repeat = rows in self._checked_parts
        self._checked_parts.append(rows)
        self._profile.check_count += 1
        row_count = len(run.step_input.batch)
        if is_repeat or row_count < 2:
            return

        sample = rows if len(rows) > 1 else [rows[0], (rows[0] + 1) % row_count]
        while not self._try_check(sample, keeps_activations=True):
            if len(sample) <= 2:
                # Two rows may fit together if they keep nothing for backward.
                if not run.step_input.is_training or not self._try_check(sample, keeps_activations=False):
                    self._profile.has_unfit_pair = True
                return
            sample = sample[: math.ceil(len(sample) / 2)]

    def _try_check(self, rows: list[int], keeps_activations: bool) -> bool:
        """Check the step on these rows, and return False if they do not fit in memory."""
        check = StepCheck(self._runner, self._profile, self._run.snapshot)
        with nullcontext() if keeps_activations else torch.no_grad():
            findings = unless_out_of_memory(partial(check.run, self._run.part_input, rows))
        if findings is None:
            self._runner.memory.release()
            return False
        for found in findings:
            self._reject_unless_forced(found)
            self._profile.weights_by_rows = self._profile.weights_by_rows or found.is_error
        return True

    def _note_variations(self, results: list[MicroBatchResult], all_samples: list[_Samples]) -> None:
        """Tell the audit's schedule how the micro-batches differed, since any such difference may matter."""
        passes = [each for samples in all_samples for each in samples.passes]
        if self._is_forced or self._run.shuffle_key is not None:
            return
        schedule = self._run.loader.audits
        variations = find_variations(passes)
        schedule.note_variations(variations)
        # Torchmetrics' functions guess from each call's values whether those are logits, and are often right by luck.
        schedule.has_news = schedule.has_news or any("torchmetrics" in file for file, *_ in variations)
        if any(result.expression is not None and result.expression.has_opaque_loss for result in results):
            # Such a loss is taken for a mean over rows. If it leaves padding out, only unequal padding shows that.
            batch = self._run.step_input.batch
            schedule.note_variations(unequal_padding([batch.take(result.rows) for result in results]))

    def _check_metrics(self, reports: list[RankReport]) -> None:
        """Reject the mode if a torchmetric has taken some micro-batches for logits and others for probabilities."""
        kinds = set().union(*(report.prediction_kinds for report in reports))
        names = sorted(name for name, is_probability in kinds if is_probability and (name, False) in kinds)
        if names:
            self._reject_unless_forced(dependence.metrics_guess(tuple(names)))

    def _reject_unless_forced(self, found: Dependence) -> None:
        is_accepted = bool(found.logged) and self._run.loader.inexact_logs.issuperset(found.logged)
        if not self._is_forced and not is_accepted:
            raise ModeRejected(found)

    def _evaluate(self, results: list[MicroBatchResult], all_samples: list[_Samples]) -> Evaluation:
        """Return what the expression gives for the whole batch. Rank 0 always has rows, and works it out for all."""
        verdict: tuple[Evaluation, Dependence | None] | None = None
        if self._ranks.rank == 0:
            expression = results[0].expression
            assert expression is not None
            by_micro_batch = [values for samples in all_samples for values in samples.by_micro_batch]
            rules = self._profile.rules[expression.signature]
            merged = [merge(rule, samples) for rule, *samples in zip(rules, *by_micro_batch, strict=True)]
            keys = expression.outputs_using([index for index, whole in enumerate(merged) if not whole.is_valid])
            found = None
            if any(key[0] in ("loss", "output") for key in keys):
                found = dependence.NOT_A_MEAN
            elif keys:
                found = dependence.logs_differ(tuple(dict.fromkeys(key[1] for key in keys)))
            verdict = (expression.evaluate(merged, with_coefficients=self._run.step_input.is_training), found)
        verdict = self._ranks.broadcast(verdict)
        assert verdict is not None
        evaluation, found = verdict
        if found is not None:
            self._reject_unless_forced(found)
        return evaluation

    def _correct_gradient(self, evaluation: Evaluation, all_samples: list[_Samples]) -> bool:
        """Multiply the gradient by the factor that its predicted weights were off by. Return False if none will do."""
        factors = [
            1.0 if samples.inferred_loss is None else samples.inferred_loss.correction(evaluation.coefficients)
            for samples in all_samples
        ]
        own_factor = factors[self._ranks.rank]
        if own_factor is None or None in factors:
            return False
        if not math.isclose(own_factor, 1, rel_tol=1e-14):
            scale_gradients(self._runner.parameters(), own_factor)
            if self._run.gradient_meter is not None:
                self._run.gradient_meter.multiply(own_factor)
            if self._run.noise_meter is not None:
                self._run.noise_meter.scale_first_micro_batch(own_factor)
        return True

    def _result_by_targets(self, results: list[MicroBatchResult], reports: list[RankReport]) -> BatchResult:
        losses = [report.loss for report in reports if report.loss is not None]
        log_calls = [call for report in reports for call in report.log_calls]
        return BatchResult(
            "step", len(results), merge_outputs(results), sum(losses) if losses else None, log_calls, reports
        )

    def _result_of(
        self, evaluation: Evaluation, results: list[MicroBatchResult], reports: list[RankReport]
    ) -> BatchResult:
        step_input = self._run.step_input
        all_calls = [call for report in reports for call in report.log_calls]
        log_calls = whole_batch_logs(all_calls, evaluation.outputs, step_input.total_rows)
        output = None
        if results:
            output = whole_batch_output(
                merge_outputs(results), results[0].output, evaluation.outputs, step_input.is_training
            )
        return BatchResult("step", len(results), output, evaluation.outputs.get(LOSS_OUTPUT), log_calls, reports)
