"""Compares the advice for a longer budget with a planted trend, whose exponents are not those of the priors."""

import numpy as np
import pytest
from ruamel.yaml import YAML

from isosweep.analysis.budget_trend import recommend_for_budget
from isosweep.analysis.exports import as_sweep_file_for_budget
from isosweep.analysis.params import BatchAndLrParams
from isosweep.errors import InputError
from isosweep.protocol.records import TrialWithCurve
from support import planted
from support.service import sweep

RUNGS = [1000, 4000, 16000]
LADDER = BatchAndLrParams.find(sweep(parameters=planted.RANGES, run_cap=48, training={"budget": {"units": RUNGS}}))
LONG = 64000


def ladder_trials(seed=0, rungs=RUNGS, count=48, batches=(16, 256), rates=(5e-5, 2e-2), **options):
    random = np.random.default_rng(seed)
    trials = []
    for number in range(count):
        budget = rungs[number % len(rungs)]
        batch, lr = (float(np.exp(random.uniform(*np.log(ends)))) for ends in (batches, rates))
        value = planted.loss_at_budget(batch, lr, budget, **options) + random.normal(0, 0.01)
        params = {"notional_batch": round(batch), "lr": lr}
        curve = [value + 1, value + 0.3, value]
        trials.append(
            TrialWithCurve(number=number, state="complete", params=params, budget=budget, value=value, curve=curve)
        )
    return trials


def assert_finds_the_planted_best(advice, **exponents):
    batch, lr = planted.best_for_budget(LONG, **exponents)
    assert advice.batch == pytest.approx(batch, rel=0.3) and advice.lr == pytest.approx(lr, rel=0.3)
    assert advice.batch_interval[0] < batch < advice.batch_interval[1] < 4 * advice.batch_interval[0]
    assert advice.lr_interval[0] < lr < advice.lr_interval[1] < 4 * advice.lr_interval[0]


@pytest.mark.parametrize("exponents", [{}, {"batch_exponent": 0, "lr_exponent": 0.25}])
def test_it_finds_the_best_at_four_times_the_top_rung(exponents):
    advice = recommend_for_budget(LADDER, ladder_trials(**exponents), LONG)
    assert_finds_the_planted_best(advice, **exponents)
    assert isinstance(advice.batch, int) and not advice.warnings
    short_batch, short_lr = planted.best_for_budget(RUNGS[0], **exponents)
    assert not (advice.batch == pytest.approx(short_batch, rel=0.5) and advice.lr == pytest.approx(short_lr, rel=0.5))


def test_trials_that_diverged_or_blew_up_do_not_mislead_it():
    trials = ladder_trials(1, count=60, shape="cliff")
    for trial in trials:
        if trial.params["lr"] > 8e-3:
            trial.state, trial.cause, trial.value = "failed", "diverged", None
        elif trial.params["lr"] > 4e-3 or trial.number % 20 == 7:
            trial.value = 1e9
    assert_finds_the_planted_best(recommend_for_budget(LADDER, trials, LONG))


def test_pruned_trials_count_although_their_values_are_from_less_data():
    trials = ladder_trials(2)
    for rung in RUNGS:
        for trial in sorted((trial for trial in trials if trial.budget == rung), key=lambda trial: trial.value)[2:]:
            trial.state, trial.curve = "pruned", trial.curve[: 1 + trial.number % 2]
            trial.value = trial.curve[-1]
    advice = recommend_for_budget(LADDER, trials, LONG)
    batch, lr = planted.best_for_budget(LONG)
    assert (
        advice.trials == 48
        and advice.batch == pytest.approx(batch, rel=0.5)
        and advice.lr == pytest.approx(lr, rel=0.5)
    )
    complete = [trial for trial in trials if trial.state == "complete"]
    assert "there are 6" in recommend_for_budget(LADDER, complete, LONG).cannot_tell


def test_a_fixed_batch_gets_its_own_rate_and_a_far_budget_is_flagged():
    advice = recommend_for_budget(LADDER, ladder_trials(3), 20 * RUNGS[-1], batch=32)
    best_batch, lr_at_best = planted.best_for_budget(20 * RUNGS[-1])
    assert advice.batch == 32 and advice.batch_interval is None
    assert advice.lr == pytest.approx(lr_at_best * (32 / best_batch) ** 0.5, rel=0.35)
    assert "far beyond the trials" in advice.warnings[0]


def test_it_says_what_one_budget_one_batch_or_too_low_rates_cannot_show():
    one_budget = recommend_for_budget(LADDER, ladder_trials(rungs=[1000]), LONG)
    assert (
        "cannot show what is best for another" in one_budget.cannot_tell and one_budget.lr is one_budget.batch is None
    )
    narrow = recommend_for_budget(LADDER, ladder_trials(batches=(64, 64), rates=(1e-5, 1e-4)), LONG)
    assert narrow.batch == 64 and "Every trial had notional_batch 64" in narrow.warnings[0]
    assert "higher than any that was tried" in narrow.warnings[1]


def test_a_scripts_budget_is_a_parameter_which_may_differ_in_every_trial():
    parameters = planted.RANGES | {"tokens": {"min": 1000, "max": 16000}}
    script = sweep(recipe=None, program="train.py", parameters=parameters, metric={"name": "v", "goal": "maximize"})
    trials = ladder_trials(4, rungs=np.geomspace(1000, 16000, 48).round().tolist())
    for trial in trials:
        trial.params["tokens"], trial.budget, trial.value = trial.budget, None, -trial.value
    with pytest.raises(InputError, match="--budget-name one of"):
        BatchAndLrParams.find(script).require_names(with_budget=True)
    params = BatchAndLrParams.find(script, budget_name="tokens")
    advice = recommend_for_budget(params, trials, LONG)
    assert_finds_the_planted_best(advice)
    written = YAML().load(as_sweep_file_for_budget(params, trials[0], LONG, advice.batch, advice.lr))["parameters"]
    assert written == {"notional_batch": {"value": advice.batch}, "lr": {"value": advice.lr}, "tokens": {"value": LONG}}


def test_the_file_for_a_budget_does_not_scale_the_fitted_rate_again():
    training = {"budget": {"updates": [10, 40]}, "lr_scaling": {"rule": "linear", "reference_batch": 64}}
    params = BatchAndLrParams.find(sweep(parameters=planted.RANGES, training=training))
    trial = ladder_trials(count=1)[0]
    assert YAML().load(as_sweep_file_for_budget(params, trial, 160, 32, 1e-3))["training"] == {
        "budget": {"updates": 160}
    }
    assert "lr_scaling" in YAML().load(as_sweep_file_for_budget(params, trial, 160, None, None))["training"]
