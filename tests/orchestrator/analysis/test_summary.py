"""Checks the advice to widen a range, and the parameters' importances."""

import pytest

from isosweep.analysis import summary
from isosweep.protocol.operator_api import SweepHistory
from isosweep.protocol.records import TrialRecord, TrialWithCurve
from support.planted import RANGES
from support.service import sweep


@pytest.mark.parametrize(
    ("parameter", "value", "advice"),
    [
        (RANGES["lr"], 1.5e-2, "Widen it upwards: raise its max"),
        (RANGES["lr"], 6e-5, "Widen it downwards: lower its min"),
        (RANGES["lr"], 1e-3, None),
        ({"values": [32, 8, 16]}, 8, "add smaller values"),
        ({"values": [32, 8, 16]}, 16, None),
        ({"min": 0.0, "max": 0.5}, 0.01, None),
        ({"value": 3}, 3, None),
    ],
)
def test_a_best_point_at_an_edge_says_which_way_to_widen(parameter, value, advice):
    best = TrialRecord(number=0, state="complete", params={"x": value}, value=1)
    spec = sweep(parameters={"x": parameter})
    beaten = best.model_copy(update={"params": {"x": 0.25}})
    found = list(summary.edge_warnings(spec, best, [best, beaten]))
    assert not list(summary.edge_warnings(spec, best, [best]))
    assert [advice in line for line in found] == ([] if advice is None else [True])


def test_the_command_that_goes_on_from_a_sweep_is_given_once_for_all_edges():
    spec = sweep(method="bayes", name="my sweep", parameters={"x": {"min": 1, "max": 9}, "y": {"min": 1, "max": 9}})
    best = TrialRecord(number=0, state="complete", params={"x": 9, "y": 1}, value=1)
    beaten = best.model_copy(update={"params": {"x": 5, "y": 5}})
    found = summary.edge_warnings(spec, best, [best, beaten])
    assert [line.endswith("sweep launch FILE --from 'my sweep'") for line in found] == [False, False, True]


def test_a_conditional_parameter_has_an_importance_too():
    momentum = {"min": 0.0, "max": 1.0, "when": {"optimizer": "sgd"}}
    parameters = {"optimizer": {"values": ["sgd", "adam"]}, "momentum": momentum, "idle": {"min": 0.0, "max": 1.0}}
    spec = sweep(parameters=parameters, run_cap=60)
    trials = [
        TrialWithCurve(number=number, state="complete", params=params, value=params.get("momentum", 0.9), curve=[])
        for number, params in enumerate(map(spec.sample, range(60)))
    ]
    shares = summary.param_importances(SweepHistory.model_construct(sweep=spec, trials=trials))
    assert shares["momentum"] > 2 * shares["idle"] and sum(shares.values()) == pytest.approx(1)
