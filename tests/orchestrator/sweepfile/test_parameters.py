"""Tests a parameter's distributions against what W&B's search engine gives at five quantiles."""

from typing import get_args

import pytest

from isosweep.sweepfile.parameters import DistributionName, Parameter

QUANTILES = [0.001, 0.25, 0.5, 0.75, 0.999]
EXPONENTS = [0.00676495, 0.0183156, 0.0497871, 0.135335, 0.366411]
DECADES = [1.00925e-5, 1e-4, 1e-3, 1e-2, 0.0990832]
WANDB_VALUES = [
    ("constant", {"value": [1, None]}, [[1, None]] * 5),
    ("categorical", {"values": ["a", "b", "c"]}, list("aabcc")),
    ("categorical_w_probabilities", {"values": ["a", "b", "c"], "probabilities": [0.1, 0.3, 0.6]}, list("abccc")),
    ("int_uniform", {"min": 1, "max": 4}, [1, 1, 2, 3, 4]),
    ("uniform", {"min": 1, "max": 4}, [1.003, 1.75, 2.5, 3.25, 3.997]),
    ("q_uniform", {"min": 10, "max": 100, "q": 32}, [0, 32, 64, 64, 96]),
    ("log_uniform", {"min": -5, "max": -1}, EXPONENTS),
    ("log_uniform_values", {"min": 1e-5, "max": 0.1}, DECADES),
    ("q_log_uniform", {"min": 0, "max": 5, "q": 1}, [1, 3, 12, 43, 148]),
    ("q_log_uniform_values", {"min": 32, "max": 256, "q": 8}, [32, 56, 88, 152, 256]),
    ("inv_log_uniform", {"min": 1, "max": 5}, EXPONENTS),
    ("inv_log_uniform_values", {"min": 1e-5, "max": 0.1}, DECADES),
    ("normal", {}, [-3.09023, -0.67449, 0.0, 0.67449, 3.09023]),
    ("q_normal", {"mu": 10, "sigma": 4, "q": 2}, [-2, 8, 10, 12, 22]),
    ("log_normal", {}, [0.0454914, 0.509416, 1.0, 1.96303, 21.9822]),
    ("q_log_normal", {}, [0, 1, 1, 2, 22]),
    ("beta", {"a": 2, "b": 5}, [0.00825549, 0.161163, 0.26445, 0.389479, 0.818614]),
    ("q_beta", {"a": 2, "b": 5, "q": 0.25}, [0.0, 0.25, 0.25, 0.5, 0.75]),
]


def test_all_are_covered():
    assert [kind for kind, _, _ in WANDB_VALUES] == list(get_args(DistributionName))


@pytest.mark.parametrize(("kind", "keys", "expected"), WANDB_VALUES, ids=[row[0] for row in WANDB_VALUES])
def test_values_are_wandbs(kind, keys, expected):
    parameter = Parameter(distribution=kind, **keys)
    found = [parameter.value_at(quantile) for quantile in QUANTILES]
    assert list(map(type, found)) == list(map(type, expected))
    assert found == (pytest.approx(expected, rel=1e-5) if isinstance(expected[0], float) else expected)
    if isinstance(expected[0], float) and not parameter.is_quantised:
        assert list(map(parameter.quantile_of, expected)) == pytest.approx(QUANTILES, abs=1e-5)


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({"value": None}, "constant"),
        ({"values": [1]}, "categorical"),
        ({"values": [1], "probabilities": [1]}, "categorical_w_probabilities"),
        ({"min": 1, "max": 2}, "int_uniform"),
        ({"min": 1.0, "max": 2.0}, "uniform"),
    ],
)
def test_a_distribution_is_inferred(keys, kind):
    assert Parameter(**keys).kind == kind


@pytest.mark.parametrize(
    ("keys", "cells"),
    [
        ({"distribution": "q_uniform", "min": 0, "max": 8, "q": 2}, [0, 2, 4, 6]),
        ({"distribution": "q_uniform", "min": 1, "max": 8, "q": 2}, [1, 3, 5, 7]),
        ({"min": 1, "max": 3}, [1, 2, 3]),
        ({"values": [1, 1.0, True, "1"]}, [1, True, "1"]),
    ],
)
def test_a_grids_axis_is_wandbs(keys, cells):
    assert repr(Parameter(**keys).grid()) == repr(cells)
