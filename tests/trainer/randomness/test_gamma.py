"""The gamma quantile against SciPy's, over all the uniform draws and shapes that a keyed draw may meet."""

import torch
from scipy.special import gammaincinv

from isobatch.randomness.gamma import gamma_quantile

SHAPES = torch.logspace(-4, 7, 111, dtype=torch.float64)
TAIL = torch.logspace(-24, -1, 47, base=2, dtype=torch.float64)
SHAPE, PROBABILITY = torch.meshgrid(SHAPES, torch.cat([TAIL, 1 - TAIL]), indexing="ij")


def test_it_is_scipys_beyond_the_precision_of_float32():
    expected = torch.as_tensor(gammaincinv(SHAPE.numpy(), PROBABILITY.numpy()))
    assert torch.allclose(gamma_quantile(SHAPE, PROBABILITY), expected, rtol=1e-8, atol=1e-300)
    assert not torch.allclose(gamma_quantile(SHAPE * 1.000001, PROBABILITY), expected, rtol=1e-8, atol=1e-300)


def test_an_element_does_not_depend_on_the_others():
    whole = gamma_quantile(SHAPE, PROBABILITY)
    rows = torch.stack([gamma_quantile(*row) for row in zip(SHAPE, PROBABILITY, strict=True)])
    assert torch.allclose(rows, whole, rtol=1e-12, atol=0)
