"""Compares what is merged from micro-batches, cut anywhere, with what torch computes on the whole batch."""

import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from isobatch.step.expression import LOSS_OUTPUT, Expression, Leaf, Operation, Rule, Sample, gradient_weight, merge
from support.properties import seeded

# A row is a value, and the number of targets that have it. A micro-batch may have no target at all.
VALUES = st.integers(-40, 40).map(lambda number: number / 10)
ROWS = st.tuples(VALUES, st.integers(0, 3))


def cut_batches(rows):
    return st.lists(st.lists(rows, min_size=1, max_size=4), min_size=1, max_size=4)


# Each takes the rows' values and their numbers of targets, and returns a leaf's value and its weight.
REDUCTIONS = {
    Rule.SUM: lambda values, targets: (values.sum(), 1),
    Rule.MEAN: lambda values, targets: (values.repeat_interleave(targets).mean(), targets.sum()),
    Rule.ROW_MEAN: lambda values, targets: (values.square().mean(), 1),
    Rule.CONSTANT: lambda values, targets: (0.25, 1),
    Rule.MAX: lambda values, targets: (values.max(), 1),
    Rule.MIN: lambda values, targets: (values.min(), 1),
    Rule.COUNT: lambda values, targets: (len(values), 1),
    Rule.INVERSE_COUNT: lambda values, targets: (1 / len(values), 1),
}


def tensors_of(rows):
    values, targets = zip(*rows, strict=True)
    return torch.tensor(values, dtype=torch.float64), torch.tensor(targets)


def joined(parts):
    return [row for part in parts for row in part]


def sample_of(rule, rows):
    value, weight = REDUCTIONS[rule](*tensors_of(rows))
    return Sample(float(value), float(weight), len(rows))


def is_close(found, expected):
    return found == pytest.approx(expected, rel=1e-9, abs=1e-9, nan_ok=True)


@seeded(60)
@given(cut_batches(ROWS), st.integers(1, 3))
def test_each_rule_gives_the_value_of_a_batch_that_has_the_micro_batches_so_many_times(parts, scale):
    for rule in Rule:
        merged = merge(rule, [sample_of(rule, rows) for rows in parts], scale)

        assert merged.is_valid, rule
        assert is_close(merged.value, sample_of(rule, joined(parts) * scale).value), rule


@seeded(40)
@given(cut_batches(st.tuples(st.sampled_from([1.0, -2.0, math.inf, -math.inf, math.nan]), st.integers(0, 2))))
@example(parts=[[(1.0, 1)], [(math.nan, 1)]])
def test_infinity_and_nan_reach_the_merged_value_as_they_do_the_whole_batchs(parts):
    for rule in Rule:
        merged = merge(rule, [sample_of(rule, rows) for rows in parts])

        assert is_close(merged.value, sample_of(rule, joined(parts)).value), rule


@seeded(30)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=4))
def test_a_constant_is_valid_only_if_every_micro_batch_has_the_same(values):
    merged = merge(Rule.CONSTANT, [Sample(value, 1, 2) for value in values])

    assert merged.is_valid == (len(set(values)) == 1)


# A formula is a rule, or a function with the formulas of its operands.
def ratio(first, second):
    return first / (1 + second.square())


REDUCED = st.sampled_from([Rule.SUM, Rule.MEAN, Rule.ROW_MEAN])
NUMBERS = st.sampled_from([Rule.CONSTANT, Rule.COUNT, Rule.INVERSE_COUNT])


def operations_on(formulas):
    return st.one_of(
        st.tuples(st.sampled_from([torch.add, torch.sub, torch.mul, ratio]), formulas, formulas),
        st.tuples(st.sampled_from([torch.mul, torch.div]), formulas, NUMBERS),
        st.tuples(st.sampled_from([torch.tanh, torch.square]), formulas),
    )


FORMULAS = operations_on(REDUCED | operations_on(REDUCED))


def compute(formula, values, targets):
    """Return the formula's value in plain torch."""
    if isinstance(formula, Rule):
        return REDUCTIONS[formula](values, targets)[0]
    function, *operands = formula
    return function(*(compute(operand, values, targets) for operand in operands))


def trace(formula, values, targets):
    """Return the formula as the node that tracing a step would give."""
    if isinstance(formula, Rule):
        value, weight = REDUCTIONS[formula](values, targets)
        return Leaf(formula.name, value, (formula,), weight)
    function, *operands = formula
    return Operation(function, (tuple(trace(operand, values, targets) for operand in operands), {}))


def backward_with_weights(expression, coefficients, row_count):
    """Add one micro-batch's share to the gradient."""
    for leaf, coefficient in zip(expression.leaves, coefficients, strict=True):
        weight = gradient_weight(leaf.rules[0], leaf, row_count)
        if isinstance(leaf.value, torch.Tensor) and weight:
            (coefficient * float(weight) * leaf.value).backward(retain_graph=True)


@seeded(60)
@given(FORMULAS, cut_batches(ROWS).filter(lambda parts: any(targets for _, targets in joined(parts))))
def test_any_arithmetic_on_reductions_has_the_whole_batchs_value_and_gradient(formula, parts):
    values, targets = tensors_of(joined(parts))
    values.requires_grad_()
    whole_loss = compute(formula, values, targets)
    (whole_gradient,) = torch.autograd.grad(whole_loss, values)

    row_counts = [len(rows) for rows in parts]
    pieces = zip(values.split(row_counts), targets.split(row_counts), strict=True)
    expressions = [Expression({LOSS_OUTPUT: trace(formula, *piece)}) for piece in pieces]
    samples = map(Expression.samples, expressions, row_counts)
    by_leaf = zip(expressions[0].leaves, *samples, strict=True)
    merged = [merge(leaf.rules[0], leaf_samples) for leaf, *leaf_samples in by_leaf]
    evaluation = expressions[0].evaluate(merged, with_coefficients=True)
    for expression, row_count in zip(expressions, row_counts, strict=True):
        backward_with_weights(expression, evaluation.coefficients, row_count)

    assert is_close(evaluation.outputs[LOSS_OUTPUT], whole_loss.item())
    assert is_close(values.grad.tolist(), whole_gradient.tolist())
