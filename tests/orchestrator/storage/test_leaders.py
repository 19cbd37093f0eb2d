"""Which failures of a repeat count against its leader, and what the commands then say."""

import pytest

from isosweep.protocol.agent_api import Outcome
from isosweep.storage.leaders import rank_leaders
from isosweep.storage.tables import TrialRow
from support.commands import Commands


def complete(value):
    return {"state": "complete", "value": value}


def failed(cause, **fields):
    return {"state": "failed", "cause": cause, **fields}


def ranked(*repeats_by_leader):
    """Rank leaders whose first runs were the better the later they came. Each has its repeats, by seed."""
    rows = [complete(-number) | {"trained_in": 100} for number in range(len(repeats_by_leader))]
    for leader, repeats in enumerate(repeats_by_leader):
        rows += [{"repeat_of": leader, "seed": seed} | repeat for seed, repeat in enumerate(repeats)]
    trials = [TrialRow(id=number, number=number, run_id="a", params={}, **row) for number, row in enumerate(rows)]
    return [(leader.trial, leader.mean, leader.diverged, leader.failed) for leader in rank_leaders(trials, 1, [])]


@pytest.mark.parametrize(
    "ending",
    [
        failed("error"),
        failed("crashed"),
        failed("unproven"),
        failed("killed", error="The trial's process was killed by SIGKILL."),
        failed("too_big", outgrew=100),
        complete(None),
    ],
)
def test_a_failure_of_its_own_puts_a_leader_behind(ending):
    assert ranked([complete(1), ending], [complete(2), complete(4)]) == [(1, 3, 0, 0), (0, 1, 0, 1)]


@pytest.mark.parametrize(
    "ending",
    [
        {"state": "cancelled"},
        {"state": "cancelled", "cause": "crashed"},
        failed("agent"),
        failed("storage"),
        failed("too_big", outgrew=50),
    ],
)
def test_other_endings_do_not(ending):
    assert ranked([complete(1), ending], [complete(2), complete(4)]) == [(0, 1, 0, 0), (1, 3, 0, 0)]


@pytest.mark.parametrize(("first", "last", "failures"), [("failed", "expired", 0), ("expired", "failed", 1)])
def test_a_repeat_is_not_blamed_if_its_last_agent_stopped_answering(service, first, last, failures):
    service.submit(run_cap=1, repeat={"top": 1, "seeds": 2})
    for _ in range(2):
        service.complete(service.lease())
    controller = service.server.controller
    for ending in [first] * 4 + [last]:
        lease = controller.leases.get(service.lease().token)
        with controller.locked():
            controller.end_attempt(lease, Outcome(state="failed", cause="killed"), ending)
    assert service.states()[-1] == "failed" and service.status().leaders[0].failed == failures


def test_a_seed_counts_once_and_not_at_all_once_a_retry_has_completed():
    retried = [failed("error"), complete(1) | {"seed": 0}]
    twice = [complete(0), failed("diverged"), failed("error", seed=1)]
    assert ranked(retried, twice) == [(0, 1, 0, 0), (1, 0, 1, 0)]


def test_leaders_with_no_value_go_last_in_the_order_of_their_first_runs():
    broken = [failed("error")]
    shaky = [complete(9), failed("error"), failed("diverged")]
    assert ranked(broken, broken, shaky) == [(2, 9, 1, 1), (1, None, 0, 1), (0, None, 0, 1)]


def test_a_leader_that_was_never_repeated_hides_the_means_but_not_a_failure():
    cancelled = [{"state": "cancelled"}]
    assert ranked(cancelled, [complete(1)]) == []
    assert [row[0] for row in ranked([complete(5)], cancelled, [complete(1), failed("error")])] == [0, 1, 2]


def test_the_commands_say_which_leaders_failed(service):
    grid = {"method": "grid", "run_cap": None, "parameters": {"x": {"values": [1, 2, 3]}}}
    service.submit(**grid, repeat={"top": 3, "seeds": 2})
    for value in (1, 2, 3, None, 2, 3, None, None, 4):
        held = service.lease()
        service.fail(held) if value is None else service.complete(held, value)

    sweep = Commands(service.home.home)
    best = sweep.json("best")
    assert (best["number"], best["mean"], best["tied_with"]) == (2, 3.5, [])
    assert [(leader["trial"], leader["failed"]) for leader in best["leaders"]] == [(2, 0), (1, 1), (0, 2)]
    report = sweep.report()
    for text in (sweep.text("best"), sweep.text("status"), report):
        assert "Trial 1 failed on 1 seed, which counts" in text and "Trial 0 failed on 2 seeds, which counts" in text
    assert "lowest mean" not in report
