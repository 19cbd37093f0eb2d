"""Learns how to run a step on micro-batches, and checks that this is exact, by running some rows together and apart.

The check leaves no trace in the module or in the random number generators.
"""

import copy
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from isobatch import dependence, precision
from isobatch.batches.splitter import Split, split_in_two
from isobatch.dependence import Dependence
from isobatch.engine.gradients import NonFiniteGuard, copy_gradients, relative_distance
from isobatch.errors import UsageError
from isobatch.memory import is_out_of_memory
from isobatch.randomness.draws import RowAxes, find_row_axes, has_merged_axis
from isobatch.step import logs
from isobatch.step.expression import Expression, Rule, Sample, merge
from isobatch.step.inferred_loss import InferredLoss, Rules, whole_batch_output
from isobatch.step.observer import Observation, find_mixing
from isobatch.step.outputs import merge_outputs
from isobatch.step.runner import MicroBatchResult, StepInput, StepRunner, Watch
from isobatch.step.snapshot import Snapshot, copy_changes
from isobatch.step.values import EXACT, Tolerance

_SPARE_SCALE_HALVINGS = 3
"""How much further to lower an fp16 loss scale that works for one split, so that other splits do not overflow."""


@dataclass
class StepProfile:
    """Holds what the checks have shown of one kind of step. Anything that is not in here calls for another check."""

    check_count: int = 0
    is_checked: bool = False
    """Whether any check has been able to run."""
    draw_axes: RowAxes = field(default_factory=dict)
    code_paths: set[Hashable] = field(default_factory=set)
    rules: dict[Hashable, Rules] = field(default_factory=dict)
    """The rules of each expression, by its signature."""
    nonzero_leaves: dict[Hashable, set[int]] = field(default_factory=dict)
    """The leaves of each expression that a check has seen with a value other than 0, which any rule would fit."""
    harmless_changes: set[str] = field(default_factory=set)
    """The paths of the attributes that the step sets to the same value whatever its rows, such as a cache."""
    weights_by_rows: bool = False
    """Whether the loss is simply taken to be a mean over the rows, because it has no one expression."""
    needs_totals_first: bool = False
    """Whether the loss's terms can be weighted only after a forward pass over the whole batch."""
    reads_weights: bool = False
    """Whether a mean over nothing has been seen to have a gradient of NaN, and so must be left out."""


@dataclass
class _Pass:
    """Holds what running the sample gave, at one split."""

    results: list[MicroBatchResult]
    changes: dict[str, Any]
    metric_states: dict[str, Tensor]
    gradient: dict[int, Tensor]

    @property
    def observations(self) -> list[Observation]:
        return [result.observation for result in self.results if result.observation is not None]

    @property
    def expressions(self) -> list[Expression]:
        return [result.expression for result in self.results if result.expression is not None]


