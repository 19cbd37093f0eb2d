"""Tests what the controller keeps of a trial for the case that an audit fails, and what it drops if one does."""

import numpy as np

from isosweep.protocol.agent_api import Outcome, Report, Rollback
from isosweep.protocol.records import AuditMark

TRAINING = {"budget": {"updates": 80}, "validations": 8}


def validate(service, held, step, value, audited_step, is_result=False):
    """Report a value and save a checkpoint. The last audit that passed came just after `audited_step`."""
    updates = 10 * (step + 1)
    service.agent.reports(held.token, [Report(step=step, value=value, updates=updates, metrics={"v": value})])
    mark = {"audited_checkpoint": 10 * (audited_step + 1), "audited_iterations": audited_step + 1}
    service.upload(held, updates, b"weights", is_result=is_result, **mark)


def roll_back(service, held, checkpoint, iterations):
    rollback = Rollback(audit_mark=AuditMark(checkpoint=checkpoint, iterations=iterations), failed_modes=["step"])
    return service.agent.finish(held.token, Outcome(state="released", error="An audit failed.", rollback=rollback))


def stored(service):
    reader = service.server.controller.services.reader
    return reader.trial(reader.sweep(), 0)


def kept(service):
    return [checkpoint.updates for checkpoint in stored(service).checkpoints]


def train_past_an_audit(service):
    """Validate six times, of which two are audited. The first and the third gave the best value so far."""
    service.submit(run_cap=1, training=TRAINING, metric={"name": "v", "summary": "best"})
    held = service.lease()
    for step, value in enumerate([5, 6, 4, 7, 7, 7]):
        validate(service, held, step, value, audited_step=min(step, 1), is_result=value < 6)
    return held


def test_a_running_or_paused_trial_keeps_its_last_audited_checkpoint_and_its_best_weights_until_then(service):
    held = train_past_an_audit(service)
    assert kept(service) == [10, 20, 30, 50, 60]
    service.agent.finish(held.token, Outcome(state="paused"))
    assert kept(service) == [10, 20, 30, 60]


def test_it_goes_back_to_what_was_audited_and_takes_new_values_from_there(service):
    held = train_past_an_audit(service)
    service.agent.finish(held.token, Outcome(state="released"))
    held = service.lease("another")
    assert held.checkpoints.checkpoints[-1].audit_mark == AuditMark(checkpoint=20, iterations=2)
    for _ in range(2):  # The first reply may be lost.
        receipt = roll_back(service, held, checkpoint=20, iterations=2)
    assert receipt.trial.summary("v") == "trial 0 will run again: An audit failed."
    trial = stored(service)
    assert (trial.curve, trial.value, trial.updates, trial.strikes, trial.metrics) == ([5, 6], 5, 20, 0, {})
    assert len(list(service.home.home.glob("checkpoints/*/*.ckpt"))) == len(kept(service)) == 2

    held = service.restart().lease()
    assert held.failed_modes == ["step"]
    validate(service, held, 2, 8, audited_step=2)
    service.complete(held, 5)
    assert (stored(service).curve, kept(service)) == ([5, 6, 8], [10])
    (in_study,) = service.study()
    np.testing.assert_equal(list(in_study.intermediate_values.values()), [5, 6, 8, np.nan, np.nan, np.nan])


def test_with_no_audited_checkpoint_it_starts_again_and_the_pruner_forgets_its_rungs(service):
    service.submit(run_cap=1, training=TRAINING, pruner={"name": "successive_halving", "min_resource": 1})
    held = service.lease()
    for step in range(3):
        validate(service, held, step, 9 - step, audited_step=-1)
    assert stored(service).memo == {"completed_rung_0": 8}
    roll_back(service, held, checkpoint=-1, iterations=0)
    trial = stored(service)
    assert (trial.state, trial.curve, trial.value, trial.checkpoints, trial.memo) == ("queued", [], None, [], {})


def test_values_of_updates_that_were_lost_before_an_audit_give_way_to_the_next_attempts(service):
    service.submit(run_cap=1, training=TRAINING, metric={"name": "v", "summary": "last"})
    held = service.lease()
    validate(service, held, 0, 5, audited_step=0)
    service.agent.reports(held.token, [Report(step=step, value=1, updates=10 * (step + 1)) for step in (1, 2)])
    service.fail(held, "killed")

    held = service.lease()
    validate(service, held, 1, 4, audited_step=1)
    validate(service, held, 2, 3, audited_step=2)
    trial = stored(service)
    assert (trial.curve, trial.value, trial.metrics) == ([5, 4, 3], 3, {"v": 3})
    (in_study,) = service.study()
    assert list(in_study.intermediate_values.values()) == [5, 4, 3]
