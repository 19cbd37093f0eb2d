"""Weights a micro-batch's loss by what its expression shows, for a module that has no `count_targets`.

The right weights depend on totals that are known only after the last micro-batch. So they are predicted from the
first one, and the gradient is multiplied at the end by the factor by which they were all wrong. If they were wrong by
different factors, as with two terms that count different things, the batch must run again with the true weights.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from isobatch.batches.batch import LOSS
from isobatch.step.expression import LOSS_OUTPUT, Expression, Leaf, Node, Rule, Sample, gradient_weight, like, merge
from isobatch.step.logs import LogCall
from isobatch.step.loss import loss_terms
from isobatch.step.trace import Trace
from isobatch.transfer import ToHost

Rules = tuple[Rule, ...]
"""The rule of each of an expression's leaves."""

_BATCH_SIZE_RULES = (Rule.CONSTANT, Rule.SUM)


@dataclass
class InferredLoss:
    """Turns each micro-batch's expression into the loss to backpropagate.

    Attributes:
        coefficients: The factor of each leaf. If none are given, they are predicted from the first micro-batch,
            as tensors on the device.
        reads_weights: Whether to wait for a GPU to say what each mean counted, and leave out a mean over nothing.
            Otherwise it gets a weight of 0, which is enough unless its gradient is NaN.
        used_leaves: The leaves whose gradient has been added to the parameters.
    """

    rules_by_signature: Mapping[Hashable, Rules]
    total_rows: int
    coefficients: list[Any] | None = None
    reads_weights: bool = True
    used_leaves: set[int] = field(default_factory=set)

    def weighted_loss(self, expression: Expression, row_count: int) -> Tensor | None:
        """Return a loss whose gradient is the micro-batch's share. Return None if there is none."""
        rules = self.rules_by_signature[expression.signature]
        if self.coefficients is None:
            self.coefficients = self._predict(expression, rules, row_count)
        if len(self.coefficients) != len(rules):
            return None  # It is another expression than the first micro-batch's, which the guard will find.

        loss = None
        in_loss = expression.leaves_of_loss
        for index, (leaf, rule) in enumerate(zip(expression.leaves, rules, strict=True)):
            if index in in_loss and isinstance(leaf.value, Tensor) and leaf.value.requires_grad:
                weight = gradient_weight(rule, leaf, row_count)
                is_unknown = isinstance(weight, Tensor) and not weight.is_cpu and not self.reads_weights
                if is_unknown or weight:  # A mean over nothing is NaN.
                    self.used_leaves.add(index)
                    value = leaf.value.reshape(()).to(torch.promote_types(leaf.value.dtype, torch.float32))
                    term = value * (weight * self.coefficients[index])
                    loss = term if loss is None else loss + term
        return loss

    def move_coefficients(self, to_host: ToHost) -> None:
        """Fetch the coefficients that were predicted."""
        if self.coefficients is not None:
            self.coefficients = [to_host(coefficient) for coefficient in self.coefficients]

    def find_empty_leaves(self, by_micro_batch: Sequence[Sequence[Sample]]) -> bool:
        """Return whether a used leaf counted nothing in some micro-batch. One that did so in all is no longer used."""
        weights = {index: [samples[index].weight for samples in by_micro_batch] for index in self.used_leaves}
        self.used_leaves = {index for index in self.used_leaves if any(weights[index])}
        return not all(all(each) for each in weights.values())

    def correction(self, true_coefficients: Sequence[float]) -> float | None:
        """Return the factor that makes the gradient right, or None if no single one does."""
        if self.coefficients is None or not self.used_leaves:
            return 1.0
        pairs = [(float(self.coefficients[index]), true_coefficients[index]) for index in self.used_leaves]
        if not all(math.isfinite(true) for _, true in pairs):
            return math.nan
        largest, true_of_largest = max(pairs, key=lambda pair: abs(pair[0]))
        factor = true_of_largest / largest if largest else 1.0
        is_common = all(math.isclose(used * factor, true, rel_tol=1e-6) for used, true in pairs)
        return factor if is_common else None

    def _predict(self, expression: Expression, rules: Rules, row_count: int) -> list[Any]:
        """Return the coefficients of a batch whose rows are all like this micro-batch's, without waiting for a GPU."""
        leaves = zip(expression.leaves, rules, strict=True)
        values, total_weights = zip(*(self._extrapolate(leaf, rule, row_count) for leaf, rule in leaves), strict=True)
        _, derivatives = expression.compute(values, with_derivatives=True, on_host=False)
        guess = 1 / self.total_rows
        coefficients: list[Any] = []
        for derivative, total_weight in zip(derivatives, total_weights, strict=True):
            if derivative is None:
                coefficients.append(0.0)
            else:
                coefficients.append((derivative.reshape(()) / total_weight).nan_to_num(guess, guess, guess))
        return coefficients

    def _extrapolate(self, leaf: Leaf, rule: Rule, row_count: int) -> tuple[Any, Any]:
        """Return a leaf's value and total weight in a batch whose rows are all like this micro-batch's.

        Without targets a micro-batch says nothing of the others, so it is taken to have one, of value 1.
        """
        scale = self.total_rows / row_count
        if not isinstance(leaf.value, Tensor):
            number = (leaf.value or 1) if rule is Rule.SUM else leaf.value
            merged = merge(rule, [Sample(number, 1, row_count)], scale)
            return like(leaf.value, merged.value), merged.total_weight

        value = leaf.value.detach()
        if value.is_floating_point() or rule in (Rule.SUM, Rule.COUNT, Rule.INVERSE_COUNT):
            value = value.double()
        if rule is Rule.SUM:
            return scale * torch.where(value == 0, 1, value), 1
        if rule is Rule.MEAN and isinstance(leaf.weight, Tensor):
            has_targets = leaf.weight != 0
            return value.where(has_targets, 1), scale * leaf.weight.double().where(has_targets, 1)
        if rule is Rule.MEAN:
            return (value, scale * leaf.weight) if leaf.weight else (torch.ones_like(value), scale)
        if rule in (Rule.COUNT, Rule.INVERSE_COUNT):
            value = value * scale if rule is Rule.COUNT else value / scale
        return value, self.total_rows


