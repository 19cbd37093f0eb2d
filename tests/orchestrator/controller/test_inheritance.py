import pytest

from isosweep.errors import InputError
from isosweep.protocol.operator_api import Submission
from support.pausing import LIMITED, VALIDATIONS, lease, run_to_the_end, train
from support.service import sweep

NARROW = {"x": {"min": 0.0, "max": 0.5}}


@pytest.fixture
def earlier(service):
    service.submit(**LIMITED, parameters=NARROW)
    run_to_the_end(service)
    return service.trials()


def launch_from(service, name="s", **keys):
    return service.operator.submit(Submission(sweep=sweep(**LIMITED | keys), from_sweep=name))


def saved_files(service, name, number):
    stored = service.operator.trial_checkpoints(name, number).checkpoints
    return [b"".join(service.operator.checkpoint(name, number, checkpoint.name)) for checkpoint in stored]


def test_a_wider_sweep_starts_with_the_curves_and_checkpoints_and_has_its_own_data(service, earlier):
    files = [saved_files(service, "s", trial.number) for trial in earlier]
    assert launch_from(service).name == "s-2"
    copies = service.operator.sweep_history("s-2").trials
    assert [copy.curve for copy in copies] == [trial.curve for trial in service.operator.sweep_history("s").trials]
    assert [copy.state for copy in copies] == [trial.state.replace("pruned", "paused") for trial in earlier]
    assert [saved_files(service, "s-2", copy.number) for copy in copies] == files and any(files)

    service.restart()
    run_to_the_end(service)
    trials = service.trials("s-2")
    new_updates = sum(trial.updates for trial in trials) - sum(trial.updates for trial in earlier)
    assert 3 * VALIDATIONS < new_updates <= 4 * VALIDATIONS
    assert len({trial.params["x"] for trial in trials}) == len(trials) == len(service.study("s-2"))
    assert service.status("s-2").best.params["x"] > 0.7
    assert service.trials("s") == earlier
    assert [saved_files(service, "s", trial.number) for trial in earlier] == files


def test_trials_outside_the_new_range_are_left_out(service, earlier):
    launch_from(service, parameters={"x": {"min": 0.24, "max": 1.0}})
    inside = [trial.params for trial in earlier if trial.params["x"] >= 0.24]
    assert [trial.params for trial in service.trials("s-2")] == inside and len(inside) < len(earlier)


def test_launching_again_continues_and_copies_nothing_twice(service, earlier):
    launch_from(service)
    assert "Continuing sweep s-2" in launch_from(service).notes[0]
    assert len(service.trials("s-2")) == len(earlier)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "nowhere"}, "no sweep named"),
        ({"method": "random"}, "learns nothing from earlier trials"),
        ({"training": {"budget": {"updates": 99}, "validations": VALIDATIONS}}, "was {'updates': 4} and is now"),
        ({"metric": {"name": "w"}, "seed": 1}, "metric.name was 'v' and is now 'w'; seed was 0 and is now 1"),
        ({"parameters": {"x": {"min": 2.0, "max": 3.0}}}, "In trial 0, x is 0.25"),
        ({"parameters": NARROW | {"width": {"value": 8}}}, "there is no width"),
    ],
)
def test_a_sweep_whose_results_would_differ_is_refused_and_none_is_started(service, earlier, keys, message):
    with pytest.raises(InputError, match=message):
        launch_from(service, **keys)
    assert service.status().name == "s"


def test_a_sweep_that_has_not_ended_is_refused(service):
    service.submit(**LIMITED, parameters=NARROW)
    train(service, lease(service))
    with pytest.raises(InputError, match="sweep stop s"):
        launch_from(service)


def test_earlier_results_do_not_keep_a_sweep_going_whose_own_trials_all_fail(service, earlier):
    launch_from(service, method="bayes", limits={}, run_cap=20)
    while held := lease(service):
        service.fail(held)
    assert (service.status().state, service.states().count("failed")) == ("failed", 3)
