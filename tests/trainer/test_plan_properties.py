"""Compares the solver's plans, for sizes that need not be whole, with a search in exact fractions."""

from fractions import Fraction
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isobatch.plan import solve
from support.properties import seeded

SIZES = st.builds(Fraction, st.integers(1, 99), st.sampled_from([1, 3, 10]))
DEVICES = st.integers(1, 8)


@seeded(60)
@given(notional=SIZES, limit=SIZES, devices=DEVICES)
def test_a_plan_has_the_fewest_steps_and_then_the_smallest_micro_batch(notional, limit, devices):
    steps = next(steps for steps in count(1) if steps * devices * limit >= notional)

    plan = solve(float(notional), float(limit), devices)

    assert plan.accumulation_steps == steps
    if notional.denominator == limit.denominator == 1:
        assert plan.micro_batch == next(rows for rows in count(1) if rows * steps * devices >= notional)
    else:
        assert plan.micro_batch * steps * devices == pytest.approx(float(notional))


@seeded(60)
@given(limit=SIZES, steps=st.integers(1, 99), devices=DEVICES)
def test_rounding_adds_no_step_to_an_exact_fit_and_hides_no_excess(limit, steps, devices):
    exact_fit = limit * steps * devices
    slightly_more = exact_fit * Fraction(1_000_001, 1_000_000)

    assert solve(float(exact_fit), float(limit), devices).accumulation_steps == steps
    assert solve(float(slightly_more), float(limit), devices).accumulation_steps == steps + 1


@seeded(60)
@given(notional=st.integers(1, 99), limit=SIZES, devices=st.integers(1, 4))
def test_an_equal_plan_has_the_largest_rows_that_divide_the_batch_or_is_refused(notional, limit, devices):
    possible = [rows for rows in range(1, notional + 1) if rows <= limit and notional % (rows * devices) == 0]
    if not possible:
        with pytest.raises(ValueError, match="no equal split"):
            solve(notional, float(limit), devices, equal=True)
        return

    plan = solve(notional, float(limit), devices, equal=True)

    assert plan.micro_batch == max(possible)
    assert plan.micro_batch * plan.accumulation_steps * devices == notional
