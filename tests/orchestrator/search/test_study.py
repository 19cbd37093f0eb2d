"""Tests the translation of parameters into Optuna's terms."""

import pytest

from support.search import SearchDriver


@pytest.mark.parametrize("method", ["grid", "bayes"])
def test_awkward_choices_come_back_as_they_were_written(method):
    values = [1, True, None, [1, 2], {"a": "b"}, "1"]
    driver = SearchDriver(method=method, parameters={"x": {"values": values}})
    trials = driver.run(60 if method == "bayes" else 6, lambda params: {"state": "complete", "value": 0})
    assert {repr(trial.params["x"]) for trial in trials} == set(map(repr, values))
    assert repr([driver.space.params(driver.space.frozen(t).params) for t in trials]) == repr(
        [t.params for t in trials]
    )
