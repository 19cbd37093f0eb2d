import itertools

import pytest

import isobatch


def test_uneven_cut():
    plan = isobatch.solve(notional=97, max_micro_batch=32)
    assert (plan.micro_batch, plan.accumulation_steps) == (25, 4)
    assert str(plan) == "notional 97 = micro-batch 25 x 4 steps x 1 device"


def test_agrees_with_brute_force():
    for notional, most, world in itertools.product(range(1, 70), (1, 2, 7, 16, 100), (1, 2, 3)):
        steps = next(n for n in itertools.count(1) if n * most * world >= notional)
        micro = next(m for m in itertools.count(1) if m * steps * world >= notional)
        plan = isobatch.solve(notional, most, world)
        assert (plan.micro_batch, plan.accumulation_steps) == (micro, steps)
        if notional % world == 0:
            plan = isobatch.solve(notional, most, world, equal=True)
            assert plan.micro_batch == max(m for m in range(1, most + 1) if notional % (m * world) == 0)
            assert plan.micro_batch * plan.accumulation_steps * world == notional


def test_seconds_need_not_be_whole():
    plan = isobatch.solve(2800, 87.5, world_size=2)
    assert (plan.micro_batch, plan.accumulation_steps) == (87.5, 16)
    assert isobatch.solve(0.9, 0.3).accumulation_steps == 3


@pytest.mark.parametrize("arguments", [(97, 32, 2, True), (0, 4), (4, 0), (4, 4, 0), (float("nan"), 4), (4, 4, 1.5)])
def test_impossible_requests_are_value_errors(arguments):
    with pytest.raises(ValueError, match=r"no equal split|above 0"):
        isobatch.solve(*arguments)
