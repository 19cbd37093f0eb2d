import itertools
import subprocess
import sys

import pytest

import isobatch
from isobatch.units import parse_bytes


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


def test_scaling_rules():
    assert isobatch.scale_lr(0.1, 256, 64) == pytest.approx(0.2)
    assert isobatch.scale_lr(0.1, 256, 64, rule="linear") == pytest.approx(0.4)
    assert isobatch.scale_lr(
        0.1, 256, 64, rule=lambda lr, notional, reference: lr + notional - reference
    ) == pytest.approx(192.1)
    with pytest.raises(ValueError, match="'linear', 'sqrt'"):
        isobatch.scale_lr(0.1, 256, 64, rule="cubic")


def test_memory_sizes():
    assert [parse_bytes(size) for size in (123, "2GiB", "1.5 mb", "4096", "1K")] == [123, 2**31, 1_500_000, 4096, 1000]
    for size in ("lots", "-1GiB", 0, True, "2 GiBs"):
        with pytest.raises(ValueError, match="such as 2GiB"):
            parse_bytes(size)


def test_the_solver_and_the_controller_load_without_torch():
    code = "import sys, isobatch, isosweep.cli.launching, isosweep.cli.working; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
