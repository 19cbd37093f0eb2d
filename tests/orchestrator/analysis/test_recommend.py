"""Compares the fitted exponent with a planted one, and checks when no rate is given."""

import numpy as np
import pytest

from isosweep.analysis.params import BatchAndLrParams
from isosweep.analysis.recommend import recommend_lr
from support import planted
from support.planted import PARAMS, RANGES
from support.service import sweep

SEEDS = range(1000, 1300)


def within(value, interval):
    return interval[0] <= value <= interval[1]


@pytest.mark.parametrize(("shape", "count"), [("parabola", 16), ("parabola", 40), ("cliff", 40), ("plateau", 40)])
def test_the_interval_holds_the_planted_exponent_about_as_often_as_it_says(shape, count):
    exponents = [(0, 0.3, 0.7, 1)[seed % 4] for seed in SEEDS]
    found = [
        (exponent, recommend_lr(PARAMS, planted.trials(seed, exponent, shape, count), 128))
        for seed, exponent in zip(SEEDS, exponents, strict=True)
    ]
    conclusive = [(exponent, answer) for exponent, answer in found if answer.cannot_tell is None]
    held = np.mean([within(exponent, answer.exponent_interval) for exponent, answer in conclusive])
    rate_held = np.mean([within(planted.best_lr(128, exponent), answer.lr_interval) for exponent, answer in conclusive])
    print(
        f"{shape}, {count} trials: {len(conclusive)} conclusive, exponent held in {held:.0%}, rate in {rate_held:.0%}"
    )
    assert len(conclusive) > 0.9 * len(found) and 0.82 <= held <= 0.97 and 0.78 <= rate_held <= 0.97
    assert np.mean([within(exponent + 0.4, answer.exponent_interval) for exponent, answer in conclusive]) < 0.15


def test_the_rules_stand_beside_the_fit_and_a_far_batch_is_flagged():
    near, far = (recommend_lr(PARAMS, planted.trials(1, 0.5, count=80), batch) for batch in (400, 8000))
    assert near.lr == pytest.approx(planted.best_lr(400, 0.5), rel=0.1) and not near.warnings
    assert {name: rule.agrees for name, rule in near.rules.items()} == {"linear": False, "sqrt": True}
    assert "far outside" in far.warnings[0]


def test_a_metric_to_maximise_a_scaled_rate_and_another_parameter_do_not_mislead_it():
    training = {"budget": {"updates": 1}, "lr_scaling": {"rule": "linear", "reference_batch": 64}}
    parameters = RANGES | {"act": {"values": ["relu", "gelu"]}}
    params = BatchAndLrParams.find(
        sweep(parameters=parameters, training=training, metric={"name": "v", "goal": "maximize"})
    )
    trials = planted.trials(2, 0.3, count=60, noise=0.01)
    for trial in trials:
        trial.params["lr"] /= trial.params["notional_batch"] / 64
        trial.params["act"] = ("relu", "gelu")[trial.number % 2]
        trial.value = 5 * (trial.number % 2) - trial.value
    assert recommend_lr(params, trials, 64).exponent_interval == pytest.approx((0.3, 0.3), abs=0.05)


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
    found = recommend_lr(PARAMS, planted.trials(3, 0.5, **options), 64)
    assert reason in found.cannot_tell and found.lr is found.exponent is None


def test_noise_alone_seldom_gives_a_rate():
    answers = [recommend_lr(PARAMS, planted.trials(seed, 0.5, noise=1e3), 64) for seed in SEEDS]
    assert np.mean([answer.lr is not None for answer in answers]) < 0.05
