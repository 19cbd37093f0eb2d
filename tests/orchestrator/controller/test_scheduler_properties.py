"""Runs the scheduler through random histories of agents, faults and restarts, under each kind of search."""

import pytest
from hypothesis import Phase
from hypothesis.stateful import run_state_machine_as_test as run_machine

from isosweep.protocol.agent_api import Outcome
from support.properties import FACTOR, seeded
from support.service import sweep
from support.sweep_machine import VALIDATIONS, Controller, SweepMachine

HYPERBAND = {"type": "hyperband", "min_iter": 1, "eta": 2}
LADDER = {"budget": {"updates": [3, 12]}, "validations": VALIDATIONS}
SEARCHES = {
    "random": {"run_cap": 4, "repeat": {"top": 2, "seeds": 2}},
    "random within data": {"run_cap": 8, "limits": {"full_trials": 3}, "early_terminate": HYPERBAND},
    "grid": {"method": "grid", "run_cap": 4, "parameters": {"x": {"values": [0, 1]}, "y": {"values": [0, 1]}}},
    "tpe with a pruner": {"method": "bayes", "run_cap": 6, "early_terminate": HYPERBAND},
    "ladder": {"run_cap": 4, "training": LADDER},
    "freeze_thaw": {"method": "freeze_thaw", "run_cap": 6, "limits": {"paused_trials": 1}},
    "freeze_thaw within data": {"method": "freeze_thaw", "run_cap": 5, "limits": {"full_trials": 2}},
}


@pytest.mark.parametrize("search", SEARCHES)
def test_a_sweep_loses_no_trial_keeps_its_limits_and_finishes_whatever_happens(search):
    # Shortening a history that fails takes a minute, so it is done only with PROPERTY_EXAMPLES_FACTOR above 1.
    phases = [Phase.generate, Phase.shrink] if FACTOR > 1 else [Phase.generate]
    settings = seeded(35, stateful_step_count=30, phases=phases, report_multiple_bugs=False)
    run_machine(lambda: SweepMachine(SEARCHES[search]), settings=settings)


def three_trials_with_data_for_two():
    machine = SweepMachine(SEARCHES["freeze_thaw within data"])
    machine.attach_agents(3)
    return machine


def test_pausing_a_sweep_does_not_lift_its_limit_on_data():
    machine = three_trials_with_data_for_two()
    machine.pause_or_resume_the_sweep()
    while machine.attempts:
        machine.report_or_end(slot=0, loss=0)
    machine.teardown()


def test_a_leader_that_fails_at_its_end_does_not_lift_the_limit_on_data():
    machine = three_trials_with_data_for_two()
    for _ in range(VALIDATIONS):
        machine.report_or_end(slot=0, loss=0)
    machine.fail(slot=0, cause="error")
    machine.teardown()


def test_losing_an_agent_as_its_trial_pauses_does_not_lift_the_limit_on_data():
    machine = SweepMachine(SEARCHES["freeze_thaw within data"])
    machine.attach_agents(4)
    machine.lose_an_agent_before_its_trial_can_stop(slot=0, loss=0)
    machine.lose_agents_in_a_row(slot=0, loss=0, saves=[True])
    machine.teardown()


def test_the_leader_completes_after_an_overrun_and_a_restart_although_another_trial_has_diverged():
    training = {"budget": {"updates": 6}, "validations": 6}
    controller = Controller(sweep(method="freeze_thaw", run_cap=None, limits={"full_trials": 1.57}, training=training))
    controller.finish(controller.start(), Outcome(state="failed", cause="diverged"))
    leader, other = controller.start(), controller.start()
    controller.report(leader, 1.0)
    loss = 9
    while not controller.is_told_to_pause(other):
        controller.report(other, loss := loss - 0.01)
    controller.report(other, 8.9)  # It saves one validation after it was told to.
    controller.pause(other)
    controller.report(leader, 0.9)
    controller.restart()
    for loss in (0.8, 0.7, 0.6):
        controller.report(leader, loss)
        assert not controller.is_told_to_pause(leader)
