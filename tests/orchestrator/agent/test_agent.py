"""The order in which an agent starts the trials that it leases, and what it says of them."""

import threading

import pytest

from isosweep.agent.agent import Agent, AgentOptions
from isosweep.agent.attempt import Attempt
from isosweep.agent.code_reload import PreloadedCode
from isosweep.agent.context import Context
from isosweep.agent.devices import DeviceLimits, DevicePool
from isosweep.trial.messages import DeviceInventory, Gpu, Resources
from support.shell import eventually

THREE_GPUS = DeviceInventory([Gpu(str(n), "card", f"GPU-{n}", 2**34, None, bf16=True) for n in range(3)])


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_small_trials_do_not_overtake_one_that_waits_for_every_gpu(service, tmp_path, monkeypatch):
    """These GPUs do not exist, so an attempt only holds them until the test lets it go."""
    placed = []
    may_end = threading.Semaphore(0)

    def hold_devices(attempt, acquire_devices):
        while (resources := acquire_devices()) is None:
            pass
        placed.append((attempt._assignment.sweep.name, len(resources.gpus)))
        may_end.acquire()
        return service.complete(attempt._assignment)

    monkeypatch.setattr(Attempt, "run", hold_devices)
    pool = DevicePool(THREE_GPUS, DeviceLimits())
    context = Context(pool.describe("a", None), service.home, tmp_path, service.agent, print)
    service.submit(name="small", run_cap=6)
    agent = Agent(context, pool, AgentOptions(exit_when_done=True))
    thread = threading.Thread(target=agent.run, daemon=True)
    thread.start()
    eventually(lambda: len(placed) == 3)
    service.submit(name="wide", run_cap=1, training={"budget": {"updates": 1}, "devices": 3})
    may_end.release()
    eventually(lambda: service.status("wide").counts["running"])
    may_end.release(6)
    thread.join()
    assert placed == [("small", 1)] * 3 + [("wide", 3)] + [("small", 1)] * 3


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_trial_is_announced_with_only_the_parameters_that_vary(service, tmp_path, monkeypatch):
    monkeypatch.setattr(PreloadedCode, "refresh_libraries", lambda self: False)
    lines = []
    pool = DevicePool(THREE_GPUS, DeviceLimits())
    context = Context(pool.describe("a", None), service.home, tmp_path, service.agent, lines.append)
    service.submit(
        method="grid", parameters={"depth": {"value": 2}, "one": {"values": [3]}, "width": {"values": [4, 8]}}
    )
    Attempt(context, service.lease())._prepare_job(Resources())
    assert lines == ["trial 0 of s started: width=4"]
