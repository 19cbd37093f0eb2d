"""Tests that a search does not repeat itself."""

import pytest

from support.search import SearchDriver


@pytest.mark.parametrize("method", ["grid", "random", "qmc", "bayes", "cmaes", "gp"])
def test_no_point_is_repeated_until_all_are_tried_and_a_condition_switches_a_parameter_off(method):
    parameters = {
        "momentum": {"values": [0, 0.9, 0.99], "when": {"optimizer": ["sgd", "rmsprop"]}},
        "nesterov": {"values": [True, False], "when": {"momentum": 0.9, "optimizer": "sgd"}},
        "optimizer": {"values": ["sgd", "adam", "rmsprop", "never"], "probabilities": [0.01, 0.98, 0.01, 0]},
        "layers": {"min": 1, "max": 2},
    }
    kinds = [{"optimizer": "adam"}, *({"optimizer": "rmsprop", "momentum": m} for m in (0, 0.9, 0.99))]
    kinds += [{"optimizer": "sgd", "momentum": m} for m in (0, 0.99)]
    kinds += [{"optimizer": "sgd", "momentum": 0.9, "nesterov": flag} for flag in (True, False)]
    points = [kind | {"layers": layers} for kind in kinds for layers in (1, 2)]
    driver = SearchDriver(method=method, parameters=parameters)
    tried = [t.params for t in driver.run(18, lambda params: {"state": "complete", "value": params["layers"]})]
    assert all(tried[:16].count(point) == 1 for point in points) and all(point in points for point in tried[16:])
    assert "random" not in {trial.sampler for trial in driver.trials[3:]} or method == "random"
