"""Learns how to run a step on micro-batches, by running some rows together and apart, without a backward pass.

It rules out the steps that are plainly not exact, and guesses for the rest. The audit has the last word.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from isobatch import dependence, precision
from isobatch.batches.padding import TargetGuess
from isobatch.batches.splitter import Split, split_in_two
from isobatch.dependence import Dependence
from isobatch.errors import UsageError
from isobatch.memory import is_out_of_memory
from isobatch.randomness.draws import RowAxes, find_row_axes, has_merged_axis
from isobatch.step import logs
from isobatch.step.changes import copy_changes
from isobatch.step.expression import LOSS_OUTPUT, Expression, Rule, Sample, merge
from isobatch.step.inferred_loss import Rules, whole_batch_output
from isobatch.step.observer import Observation, find_mixing
from isobatch.step.outputs import merge_outputs
from isobatch.step.preservation import preserve_state
from isobatch.step.row_flow import RowFlow, sample_rows
from isobatch.step.runner import MicroBatchResult, StepInput, StepRunner, Watch
from isobatch.step.snapshot import Snapshot
from isobatch.step.trace import CodePath
from isobatch.step.values import EXACT, Tolerance


@dataclass
class StepProfile:
    """Holds what the checks have shown of one kind of step. Anything that is not in here calls for another check."""

    check_count: int = 0
    is_checked: bool = False
    """Whether any check has been able to run."""
    draw_axes: RowAxes = field(default_factory=dict)
    code_paths: set[CodePath] = field(default_factory=set)
    logged_names: set[str] = field(default_factory=set)
    rules: dict[Hashable, Rules] = field(default_factory=dict)
    """The rule for merging each leaf of an expression, by the expression's signature."""
    nonzero_leaves: dict[Hashable, set[int]] = field(default_factory=dict)
    """The leaves of each expression that a check has seen with a value other than 0, which any rule would fit."""
    harmless_changes: set[str] = field(default_factory=set)
    """The paths of the attributes that the step sets to the same value whatever its rows, such as a cache."""
    weights_by_rows: bool = False
    """Whether the loss is simply taken to be a mean over the rows, because it has no one expression."""
    needs_totals_first: bool = False
    """Whether the loss's terms can be weighted only after a forward pass over the whole batch."""
    has_unfit_pair: bool = False
    """Whether a check could not run, because not even two rows fit together."""
    has_opaque_loss: bool = False
    target_guess: TargetGuess | None = None
    """What a loss whose making cannot be seen is taken to be a mean over, if not the rows."""
    reads_weights: bool = False
    """Whether a mean over nothing has been seen to have a gradient of NaN, and so must be left out."""


@dataclass
class _Pass:
    """Holds what running the sample gave, at one split."""

    results: list[MicroBatchResult]
    changes: dict[str, Any]
    metric_states: dict[str, Tensor]

    @property
    def observations(self) -> list[Observation]:
        return [result.observation for result in self.results if result.observation is not None]

    @property
    def expressions(self) -> list[Expression]:
        return [result.expression for result in self.results if result.expression is not None]


