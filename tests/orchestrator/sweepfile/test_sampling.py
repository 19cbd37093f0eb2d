"""Tests grid, random and quasi-random samples."""

import math
import statistics

import pytest

from support.service import sweep as make_sweep


@pytest.mark.parametrize("method", ["random", "qmc"])
def test_draws_follow_the_distribution(method):
    sweep = make_sweep(method=method, parameters={"x": {"distribution": "beta", "a": 2, "b": 5}})
    quartiles = statistics.quantiles(sweep.sample(number)["x"] for number in range(3000))
    assert quartiles == pytest.approx([0.161163, 0.26445, 0.389479], abs=0.012)


def test_samples_follow_their_distributions(read_sweep, tmp_path):
    sweep = read_sweep()
    samples = [sweep.sample(number) for number in range(2000)]
    assert sweep.name == f"{tmp_path.name}-s"
    quartiles = statistics.quantiles(math.log10(sample["lr"]) for sample in samples)
    assert quartiles == pytest.approx([-3.5, -3, -2.5], abs=0.07)
    assert {repr(sample["notional_batch"]) for sample in samples} == {str(size) for size in range(16, 129, 4)}


def test_a_grid_has_each_cell_once_in_wandbs_order(read_sweep):
    axes = "parameters: {b: {values: [x, y, x]}, a: {distribution: q_uniform, min: 1, max: 5, q: 2}}\n"
    sweep = read_sweep(f"recipe: m:f\nmethod: grid\nmetric: {{name: v}}\ntraining: {{budget: {{updates: 1}}}}\n{axes}")
    assert [tuple(sweep.sample(n).values()) for n in range(sweep.trial_limit)] == [
        ("x", 1),
        ("y", 1),
        ("x", 3),
        ("y", 3),
    ]
