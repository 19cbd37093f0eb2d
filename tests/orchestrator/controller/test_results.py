"""What the controller makes of trials with no value, of weights that were not stored, and of facts about attempts."""

import pytest

from isosweep.protocol.agent_api import Outcome, Progress, Report, Rollback
from isosweep.protocol.records import AuditMark

PROGRAM = {"recipe": None, "program": "train.py", "training": {}, "run_cap": 10}


def complete_all(service, values):
    for value in values:
        if held := service.lease():
            service.complete(held, value, instead_of_value=None if value else "It logged 'val/v'.")
    return service.status()


def test_a_sweep_whose_first_three_trials_give_no_value_fails_and_says_what_they_logged(service):
    service.submit(**PROGRAM)
    status = complete_all(service, [None] * 10)
    assert (status.state, len(service.trials())) == ("failed", 3)
    assert status.error == "No trial gave a value of 'v'. Trial 0 ended without one. It logged 'val/v'."


@pytest.mark.parametrize(("keys", "values"), [({}, [None, None, 1.0, *[None] * 7]), ({"metric": None}, [None] * 10)])
def test_it_goes_on_if_one_of_them_has_a_value_or_the_sweep_has_no_metric(service, keys, values):
    service.submit(**PROGRAM | keys)
    assert (complete_all(service, values).state, len(service.trials())) == ("finished", 10)


@pytest.mark.parametrize(("is_agents_disk", "has_other_agent"), [(False, True), (True, False), (True, True)])
def test_weights_that_were_not_stored_cost_no_checkpoint(service, is_agents_disk, has_other_agent):
    service.submit(run_cap=1)
    held = service.lease()
    if has_other_agent:
        service.lease("other")
    service.upload(held, 1, b"state")
    full = Outcome(state="failed", cause="storage", error="It is full.", is_agents_disk=is_agents_disk)
    assert service.agent.finish(held.token, full).trial.state == "queued"
    assert service.lease() is None
    moves = is_agents_disk and has_other_agent
    assert service.status().needs_user != moves
    if not moves:
        assert "It is full." in service.status().error
        service.submit(run_cap=1)
    assert [kept.updates for kept in service.lease("other").checkpoints.checkpoints] == [1]
    assert (service.status().state, service.status().error) == ("running", None)


def test_the_record_has_each_version_of_code_that_led_to_it_and_stays_inexact(service):
    service.submit(run_cap=1)
    for version, is_exact, saves in (
        ("lost", None, False),
        ("old", None, True),
        ("old", False, True),
        ("new", True, True),
    ):
        held = service.lease()
        service.agent.progress(held.token, Progress(code_version=version, exact_resume=is_exact))
        if saves:
            service.upload(held, held.attempt, b"state")
        trial = service.agent.finish(held.token, Outcome(state="released")).trial
    assert (trial.code_version, trial.exact_resume) == ("old+new", False)


def test_a_trial_that_must_start_again_keeps_nothing_and_is_told_that_it_has(service):
    service.submit()
    held = service.lease()
    service.report(held.token, Report(step=0, value=1, updates=1))
    service.upload(held, 1, b"state")
    restart = Rollback(audit_mark=AuditMark(checkpoint=-1, iterations=0), failed_modes=[], is_restart=True)
    trial = service.agent.finish(held.token, Outcome(state="released", rollback=restart)).trial
    again = service.lease()
    assert (trial.value, again.checkpoints.checkpoints, held.has_restarted, again.has_restarted) == (
        None,
        [],
        False,
        True,
    )
