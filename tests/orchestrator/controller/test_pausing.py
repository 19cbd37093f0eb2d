import pytest

from isosweep.controller import attempts
from isosweep.errors import InputError
from isosweep.protocol.agent_api import Outcome, Progress, Report
from isosweep.search.switch_cost import SwitchCost
from support.pausing import KEYS, LIMITED, VALIDATIONS, lease, report, run_to_the_end, train
from support.service import checkpoint
from support.shell import eventually


@pytest.fixture
def paused(service):
    service.submit(**LIMITED)
    trial = train(service, lease(service))
    assert (trial.state, trial.updates) == ("paused", 1)
    return trial


def test_a_paused_trial_outlives_a_restart_and_stays_one_optuna_trial(service, paused):
    assert (service.status().counts["paused"], service.study()[0].state.name) == (1, "RUNNING")
    service.restart()
    run_to_the_end(service)
    trials = service.trials()
    assert (service.status().state, service.status().limit) == ("finished", "full_trials")
    assert {trial.state for trial in trials} == {"complete", "pruned"}
    assert any(trial.attempts > 1 for trial in trials)
    assert sum(trial.updates for trial in trials) <= 4 * VALIDATIONS
    assert [(stored.state.name.lower(), stored.value) for stored in service.study()] == [
        (trial.state, trial.value) for trial in trials
    ]


def test_a_repeated_report_is_told_to_pause_again(service):
    service.submit(**LIMITED)
    held = lease(service)
    assert [service.report(held.token, report(held, 0)).pause for _ in range(2)] == [True, True]


def test_a_report_is_answered_while_a_ranking_takes_long(service, monkeypatch):
    monkeypatch.setattr(attempts, "_MAX_REVIEW_WAIT_SECONDS", 0.01)
    service.submit(**LIMITED)
    held = lease(service)
    with service.server.controller.sampler_lock:
        assert not service.report(held.token, report(held, 0)).pause


def test_a_trial_that_is_paused_with_no_checkpoint_ends_as_pruned(service):
    service.submit(**LIMITED)
    held = lease(service)
    trial = train(service, held, saves=False)
    assert (trial.state, trial.value) == ("pruned", report(held, 0).value)


@pytest.mark.parametrize(
    ("action", "fields", "trial_state", "sweep_state"),
    [
        ("stop", {}, "pruned", "stopped"),
        ("cancel", {}, "cancelled", "cancelled"),
        ("cancel", {"trials": [0]}, "cancelled", "running"),
        ("pause", {}, "paused", "paused"),
    ],
)
def test_what_a_users_action_does_to_a_paused_trial(service, paused, action, fields, trial_state, sweep_state):
    service.apply_action(action, **fields)
    assert (service.states(), service.status().state) == ([trial_state], sweep_state)


def test_more_data_lets_an_ended_sweep_go_on(service):
    service.submit(**LIMITED)
    run_to_the_end(service)
    with pytest.raises(InputError, match="full_trials is already 4"):
        service.apply_action("extend", full_trials=4)
    service.apply_action("extend", full_trials=6)
    run_to_the_end(service)
    assert 5 * VALIDATIONS < sum(trial.updates for trial in service.trials()) <= 6 * VALIDATIONS


def test_the_cost_of_a_switch_is_the_start_and_the_stop_as_a_share_of_training():
    cost = SwitchCost()
    cost.on_start(0, share=0.2, now=100)
    cost.on_report(0, share=0.3, now=117)
    assert cost.share is None
    cost.on_report(0, share=0.4, now=127)
    cost.on_pause(0, now=127)
    cost.on_end(0, now=130)
    assert cost.share == pytest.approx((7 + 3) / 100)


@pytest.mark.parametrize("restarts", [False, True])
def test_the_leader_finishes_although_other_trials_have_overrun_the_limit_on_data(service, restarts):
    service.submit(**KEYS, run_cap=None, limits={"full_trials": 1.5})
    for held in [lease(service), lease(service)]:
        for step in range(VALIDATIONS - 1):  # Like a script that saves seldom, it trains on when it is told to pause.
            service.report(held.token, report(held, step))
        service.upload(held, VALIDATIONS - 1, b"state")
        service.agent.finish(held.token, Outcome(state="paused"))
    if restarts:
        service.restart()
    train(service, lease(service))
    eventually(lambda: service.status().state == "finished")  # No agent has to ask again for that.
    assert sorted(service.states()) == ["complete", "pruned"]


def test_an_enqueued_trial_is_trained_to_the_end_after_the_data_is_spent(service):
    service.submit(**LIMITED)
    run_to_the_end(service)
    service.apply_action("enqueue", params={"x": 0.0})
    assert train(service, lease(service)).state == "complete"


def test_once_a_pause_has_lost_a_trial_the_promising_ones_keep_their_slots(service):
    service.submit(**LIMITED)
    assert [train(service, lease(service), saves=False).state for _ in range(2)] == ["pruned", "complete"]


def test_cancelling_a_sweep_cancels_all_of_its_paused_trials(service, paused):
    assert train(service, lease(service)).state == "paused"
    lease(service)
    service.apply_action("cancel")
    assert service.states() == ["cancelled"] * 3


def test_the_agent_that_pauses_a_trial_is_told_to_delete_its_older_checkpoint_at_the_url(service):
    service.submit(**LIMITED | {"training": KEYS["training"] | {"checkpoint_url": "s3://bucket"}})
    held = lease(service)
    for updates in (1, 2):
        service.agent.register(held.token, checkpoint(held, updates, b"state"))
    (cleanup,) = service.agent.finish(held.token, Outcome(state="paused")).folders_to_clean
    assert [kept.updates for kept in cleanup.checkpoints] == [2]


def test_a_trial_that_cannot_save_all_of_its_state_trains_on(service):
    service.submit(**LIMITED)
    held = lease(service)
    assert service.report(held.token, report(held, 0)).pause
    service.upload(held, 1, b"most of the state")
    service.agent.progress(held.token, Progress(no_pause="unsaved"))
    decisions = [service.report(held.token, report(held, step)) for step in range(1, VALIDATIONS)]
    assert not any(decision.pause or decision.prune for decision in decisions)


def test_once_a_program_has_started_again_its_curve_does_too_and_no_trial_is_paused(service, paused):
    held = lease(service)
    service.report(held.token, Report(step=0, value=-5, updates=1))
    service.agent.progress(held.token, Progress(no_pause="restarted"))
    assert service.trials()[held.number].value is None
    service.restart()
    decisions = []
    while held:
        for step in range(VALIDATIONS):
            decisions.append(service.report(held.token, report(held, step)))
            if decisions[-1].prune:
                break
        state = "pruned" if decisions[-1].prune else "complete"
        service.agent.finish(held.token, Outcome(state=state, value=report(held, step).value, updates=step + 1))
        held = lease(service)
    assert not any(decision.pause for decision in decisions)
    assert set(service.states()) == {"complete", "pruned"} and service.status().best.value > 0
