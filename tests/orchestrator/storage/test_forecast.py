"""Tests the estimate of the device time that a sweep still needs."""

import pytest

from isosweep.protocol.agent_api import Heartbeat, Outcome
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
    service.apply_action("extend", device_hours=4)
    assert service.status().device_hours_left == pytest.approx(1)


def test_the_hours_left_are_bounded_by_the_limit_on_data(service):
    service.submit(run_cap=100, limits={"full_trials": 3})
    service.complete(service.lease(), seconds=3600)
    assert service.status().device_hours_left == pytest.approx(2)