class StepCheck:
    """Checks a step on some of a batch's rows, and adds what it learns to `profile`. Use each `StepCheck` once."""

    def __init__(
        self, runner: StepRunner, guard: NonFiniteGuard, profile: StepProfile, compares_gradients: bool
    ) -> None:
        self._runner = runner
        self._guard = guard
        self._profile = profile
        self._compares_gradients = compares_gradients
        self._tolerance = Tolerance.of(runner.module)

    def run(self, step_input: StepInput, rows: list[int]) -> Dependence | None:
        """Return why the step is not exact on these two or more rows, or None if it is. It may run out of memory."""
        self._sample = step_input.with_batch(step_input.batch.subset(rows))
        self._compares_gradients = self._compares_gradients and step_input.is_training
        self._infers = not step_input.batch.counts_targets
        with self._guard.preserve_loss_scale(), precision.without_tf32(), self._runner.leaving_no_trace() as snapshot:
            try:
                return self._check(snapshot)
            except UsageError:
                raise
            except Exception as error:  # If the module itself is at fault, it fails again on the whole batch.
                if is_out_of_memory(error):
                    raise
                self._profile.weights_by_rows = True
                return dependence.fails_on_part(error)

    def _check(self, snapshot: Snapshot) -> Dependence | None:
        self._snapshot = snapshot
        halves = split_in_two(self._sample.rows)
        together = self._run_together()
        written = snapshot.written_tensors()
        self._runner.written_parameters |= snapshot.changed_parameters()
        apart = self._run(halves, {}, skips_backward=True)
        mixing = find_mixing(together.observations[0], apart.observations, self._sample.batch.has_split_batch)
        if written:
            mixing = mixing or dependence.changes_state(min(written))
        if mixing is not None:
            self._compares_gradients = False

        observations = together.observations + apart.observations
        verdicts = []
        for rows_vary_fastest in (False, True):
            axes = find_row_axes([observation.part for observation in observations], rows_vary_fastest)
            if any(axes.values()):
                apart = self._run(halves, axes, skips_backward=True)
            verdicts.append((self._compare(together, apart, halves, axes), axes))
            if verdicts[-1][0] is None or not has_merged_axis(axes):
                break
        found, axes = verdicts[-1] if verdicts[-1][0] is None else verdicts[0]
        self._profile.draw_axes.update(axes)
        self._profile.code_paths.update(*(observation.code_paths for observation in observations))
        self._profile.is_checked = True
        return mixing or found

    def _compare(self, together: _Pass, apart: _Pass, halves: Split, axes: RowAxes) -> Dependence | None:
        """Return the first thing that differs, starting with those that change the weights."""
        same = self._tolerance.same
        inferred, unmergeable = self._learn_rules(together, apart) if self._infers else (None, [])
        changed = together.changes.keys() | apart.changes.keys()
        differing = sorted(
            path for path in changed if not EXACT.same(together.changes.get(path), apart.changes.get(path))
        )
        if differing:
            return dependence.changes_state(differing[0])
        self._profile.harmless_changes |= changed
        if any(key[0] == "loss" for key in unmergeable):
            return dependence.NOT_A_MEAN

        if self._compares_gradients and all(values.isfinite().all() for values in together.gradient.values()):
            gradient = self._run(halves, axes, inferred=inferred).gradient
            agrees = relative_distance(together.gradient, gradient) <= self._tolerance.gradient
            if not agrees and not self._agrees_in_float64(halves, axes, inferred):
                return dependence.GRADIENT_DIFFERS

        names = [key[1] for key in unmergeable if key[0] != "output"]
        if inferred is None:
            names += self._differing_logs(together, apart)
        names += [
            name for name, state in together.metric_states.items() if not same(state, apart.metric_states.get(name))
        ]
        if names:
            return dependence.logs_differ(tuple(dict.fromkeys(names)))
        if self._infers and (unmergeable or not same(together.results[0].output, self._merged_output(apart, inferred))):
            return dependence.OUTPUT_DIFFERS
        return None

    def _agrees_in_float64(self, halves: Split, axes: RowAxes, inferred: InferredLoss | None) -> bool:
        """Compare the gradients again in float64, where rounding no longer flips a ReLU or a maximum at one split."""
        self._snapshot.restore()
        check = copy.copy(self)
        try:
            with precision.in_float64(self._runner.module):
                check._sample = self._sample.in_float64()
                check._snapshot = self._runner.take_snapshot()
                together = check._run([self._sample.rows], {})
                apart = check._run(halves, axes, inferred=inferred)
        except Exception as error:
            if is_out_of_memory(error) and len(self._sample.rows) > 2:
                raise  # The whole check is then repeated on fewer rows.
            return False  # The step may cast to 32 bits itself.
        return relative_distance(together.gradient, apart.gradient) <= self._tolerance.gradient

    def _learn_rules(self, together: _Pass, apart: _Pass) -> tuple[InferredLoss | None, list[Any]]:
        """Choose each leaf's rule. Return the weights for the halves, and the keys of the outputs that have no rule."""
        profile = self._profile
        (expression,) = together.expressions
        if any(other.signature != expression.signature for other in apart.expressions):
            profile.weights_by_rows = True
            loops_over_rows = all(len(other.nodes) < len(expression.nodes) for other in apart.expressions)
            return None, [] if loops_over_rows else [("loss",)]

        whole_samples = expression.samples(len(self._sample.rows))
        part_samples = [
            each.samples(len(result.rows)) for each, result in zip(apart.expressions, apart.results, strict=True)
        ]
        earlier_rules = profile.rules.get(expression.signature)
        rules = []
        merged = []
        failed = []
        for index, (leaf, whole, *samples) in enumerate(
            zip(expression.leaves, whole_samples, *part_samples, strict=True)
        ):
            candidates = leaf.rules if earlier_rules is None else (earlier_rules[index], *leaf.rules)
            rule = next((rule for rule in candidates if self._fits(rule, samples, whole)), None)
            if rule is None:
                failed.append(index)
            rules.append(rule or (Rule.ROW_MEAN if Rule.ROW_MEAN in leaf.rules else leaf.rules[0]))
            merged.append(merge(rules[-1], samples))
            if whole.value:
                profile.nonzero_leaves.setdefault(expression.signature, set()).add(index)
        profile.rules[expression.signature] = tuple(rules)
        self._evaluation = expression.evaluate(merged, with_coefficients=self._sample.is_training)
        inferred = InferredLoss(profile.rules, len(self._sample.rows), self._evaluation.coefficients)
        return inferred, expression.outputs_using(failed)

    def _fits(self, rule: Rule, samples: Sequence[Sample], whole: Sample) -> bool:
        merged = merge(rule, samples)
        if rule in (Rule.CONSTANT, Rule.COUNT, Rule.INVERSE_COUNT) and not math.isnan(whole.value):
            return merged.is_valid and math.isclose(merged.value, whole.value, rel_tol=1e-6)
        return self._tolerance.same_number(merged.value, whole.value)

    def _merged_output(self, apart: _Pass, inferred: InferredLoss | None) -> Any:
        merged = merge_outputs(apart.results)
        if inferred is None:
            return merged
        return whole_batch_output(merged, apart.results[0].output, self._evaluation.outputs, self._sample.is_training)

    def _differing_logs(self, together: _Pass, apart: _Pass) -> list[str]:
        """Return the names of the logged values that are not what merging by targets takes them to be."""
        whole, merged = (logs.merged_values(_log_calls(each.results)) for each in (together, apart))
        return [
            name for name, value in whole.items() if not self._tolerance.same_number(value, merged.get(name, value))
        ]

    def _run_together(self) -> _Pass:
        """Run all the sample's rows at once, at a loss scale that is well clear of overflow."""
        while True:
            together = self._run([self._sample.rows], {}, skips_backward=not self._compares_gradients)
            if all(values.isfinite().all() for values in together.gradient.values()) or not self._guard.lower_scale():
                break
        if any([self._guard.lower_scale() for _ in range(_SPARE_SCALE_HALVINGS)]):  # noqa: C419
            return self._run([self._sample.rows], {}, skips_backward=not self._compares_gradients)
        return together

    def _run(
        self, split: Split, axes: RowAxes, skips_backward: bool = False, inferred: InferredLoss | None = None
    ) -> _Pass:
        self._snapshot.restore()
        watch = Watch(self._snapshot, axes, self._infers, inferred, is_check=True)
        results = self._runner.run_split(replace(self._sample, watch=watch, skips_backward=skips_backward), split)
        changes = copy_changes(self._snapshot.changes(by_value=True))
        return _Pass(results, changes, self._runner.metrics.copy_states(), copy_gradients(self._runner.parameters()))


def _log_calls(results: Sequence[MicroBatchResult]) -> list[logs.LogCall]:
    return [call for result in results for call in result.log_calls]
