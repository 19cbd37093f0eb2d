import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.stats import multivariate_normal

from isosweep.search.curve_model import CurveModel, Kernel, Points, fit_kernel, negative_log_likelihood

LOGARITHMS = np.log([1.2, 0.3, 0.1, 0.02, 2.0, 0.4, 0.9, 0.6])
KERNEL = Kernel.from_logarithms(LOGARITHMS)


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    seen = Points(rng.random((6, 3)).repeat(2, axis=0), np.log(rng.uniform(0.1, 1, 12)))
    return seen, rng.normal(size=12)


def covariance_with_noise(seen):
    return KERNEL.between(seen, seen) + (KERNEL.noise + 1e-6) * np.eye(len(seen.times))


def test_the_likelihood_is_scipys_and_its_gradient_is_that_of_finite_differences(data):
    seen, losses = data
    value, gradient = negative_log_likelihood(KERNEL, seen, losses)
    constant = len(losses) * np.log(2 * np.pi) / 2
    assert value + constant == pytest.approx(-multivariate_normal(cov=covariance_with_noise(seen)).logpdf(losses))

    def value_at(logarithms):
        return negative_log_likelihood(Kernel.from_logarithms(logarithms), seen, losses)[0]

    assert gradient == pytest.approx(approx_fprime(LOGARITHMS, value_at, 1e-7), rel=1e-3, abs=1e-4)
    assert gradient != pytest.approx(approx_fprime(LOGARITHMS + 0.1, value_at, 1e-7), rel=1e-3, abs=1e-4)


def test_predictions_and_draws_follow_the_conditional_normal_distribution(data):
    seen, losses = data
    ends = Points.at_end(np.vstack([seen.positions[0], [0.5, 0.5, 0.5]]))
    gain = KERNEL.between(ends, seen) @ np.linalg.inv(covariance_with_noise(seen))
    covariance = KERNEL.between(ends, ends) - gain @ KERNEL.between(seen, ends)

    model = CurveModel(KERNEL, seen, losses)
    mean, deviation = model.predict(ends.positions)
    assert mean == pytest.approx(gain @ losses)
    assert deviation**2 == pytest.approx(np.diag(covariance))
    assert deviation**2 != pytest.approx(KERNEL.variance_at_end(ends.positions), rel=0.1)
    draws = model.sample(ends.positions, 40_000, np.random.default_rng(0))
    assert np.cov(draws.T) == pytest.approx(covariance, abs=0.03)


def test_a_parameter_that_does_not_matter_gets_the_longer_length_scale():
    positions = np.random.default_rng(0).random((40, 2))
    lengths = fit_kernel(Points.at_end(positions), np.sin(9 * positions[:, 0])).lengths
    assert lengths[1] > 3 * lengths[0]
