"""Tests where a trial goes after a failure, and when it is given up."""

import pytest

from isosweep.protocol.agent_api import Outcome, Progress, Report
from support.service import request
from support.shell import eventually


@pytest.mark.parametrize(("cause", "attempts"), [("error", 1), ("diverged", 1), ("crashed", 2), ("killed", 5)])
def test_a_trial_that_gets_no_further_is_given_up(service, cause, attempts):
    service.submit(run_cap=1)
    while held := service.lease():
        trial = service.fail(held, cause)
    assert (trial.state, trial.attempts) == ("failed", attempts) and "it broke" in service.status().error


def test_pre_emption_and_kills_between_checkpoints_use_up_nothing(service):
    service.submit(run_cap=1)
    for updates in range(1, 8):
        service.agent.finish(service.lease().token, Outcome(state="released"))
        service.upload(held := service.lease(), updates, b"weights")
        assert service.fail(held, "killed").state == "queued"
    assert service.complete(service.lease()).trial.attempts == 15


def test_a_trial_goes_only_to_a_device_that_has_its_precision(service):
    service.submit(training={"budget": {"updates": 1}, "precision": "bf16-mixed"})
    assert service.lease() is None
    assert service.lease("b", precisions=["bf16-mixed"]).number == 0


def test_a_trial_that_is_too_big_goes_to_a_bigger_agent_and_fails_when_there_is_none(service):
    service.submit(run_cap=1)
    service.fail(service.lease("small", memory=1), "too_big")
    service.restart(lease_seconds=2)
    assert service.lease("its twin", memory=1) is None
    assert service.fail(service.lease("big", memory=2), "too_big", "the table").state == "queued"
    eventually(lambda: service.status().state == "failed")
    (trial,) = service.trials()
    assert (trial.error, trial.attempts) == ("It needs an agent with more memory. the table", 2)


@pytest.mark.parametrize("trained_in", [1, 2])
def test_one_that_runs_out_of_memory_in_mid_run_waits_where_a_new_one_fails(service, trained_in):
    service.restart(lease_seconds=2).submit()
    service.upload(held := service.lease(memory=trained_in), 1, b"weights")
    service.agent.finish(held.token, Outcome(state="released"))
    for _ in range(2):
        service.fail(service.lease(memory=1), "too_big")
    eventually(lambda: service.states()[1] == "failed")
    assert service.states()[0] == "queued"


def test_a_trained_trial_keeps_its_checkpoint_while_a_neighbour_has_the_memory(service):
    service.submit(run_cap=1)
    service.upload(held := service.lease(memory=8), 1, b"weights")
    assert service.fail(held, "too_big").state == "queued"
    assert service.lease(memory=8) is None  # at once, it would only fail again
    twin = service.lease("a card of the same size", memory=8)
    assert b"".join(service.agent.checkpoint(twin.token, twin.checkpoints.checkpoints[-1].name)) == b"weights"


def test_a_new_trial_that_met_a_neighbour_is_tried_again_on_the_same_agent(service):
    service.restart(lease_seconds=2).submit(run_cap=1)
    outcome = Outcome(state="failed", cause="too_big", error="it does not fit", memory_was_taken=True)
    service.agent.finish(service.lease(memory=8).token, outcome)
    assert service.lease(memory=8) is None
    held = eventually(lambda: service.lease(memory=8), 20)
    assert service.complete(held).trial.state == "complete"


def test_one_that_does_not_fit_with_the_device_to_itself_is_given_up_in_the_end(service):
    service.restart(lease_seconds=1).submit(run_cap=1)
    service.upload(held := service.lease(memory=8), 1, b"weights")
    outcome = Outcome(state="failed", cause="too_big", error="it does not fit", had_free_memory=True)
    for _ in range(2):
        service.agent.finish(held.token, outcome)
        held = eventually(lambda: service.lease(memory=8), 20)
    service.agent.finish(held.token, outcome)
    eventually(lambda: service.states() == ["failed"])


def test_a_broken_agent_is_benched_and_its_trial_is_kept(service):
    service.submit(run_cap=9)
    service.complete(good := service.lease("good"))
    held = service.lease("broken")
    assert service.agent.self_test_params(held.token).params == good.params
    service.fail(held, "agent", "no data here")
    assert service.lease("broken") is None
    assert service.lease("good").number == held.number
    found = [(agent.name, agent.state, agent.trials, len(agent.problems)) for agent in service.operator.agents()]
    assert found == [("broken", "benched", [], 1), ("good", "running", ["s/1"], 0)]