def expression_of(trace: Trace, output: Any, log_calls: Sequence[LogCall], is_training: bool) -> Expression:
    """Return the expression of a pass's loss, of the other scalars that it returned, and of those that it logged."""
    outputs: dict[Hashable, Node] = {}
    for name, value in _returned_scalars(output).items():
        outputs[_output_key(name, is_training)] = trace.node_of(value)
    occurrences: Counter[str] = Counter()
    for call in log_calls:
        index = occurrences[call.name]
        occurrences[call.name] += 1
        if call.node is not None:
            outputs["log", call.name, index] = call.node
            if call.options.get("batch_size") is not None:
                outputs["batch_size", call.name, index] = trace.node_of(call.options["batch_size"], _BATCH_SIZE_RULES)
    return Expression(outputs)


def whole_batch_output(merged: Any, own: Any, values: Mapping[Hashable, float], is_training: bool) -> Any:
    """Return the micro-batches' `merged` output with the whole batch's scalars. `own` is one micro-batch's output."""
    scalars: dict[str, Any] = {}
    for name, original in _returned_scalars(own).items():
        value = values[_output_key(name, is_training)]
        if isinstance(original, Tensor):
            scalars[name] = torch.full_like(original, value)
        else:
            scalars[name] = int(value) if isinstance(original, int) and value.is_integer() else value
    if not scalars:
        return merged
    return {**merged, **scalars} if isinstance(merged, Mapping) else scalars[LOSS]


def whole_batch_logs(calls: Sequence[LogCall], values: Mapping[Hashable, float], total_rows: int) -> list[LogCall]:
    """Return all micro-batches' calls of `self.log` as the whole batch would have made them. Metrics' stay apart."""
    whole_calls = {}
    for call in calls:
        key = (call.name, call.occurrence)
        if call.metric_call is None and key not in whole_calls:
            options = call.options | {"batch_size": values.get(("batch_size", *key))}
            whole_calls[key] = replace(
                call, value=values[("log", *key)], options=options, row_count=total_rows, target_count=total_rows
            )
    return [*whole_calls.values(), *(call for call in calls if call.metric_call is not None)]


def _output_key(name: str, is_training: bool) -> Hashable:
    return LOSS_OUTPUT if name == LOSS and is_training else ("output", name)


def _returned_scalars(output: Any) -> dict[str, Any]:
    """Return the scalars that a step returned, alone or as the values of a dict."""
    scalars = {}
    for name, value in loss_terms(output).items():
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        is_loss_of_one_element = (
            name == LOSS and isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad
        )
        if is_number or is_loss_of_one_element or (isinstance(value, Tensor) and value.ndim == 0):
            scalars[name] = value
    return scalars
