"""Checks how trials are shared among a ladder's rungs, and compares the totals with a search of all small ones."""

import math

from hypothesis import example, given
from hypothesis import strategies as st

from isosweep.sweepfile.budget import share_trials, trials_for_data, trials_for_lowest
from support.properties import seeded

BUDGETS = st.builds(lambda digits, zeros: digits * 10**zeros, st.integers(1, 20), st.integers(0, 2))
LADDERS = st.lists(BUDGETS, min_size=2, max_size=10, unique=True).map(sorted)


def data_seen(rungs, total):
    return sum(rung * trials for rung, trials in zip(rungs, share_trials(rungs, total), strict=True))


@seeded(80)
@given(LADDERS, st.integers(0, 99))
@example(rungs=[1, 2, 3, 4, 500, 600, 700, 800], spare_trials=0)
def test_every_trial_gets_a_rung_and_every_rung_a_trial(rungs, spare_trials):
    total = len(rungs) + spare_trials

    counts = share_trials(rungs, total)

    assert len(counts) == len(rungs) and sum(counts) == total and min(counts) >= 1


@seeded(40)
@given(st.lists(st.integers(1, 12), min_size=2, max_size=10, unique=True), st.integers(1, 5))
def test_a_rung_with_a_quarter_of_the_budget_gets_twice_the_trials(weights, multiple):
    expected = [weight * multiple for weight in sorted(weights, reverse=True)]
    rungs = [1 / trials**2 for trials in expected]

    assert share_trials(rungs, sum(expected)) == expected


@seeded(40)
@given(st.sampled_from([2, 3, 4, 10, 16]), st.integers(2, 99))
def test_the_upper_of_two_rungs_gets_the_count_nearest_to_its_share(ratio, total):
    ideal = total / (1 + math.sqrt(ratio))
    nearest = min(range(1, total), key=lambda trials: abs(trials - ideal))

    assert share_trials([1, ratio], total) == [total - nearest, nearest]


@seeded(40)
@given(LADDERS, st.integers(1, 30))
def test_a_grid_gets_the_smallest_total_that_puts_each_cell_on_the_lowest_rung_once(rungs, cells):
    totals = range(len(rungs), (cells + 10) * len(rungs))
    smallest = next(total for total in totals if share_trials(rungs, total)[0] >= cells)

    assert trials_for_lowest(rungs, cells) == smallest
    assert share_trials(rungs, smallest)[0] == cells


@seeded(40)
@given(st.lists(st.integers(1, 16), min_size=2, max_size=5, unique=True).map(sorted), st.integers(1, 24))
@example(rungs=[1, 16], quarter_trials=6)  # Rounding leaves room for more trials than the mean budget suggests.
def test_a_limit_on_data_gets_the_largest_total_that_keeps_to_it(rungs, quarter_trials):
    full_trials = quarter_trials / 4
    data = full_trials * rungs[-1]
    totals = range(len(rungs), math.floor(data / rungs[0]) + 1)
    largest = max((total for total in totals if data_seen(rungs, total) <= data), default=0)

    assert trials_for_data(rungs, full_trials) == largest
