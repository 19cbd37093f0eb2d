"""Tests pausing, stopping, cancelling, retrying and extending a sweep."""

import pytest

from isosweep.client.errors import LeaseLost
from isosweep.errors import InputError
from isosweep.protocol.agent_api import Outcome

GRID = {"method": "grid", "run_cap": None, "parameters": {"x": {"values": [1, 2, 3]}, "y": {"value": "same"}}}


def test_a_pause_lets_running_trials_finish_and_survives_a_restart(service):
    service.submit()
    held = service.lease()
    service.apply_action("pause")
    service.restart().complete(held)
    assert (service.lease(), service.status().state) == (None, "paused")
    service.apply_action("resume")
    assert service.lease().number == 1


def test_a_stop_finishes_what_has_started_even_if_it_is_pre_empted(service):
    service.submit(run_cap=9)
    held = service.lease()
    service.apply_action("enqueue", params={"x": 0.5})
    assert service.apply_action("stop").status.state == "stopping"
    service.agent.finish(held.token, Outcome(state="released"))
    service.complete(service.lease())
    assert (service.lease(), service.status().state, service.states()) == (None, "stopped", ["complete", "cancelled"])


def test_a_cancel_ends_leases_and_drops_checkpoints(service):
    service.submit(run_cap=9)
    held, other = service.lease(), service.lease()
    service.upload(held, 1, b"weights")
    service.agent.finish(other.token, Outcome(state="released"))
    assert service.apply_action("cancel").status.state == "cancelled"
    with pytest.raises(LeaseLost):
        service.complete(held)
    assert (service.lease(), service.states()) == (None, ["cancelled"] * 2)
    assert not list(service.home.home.rglob("*.ckpt"))


def test_a_retry_is_a_new_linked_trial_outside_the_cap(service):
    service.submit()
    failed = service.fail(service.lease())
    service.complete(service.lease())
    with pytest.raises(InputError, match="Trial 1 is complete"):
        service.apply_action("retry", trials=[0, 1])
    service.apply_action("retry")
    service.complete(again := service.lease(), 0.5)
    assert (again.number, again.params, service.status().state) == (2, failed.params, "finished")
    assert (service.status().best.retry_of, service.study()[2].user_attrs["retry_of"]) == (0, 0)
    with pytest.raises(InputError, match="no failed trial that has not been retried"):
        service.apply_action("retry")


def test_extending_keeps_the_history_and_the_files_identity(service):
    service.submit(method="bayes", run_cap=3)
    for value in range(3):
        service.complete(service.lease(), value)
    with pytest.raises(InputError, match="Use `sweep extend`"):
        service.apply_action("resume")
    with pytest.raises(InputError, match="run_cap is already 3"):
        service.apply_action("extend", run_cap=2)
    service.apply_action("extend", run_cap=4)
    assert "Continuing sweep s" in service.restart().submit(method="bayes", run_cap=3).notes[0]
    service.complete(service.lease())
    assert [trial.sampler for trial in service.trials()] == ["random"] * 3 + ["tpe"]
    assert (service.status().state, service.status().run_cap) == ("finished", 4)


def test_an_enqueued_trial_runs_next_and_takes_no_cell_of_a_grid(service):
    service.submit(**GRID)
    service.complete(service.lease())
    service.apply_action("enqueue", params={"x": 3})
    while held := service.lease():
        service.complete(held)
    assert [trial.params for trial in service.study()] == [{"x": x, "y": "same"} for x in (1, 3, 2, 3)]
    with pytest.raises(InputError, match="every cell of its grid"):
        service.apply_action("extend", run_cap=9)


@pytest.mark.parametrize(
    ("params", "message"),
    [({"xx": 1}, "Did you mean 'x'"), ({"x": 2}, "from 0 to 1"), ({"x": "a"}, "Give a number"), ({}, "Say what")],
)
def test_parameters_outside_the_space_are_refused(service, params, message):
    service.submit()
    with pytest.raises(InputError, match=message):
        service.apply_action("enqueue", params=params)
    assert service.trials() == []


def started_lines(service):
    return [event.text for event in service.operator.feed("s", after=0, wait=0).events if event.code == "trial_started"]


def test_progress_lines_show_only_the_parameters_that_vary(service):
    pinned = {"root": {"value": "data"}, "layers": {"values": [2]}, "width": {"min": 7, "max": 9, "q": 8}}
    pinned["width"]["distribution"] = "q_uniform"
    varied = {"lr": {"min": 1e-4, "max": 1e-2}, "notional_batch": {"values": [8, 16]}}
    service.submit(parameters=pinned | varied, training={"budget": {"updates": [1, 4]}})

    queued = service.apply_action("enqueue", params={"lr": 1e-3, "notional_batch": 16})
    service.lease()

    assert queued.lines == ["Queued trial 0 of s: lr=0.001 notional_batch=16 budget=4"]
    assert started_lines(service) == ["trial 0 started on a (enqueue): lr=0.001 notional_batch=16 budget=4"]
    assert service.trials()[0].params.keys() == {*pinned, *varied}


def test_a_pinned_seed_is_shown_only_for_a_repeat(service):
    service.submit(parameters={"seed": {"value": 0}}, run_cap=1, repeat={"top": 1, "seeds": 2})
    service.complete(service.lease())
    service.lease()
    assert started_lines(service) == ["trial 0 started on a (random)", "trial 1 started on a (repeat): seed=1"]