def test_before_any_trial_has_trained_an_agent_that_fails_leaves_three_for_others(service):
    service.submit(run_cap=9)
    while held := service.lease("suspect"):
        assert service.agent.self_test_params(held.token).params is None
        service.fail(held, "unproven")
    assert service.states() == ["queued"] * 3
    service.agent.progress(service.lease("good").token, Progress(micro_batch=4))
    assert service.agent.self_test_params(service.lease("suspect").token).params == service.trials()[0].params


def test_a_sweep_whose_first_trials_fail_everywhere_stops_and_can_be_resumed(service):
    service.restart(lease_seconds=2).submit(run_cap=9)
    for name in "ab":
        while held := service.lease(name):
            service.fail(held, "unproven", "no such folder")
    eventually(lambda: service.status().state == "failed")
    assert service.states() == ["failed"] * 3 and "no such folder" in service.status().error
    service.apply_action("resume")
    assert service.restart().lease().number == 3


def test_an_agent_gets_a_trial_only_after_comparing_its_code(service):
    service.submit(code={"m": "digest"})
    reply = service.agent.lease(request())
    ((source,), trials) = reply.code_versions, service.trials()
    assert (source.code, reply.assignment, trials) == ({"m": "digest"}, None, [])
    assert service.lease(code={source.key: "m.py differs"}) is None
    assert service.operator.agents()[0].problems == ["s: m.py differs"]
    assert service.lease(code={source.key: None}).number == 0
    assert "the code has changed (m)" in service.submit(code={"m": "mended"}).notes[1]
    assert service.lease(code={source.key: None}) is None


@pytest.mark.parametrize("second", ["fails too", "gets further"])
def test_a_failing_program_gets_one_second_opinion_and_only_progress_benches_an_agent(service, second):
    service.submit(recipe=None, program="train.py", run_cap=1)
    held = service.lease("a")
    assert service.lease("b") is None and service.lease("c") is None
    service.report(held.token, Report(step=0, value=1, updates=1))
    assert service.fail(held, "unproven").state == "queued" and service.lease("a") is None
    held = service.lease("b")
    if second == "fails too":
        assert service.fail(held, "unproven").state == "failed"
    else:
        service.report(held.token, Report(step=1, value=1, updates=2))
    benched = [agent.name for agent in service.operator.agents() if agent.state == "benched"]
    assert benched == ["a"] * (second == "gets further")


@pytest.mark.parametrize("has_trained_there", [False, True])
def test_a_trial_that_fits_only_inexactly_waits_for_a_larger_agent_and_with_none_fails_unless_it_has_trained(
    service, has_trained_there
):
    service.restart(lease_seconds=3).submit(run_cap=1)
    held = service.lease("large", memory=200)
    if has_trained_there:
        service.upload(held, 1, b"weights")
    service.agent.finish(held.token, Outcome(state="released"))
    outcome = Outcome(state="failed", cause="too_big", error="Set batch_norm_group.", fits_inexactly=True)
    assert service.agent.finish(service.lease("small", memory=100).token, outcome).trial.state == "queued"
    assert service.lease("small", memory=100) is None
    held = service.lease("large", memory=200)
    service.agent.finish(held.token, Outcome(state="released"))

    service.agent.finish(service.lease("medium", memory=150).token, outcome)
    service.agent.leave("large")
    if has_trained_there:
        assert service.lease("medium", memory=150) is None
        assert service.lease("another large", memory=200).checkpoints.checkpoints
        return
    eventually(lambda: service.lease("medium", memory=150) or service.states() == ["failed"])
    (trial,) = service.trials()
    assert (trial.state, trial.attempts) == ("failed", 4)
    assert trial.error == "It needs an agent with more memory. Set batch_norm_group."


def test_a_trial_that_may_be_inexact_prefers_a_larger_agent_for_as_long_as_there_is_one(service):
    service.submit(run_cap=1, training={"budget": {"updates": 1}, "require_exact": False})
    service.agent.lease(request("large", memory=200, sweep="another"))
    held = service.lease("small", memory=100)
    assert not held.require_exact
    assert service.lease("large", memory=200) is None
    service.agent.finish(held.token, Outcome(state="released"))

    held = service.lease("small", memory=100)
    assert held.require_exact
    outcome = Outcome(state="failed", cause="too_big", error="BatchNorm", fits_inexactly=True)
    assert service.agent.finish(held.token, outcome).trial.state == "queued"
    assert service.lease("small", memory=100) is None
    service.agent.leave("large")
    held = service.lease("small", memory=100)
    assert not held.require_exact

    service.agent.progress(held.token, Progress(mode="step", split_invariant=False))
    service.agent.progress(held.token, Progress(mode="whole", split_invariant=True))
    assert (service.trials()[0].mode, service.trials()[0].split_invariant) == ("whole", False)
