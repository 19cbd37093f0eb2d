"""A limit that no sweep could reach is refused."""

import pytest

from isosweep.errors import InputError
from isosweep.sweepfile.budget import share_trials, trials_for_data, trials_for_lowest

HEAD = "recipe: m:f\nmethod: bayes\nmetric: {name: loss}\nparameters: {lr: {min: 0.1, max: 1.0}}\n"


@pytest.mark.parametrize(
    ("limit", "training", "key"),
    [
        ("limits: {full_trials: 1e15}", "budget: {updates: [10, 40]}", "limits.full_trials"),
        ("limits: {full_trials: 1e300}", "budget: {updates: [1, 1e15]}", "limits.full_trials"),
        ("limits: {full_trials: 10}", "budget: {updates: [1, 1e15]}", "training.budget"),
        ("run_cap: 1e15", "budget: {updates: 10}", "run_cap"),
        ("run_cap: 2", "budget: {updates: 10}, validations: 1e12", "training.validations"),
        ("run_cap: 2", "budget: {updates: 10}, devices: 1e9", "training.devices"),
    ],
)
def test_an_absurd_limit_is_refused_with_its_key(read, limit, training, key):
    with pytest.raises(InputError, match=rf"s.yaml:\d: {key}: .*at most"):
        read(f"{HEAD}{limit}\ntraining: {{{training}}}")


def test_the_trials_of_a_wide_ladder_are_counted_without_going_through_them():
    rungs = [1, 10**9]
    total = trials_for_data(rungs, 10)
    data = [share_trials(rungs, count)[0] + share_trials(rungs, count)[1] * 10**9 for count in (total, total + 1)]
    assert data[0] <= 10**10 < data[1]
    assert trials_for_lowest([1, 4], 10**40) > 10**9


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_sweep_is_not_extended_to_an_absurd_limit(service):
    service.submit()
    with pytest.raises(InputError, match="full_trials: this may be at most"):
        service.apply_action("extend", full_trials=1e15)
