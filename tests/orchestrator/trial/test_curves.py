"""The curves of a trial's other metrics, from its session to the stored results."""

import numpy as np
import pytest

from isosweep.protocol.agent_api import Outcome, Progress
from isosweep.protocol.operator_api import Submission
from isosweep.trial.curves import CurveRecorder
from support.service import sweep


def recorded(rows):
    """Each row is a value, its axis, its position and its iteration."""
    recorder = CurveRecorder()
    for value, *where in rows:
        recorder.add({"m": value}, *where)
    (curves,) = recorder.take_changed()
    assert not list(recorder.take_changed())
    return curves


def test_a_long_series_is_averaged_over_equal_stretches():
    values = np.random.default_rng(0).normal(size=1000)
    curve = recorded((value, "updates", update, 0) for update, value in enumerate(values, 1))["m"]
    assert curve.x == list(range(8, 1001, 8))
    assert curve.y == pytest.approx(values.reshape(-1, 8).mean(1))


def test_steps_that_start_again_give_way_to_a_count():
    curve = recorded([(1, "step", 0, 0), (float("nan"), "step", 1, 0), (2, "step", 1, 0), (3, "step", 0, 1)])["m"]
    assert (curve.axis, curve.x, curve.y) == ("values", [1, 2, 3], [1, 2, 3])


@pytest.mark.parametrize("axis", ["updates", "values"])
def test_a_resumed_trial_has_the_curve_of_an_undisturbed_one(service, axis):
    rows = [(10.0 - epoch, axis, 5 * epoch, epoch) for epoch in range(6)]
    lost = [(99, *row[1:]) for row in rows[2:4]]
    service.submit(method="bayes", run_cap=1)
    first = service.lease()
    for sent in (rows[:1], rows[:2] + lost, rows[:2] + lost):
        service.agent.progress(first.token, Progress(curves=recorded(sent)))
    service.agent.finish(first.token, Outcome(state="released"))
    second = service.lease()
    service.agent.progress(second.token, Progress(curves=recorded(rows[2:])))
    service.complete(second)
    service.operator.submit(Submission(sweep=sweep(name="next", method="bayes"), from_sweep="s"))
    service.operator.delete("s")

    undisturbed = recorded(rows)["m"]
    curve = service.operator.metric_curves("next", [0, 5]).curves["m"][0]
    assert (curve.axis, curve.x, curve.y) == (axis, undisturbed.x, undisturbed.y)
    assert service.operator.metric_curves("next", []).curves == {}
