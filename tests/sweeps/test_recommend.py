"""The fitted exponent against a planted one, and when no rate is given."""

import numpy as np
import pytest

from isosweep.analysis import recommend, summary
from isosweep.analysis.recommend import BatchAndLrParams
from isosweep.protocol.records import TrialRecord
from support import planted
from support.planted import AXES, RANGES
from support.service import sweep

SWEEPS = range(1000, 1300)


def within(value, interval):
    return interval[0] <= value <= interval[1]


@pytest.mark.parametrize(("wall", "count"), [("parabola", 16), ("parabola", 40), ("cliff", 40), ("plateau", 40)])
def test_the_interval_holds_the_planted_exponent_about_as_often_as_it_says(wall, count):
    exponents = [(0, 0.3, 0.7, 1)[seed % 4] for seed in SWEEPS]
    found = [
        (exponent, recommend.recommend(AXES, planted.trials(seed, exponent, wall, count), 128))
        for seed, exponent in zip(SWEEPS, exponents, strict=True)
    ]
    told = [(exponent, answer) for exponent, answer in found if answer.cannot_tell is None]
    held = np.mean([within(exponent, answer.exponent_interval) for exponent, answer in told])
    rate_held = np.mean([within(planted.best_rate(128, exponent), answer.lr_interval) for exponent, answer in told])
    print(f"{wall}, {count} trials: {len(told)} told, exponent held in {held:.0%}, rate in {rate_held:.0%}")
    assert len(told) > 0.9 * len(found) and 0.82 <= held <= 0.97 and 0.78 <= rate_held <= 0.97
    assert np.mean([within(exponent + 0.4, answer.exponent_interval) for exponent, answer in told]) < 0.15


def test_the_rules_stand_beside_the_fit_and_a_far_batch_is_flagged():
    near, far = (recommend.recommend(AXES, planted.trials(1, 0.5, count=80), batch) for batch in (400, 8000))
    assert near.lr == pytest.approx(planted.best_rate(400, 0.5), rel=0.1) and not near.warnings
    assert {name: rule.agrees for name, rule in near.rules.items()} == {"linear": False, "sqrt": True}
    assert "far outside" in far.warnings[0]


def test_a_metric_to_maximise_a_scaled_rate_and_another_parameter_do_not_mislead_it():
    training = {"budget": {"updates": 1}, "lr_scaling": {"rule": "linear", "reference_batch": 64}}
    parameters = RANGES | {"act": {"values": ["relu", "gelu"]}}
    axes = BatchAndLrParams.of(
        sweep(parameters=parameters, training=training, metric={"name": "v", "goal": "maximize"})
    )
    trials = planted.trials(2, 0.3, count=60, noise=0.01)
    for trial in trials:
        trial.params["lr"] /= trial.params["notional_batch"] / 64
        trial.params["act"] = ("relu", "gelu")[trial.number % 2]
        trial.value = 5 * (trial.number % 2) - trial.value
    assert recommend.recommend(axes, trials, 64).exponent_interval == pytest.approx((0.3, 0.3), abs=0.05)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"count": 7}, "There are 7"),
        ({"batches": (64, 64)}, "much the same notional_batch"),
        ({"rates": (1e-6, 1e-4)}, "Try higher rates"),
        ({"rates": (1e-2, 1)}, "Try lower rates"),
        ({"rates": (1e-3, 1e-3)}, "both sides"),
    ],
)
def test_it_says_when_the_trials_cannot_tell(options, reason):
    found = recommend.recommend(AXES, planted.trials(3, 0.5, **options), 64)
    assert reason in found.cannot_tell and found.lr is found.exponent is None


def test_noise_alone_seldom_gives_a_rate():
    answers = [recommend.recommend(AXES, planted.trials(seed, 0.5, noise=1e3), 64) for seed in SWEEPS]
    assert np.mean([answer.lr is not None for answer in answers]) < 0.05


def test_a_programs_usual_names_are_found():
    names = {"optim.learning-rate": RANGES["lr"], "eval.batch_size": {"value": 8}, "batch_size": {"values": [8, 16]}}
    axes = BatchAndLrParams.of(sweep(recipe=None, program="t.py", parameters=names))
    assert (axes.batch, axes.rate) == ("batch_size", "optim.learning-rate")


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
    spec, beaten = sweep(parameters={"x": parameter}), best.model_copy(update={"params": {"x": 0.25}})
    found = list(summary.edges(spec, best, [best, beaten]))
    assert not list(summary.edges(spec, best, [best]))
    assert [advice in line for line in found] == [True] * (advice is not None)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_conditional_parameter_has_an_importance_too(service):
    momentum = {"min": 0.0, "max": 1.0, "when": {"optimizer": "sgd"}}
    parameters = {"optimizer": {"values": ["sgd", "adam"]}, "momentum": momentum, "idle": {"min": 0.0, "max": 1.0}}
    service.submit(parameters=parameters, run_cap=60)
    while held := service.lease():
        service.complete(held, held.params.get("momentum", 0.9))
    shares = summary.importances(service.operator.chronicle(None))
    assert shares["momentum"] > 2 * shares["idle"] and sum(shares.values()) == pytest.approx(1)
