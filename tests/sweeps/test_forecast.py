"""What the controller works out across trials: the time left, and whether their labels agree."""

import pytest

from isosweep.protocol.agent_api import DataFingerprint, Heartbeat, Outcome
from support.service import request
from support.shell import eventually


def test_the_hours_left_follow_from_the_pace_and_then_from_ended_trials(service):
    service.submit(run_cap=5, training={"budget": {"updates": 100}, "devices": 2})
    first = service.lease()
    assert service.status().device_hours_left is None
    service.agent.heartbeat(first.token, Heartbeat(agent=request().agent, updates=25, seconds=900))
    assert eventually(lambda: service.status().device_hours_left) == pytest.approx(1.5 + 4 * 2)
    service.complete(first, seconds=3600)
    service.agent.finish(service.lease().token, Outcome(state="pruned", value=9, seconds=1800))
    assert service.status().device_hours_left == pytest.approx(3 * 1.5)
    service.steer("extend", device_hours=4)
    assert service.status().device_hours_left == pytest.approx(1)


def test_labels_must_match_those_of_the_first_trial_with_the_same_data_settings(service):
    service.submit(method="grid", run_cap=4, parameters={"data.n": {"values": [1, 2]}, "x": {"values": [1, 2]}})
    held = [service.lease(name) for name in "abcd"]

    def reason(index, fingerprint):
        return service.agent.attest(held[index].token, DataFingerprint(fingerprint=fingerprint)).reason

    assert reason(0, "one") is None and reason(2, "two") is None
    service.restart()
    assert (
        reason(1, "one") is None
        and reason(3, "one") == "Its labels have the fingerprint one, but this sweep's, from c, have two."
    )
