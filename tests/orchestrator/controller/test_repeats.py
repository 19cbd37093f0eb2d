"""Plants a lucky seed, and checks that repeating the leaders overturns it."""

import numpy as np
import pytest
from scipy import stats

from isosweep.analysis.repeats import describe_repeats, tied_with_best
from isosweep.errors import InputError
from isosweep.operations.results import find_trial_with_weights
from isosweep.protocol.records import Leader

GRID = {"method": "grid", "run_cap": None, "parameters": {"x": {"values": [1, 2, 3, 4]}}}


def value_of(x, seed):
    """1 is the best setting, but 3 is lucky with the seed 0."""
    return 0 if (x, seed) == (3, 0) else x + np.random.default_rng([x, seed]).normal(0, 0.05)


def run_all(service):
    """Run what is queued, and return each trial's seed."""
    seeds = []
    while held := service.lease():
        seeds.append(held.sweep.recipe_config(held.params)["seed"])
        service.upload(held, 1, b"weights", resumable=False, is_result=True)
        service.complete(held, value_of(held.params["x"], seeds[-1]))
    return seeds


def test_repeating_afterwards_overturns_a_lucky_seed(service):
    service.submit(**GRID)
    run_all(service)
    assert service.status().best.params == {"x": 3}

    service.apply_action("repeat", repeat={"top": 3, "seeds": 5})
    service.restart()
    assert service.status().best.params == {"x": 3} and service.status().leaders == []
    assert run_all(service) == [seed for seed in range(1, 6) for _ in range(3)]
    status = service.status()
    values = [value_of(1, seed) for seed in range(1, 6)]
    assert status.state == "finished" and status.best.params == {"x": 1}
    assert [leader.trial for leader in status.leaders] == [0, 1, 2] and tied_with_best(status.leaders) == []
    assert (status.leaders[0].mean, status.leaders[0].std) == pytest.approx((np.mean(values), np.std(values, ddof=1)))

    assert "already" in service.apply_action("repeat", repeat={"top": 3, "seeds": 5}).lines[0]
    service.apply_action("repeat", repeat={"top": 3, "seeds": 6})
    assert run_all(service) == [6, 6, 6]


def test_the_files_repeat_varies_a_parameter_named_seed_and_counts_each_setting_once(service):
    parameters = GRID["parameters"] | {"seed": {"values": [0, 2]}}
    service.submit(**GRID | {"parameters": parameters}, repeat={"top": 2, "seeds": 2})
    assert run_all(service)[8:] == [1, 1, 3, 3]
    assert [trial.params for trial in service.trials()[8:10]] == [{"x": 3, "seed": 1}, {"x": 1, "seed": 1}]
    assert service.status().best.params["x"] == 1 and service.study()[-1].user_attrs["seed"] == 3


def test_a_leader_that_diverges_goes_last_and_a_failed_repeat_is_retried_with_its_seed(service):
    service.submit(**GRID, repeat={"top": 2, "seeds": 2}, pruner={"name": "threshold", "upper": 0})
    for value in (1, 2, 3, 4, 0.1, 5):
        service.complete(service.lease(), value)
    service.fail(service.lease(), "diverged")
    service.fail(service.lease())
    service.apply_action("retry", trials=[7])
    assert run_all(service) == [2]
    leaders = service.status().leaders
    assert [(leader.trial, len(leader.values), leader.diverged) for leader in leaders] == [(1, 2, 0), (0, 1, 1)]


def test_a_winner_whose_own_weights_are_gone_has_those_of_a_repeat(service):
    service.submit(**GRID, repeat={"top": 4, "seeds": 2})
    for value in (9, 1, 2, 3):
        held = service.lease()
        service.upload(held, 1, b"weights", resumable=False, is_result=True)
        service.complete(held, value)
    run_all(service)
    number = find_trial_with_weights(service.operator, service.status())
    assert service.status().best.number == 0 and service.trials()[number].repeat_of == 0


def test_a_stopped_sweep_repeats_only_when_asked_to(service):
    service.submit(**GRID, repeat={"top": 1, "seeds": 2})
    service.apply_action("stop")
    with pytest.raises(InputError, match="nothing to repeat"):
        service.apply_action("repeat")
    service.apply_action("resume")
    service.complete(service.lease())
    service.apply_action("stop")
    assert len(service.trials()) == 1
    assert "Only 1 setting" in service.apply_action("repeat").lines[1]
    assert len(run_all(service)) == 5 and service.status().state == "stopped"


def leaders_with(*rows):
    return [
        Leader(trial=number, mean=np.mean(row), std=np.std(row, ddof=1), values=dict(enumerate(row)), diverged=0)
        for number, row in enumerate(rows)
    ]


def test_leaders_are_told_apart_as_by_scipys_paired_test():
    random = np.random.default_rng(0)
    verdicts = set()
    for _ in range(200):
        first, second = random.normal(0, 3, 5) + random.normal([[0], [1.5]], 1, (2, 5))
        is_tied = tied_with_best(leaders_with(first, second)) == [1]
        assert is_tied == (stats.ttest_rel(first, second).pvalue > 0.05)
        verdicts.add(is_tied)
    assert verdicts == {True, False}
    assert "cannot be told apart from trial 1" in list(describe_repeats(leaders_with([1, 2], [2, 1.1]), "v"))[1]
    assert "The seed changed nothing" in list(describe_repeats(leaders_with([1, 1], [2, 2]), "v"))[1]