class StepCheck:
    """Checks a step on some of a batch's rows, and adds what it learns to `profile`. Use each `StepCheck` once."""

    def __init__(self, runner: StepRunner, profile: StepProfile, snapshot: Snapshot) -> None:
        self._runner = runner
        self._profile = profile
        self._snapshot = snapshot
        self._tolerance = Tolerance.of(runner.bits)

    def run(self, step_input: StepInput, rows: list[int]) -> list[Dependence]:
        """Return the reasons why the step is not exact on these two or more rows, and leave no trace.

        Those that change the weights come first. It may run out of memory.
        """
        self._sample = step_input.with_batch(step_input.batch.subset(rows))
        self._infers = not step_input.batch.counts_targets
        with precision.without_tf32(), preserve_state(self._snapshot, self._runner.parameters()):
            try:
                return sorted(copy_context().run(self._check), key=lambda found: bool(found.logged))
            except UsageError:
                raise
            except Exception as error:  # If the module itself is at fault, it fails again on the whole batch.
                if is_out_of_memory(error):
                    raise
                return [dependence.fails_on_part(error)]

    def _check(self) -> list[Dependence]:
        halves = split_in_two(self._sample.rows)
        together = self._run(self._sample, [self._sample.rows], {})
        written = self._snapshot.written_tensors()
        apart = self._run(self._sample, halves, {})
        mixing = find_mixing(together.observations[0], apart.observations)
        findings = [mixing] if mixing is not None else []
        if written:
            findings.append(dependence.changes_state(min(written)))

        observations = together.observations + apart.observations
        verdicts = []
        for rows_vary_fastest in (False, True):
            axes = find_row_axes([observation.part for observation in observations], rows_vary_fastest)
            if any(axes.values()):
                apart = self._run(self._sample, halves, axes)
            verdicts.append((list(self._compare(together, apart)), axes))
            if not verdicts[-1][0] or not has_merged_axis(axes):
                break
        differences, axes = min(verdicts, key=lambda verdict: len(verdict[0]))
        self._profile.draw_axes.update(axes)
        self._profile.code_paths.update(*(observation.shapes for observation in observations))
        self._profile.logged_names.update(call.name for call in _log_calls(together.results + apart.results))
        self._profile.is_checked = True
        findings += differences
        if all(found.logged for found in findings):
            findings += self._follow_rows()
        return findings

    def _compare(self, together: _Pass, apart: _Pass) -> Iterator[Dependence]:
        """Yield what differs between the rows together and apart."""
        same = self._tolerance.same
        has_rules, unmergeable = self._learn_rules(together, apart) if self._infers else (False, [])
        changed = together.changes.keys() | apart.changes.keys()
        differing = {path for path in changed if not EXACT.same(together.changes.get(path), apart.changes.get(path))}
        self._profile.harmless_changes |= changed - differing
        if differing:
            yield dependence.changes_state(min(differing))
        if LOSS_OUTPUT in unmergeable:
            yield dependence.NOT_A_MEAN

        names = [key[1] for key in unmergeable if key[0] in ("log", "batch_size")]
        if not has_rules:
            names += self._differing_logs(together, apart)
        names += [
            name for name, state in together.metric_states.items() if not same(state, apart.metric_states.get(name))
        ]
        if names:
            yield dependence.logs_differ(tuple(dict.fromkeys(names)))
        if self._infers:
            has_unmergeable_output = any(key[0] == "output" for key in unmergeable)
            if has_unmergeable_output or not same(together.results[0].output, self._merged_output(apart, has_rules)):
                yield dependence.OUTPUT_DIFFERS

    def _follow_rows(self) -> Iterator[Dependence]:
        """Yield what the data flow shows to mix rows, whatever weight that has for now."""
        flows = []
        for rows in sample_rows(len(self._sample.rows), max_rows=len(self._sample.rows)):
            flows.append(RowFlow(len(rows)))
            sample = self._sample.with_batch(self._sample.batch.subset(rows))
            try:
                self._run(sample, [sample.rows], {}, flows[-1])
            except Exception as error:  # A step may refuse so few rows, or copies of them. The audit is left to tell.
                if is_out_of_memory(error):
                    raise
                return
        lines = flows[0].findings(flows[1]).lines
        for key, line in lines.items():
            if key == LOSS_OUTPUT or (self._infers and key[0] == "output"):
                yield dependence.mixes_rows_at(line)
        if names := tuple(key[1] for key in lines if key[0] == "log"):
            yield dependence.logs_differ(names)

    def _learn_rules(self, together: _Pass, apart: _Pass) -> tuple[bool, list[Any]]:
        """Choose each leaf's rule. Return whether there is one expression, and the keys of outputs with no rule."""
        profile = self._profile
        (expression,) = together.expressions
        profile.has_opaque_loss = expression.has_opaque_loss
        if any(other.signature != expression.signature for other in apart.expressions):
            profile.weights_by_rows = True
            loops_over_rows = all(len(other.nodes) < len(expression.nodes) for other in apart.expressions)
            return False, [] if loops_over_rows else [LOSS_OUTPUT]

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
        self._evaluation = expression.evaluate(merged, with_coefficients=False)
        return True, expression.outputs_using(failed)

    def _fits(self, rule: Rule, samples: Sequence[Sample], whole: Sample) -> bool:
        merged = merge(rule, samples)
        if rule in (Rule.CONSTANT, Rule.COUNT, Rule.INVERSE_COUNT) and not math.isnan(whole.value):
            return merged.is_valid and math.isclose(merged.value, whole.value, rel_tol=1e-6)
        return self._tolerance.same_number(merged.value, whole.value)

    def _merged_output(self, apart: _Pass, has_rules: bool) -> Any:
        merged = merge_outputs(apart.results)
        if not has_rules:
            return merged
        return whole_batch_output(merged, apart.results[0].output, self._evaluation.outputs, self._sample.is_training)

    def _differing_logs(self, together: _Pass, apart: _Pass) -> list[str]:
        """Return the names of the logged values that are not what merging by targets takes them to be."""
        whole, merged = (logs.merged_values(_log_calls(each.results)) for each in (together, apart))
        return [
            name for name, value in whole.items() if not self._tolerance.same_number(value, merged.get(name, value))
        ]

    def _run(self, sample: StepInput, split: Split, axes: RowAxes, flow: RowFlow | None = None) -> _Pass:
        self._snapshot.restore()
        watch = Watch(self._snapshot, axes, self._infers, None, self._profile.target_guess, is_check=True, flow=flow)
        self._runner.clear_gradients()
        self._runner.start_batch(is_split=False)
        results = [self._runner.run(replace(sample, watch=watch, skips_backward=True), rows) for rows in split]
        return _Pass(results, copy_changes(self._snapshot.changes()), self._runner.metrics.copy_states())


def _log_calls(results: Sequence[MicroBatchResult]) -> list[logs.LogCall]:
    return [call for result in results for call in result.log_calls]
