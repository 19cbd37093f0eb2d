import threading

import pytest

from isosweep import host
from isosweep.agent.agent import Agent, AgentOptions
from isosweep.agent.attempt import Attempt
from isosweep.agent.context import Context
from isosweep.agent.devices import CONTEXT_BYTES, DeviceLimits, DevicePool, list_devices, names_with_mig
from isosweep.errors import InputError
from isosweep.trial.messages import DeviceInventory, Gpu
from support.shell import eventually

THREE = DeviceInventory([Gpu(str(n + 4), "card", f"GPU-{n}", 2**34, None, bf16=n > 0) for n in range(3)])


def test_gpus_go_to_one_trial_at_a_time():
    pool = DevicePool(THREE, DeviceLimits())
    first, second = pool.take(2), pool.take(1)
    assert (first.gpus, first.ranks, second.gpus, pool.take(1, timeout=0)) == (("4", "5"), 2, ("6",), None)
    pool.give_back(first)
    pool.give_back(second)
    assert pool.take(8).ranks == 3


def test_choosing_devices():
    assert DevicePool(THREE, DeviceLimits(devices="2,GPU-1", devices_per_trial=2)).take(1).gpus == ("6", "5")
    assert [DevicePool(THREE, DeviceLimits(share=(index, 2))).slots for index in range(2)] == [2, 1]
    assert DevicePool(THREE, DeviceLimits(devices="cpu")).take(2).gpus == ()
    assert [
        "bf16-mixed" in DevicePool(THREE, DeviceLimits(devices=devices)).precisions for devices in ("0,1", "1")
    ] == [
        False,
        True,
    ]
    with pytest.raises(InputError, match="0 to 2"):
        DevicePool(THREE, DeviceLimits(devices="3"))


def test_packed_trials_spread_over_the_gpus_and_divide_memory_and_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    pool = DevicePool(THREE, DeviceLimits(trials_per_device=2, cpus=24))
    small, wide = [pool.take(1) for _ in range(3)], pool.take(3)
    assert [each.gpus for each in small] == [("4",), ("5",), ("6",)] and wide.gpus == ("4", "5", "6")
    assert (small[0].memory_limit, small[0].threads, wide.threads) == (2**33 - CONTEXT_BYTES, 4, 12)
    assert small[0].loader_workers == wide.loader_workers == 4 and pool.take(1, timeout=0) is None
    pool.give_back(small[0])
    assert pool.take(2, timeout=0) is None and pool.take(1).gpus == ("4",)
    with pytest.raises(InputError, match="leaves no memory"):
        DevicePool(THREE, DeviceLimits(trials_per_device=32))


@pytest.mark.parametrize(
    ("listed", "names"),
    [
        (None, ["GPU-a", "MIG-x", "MIG-y"]),
        ("1", ["MIG-x", "MIG-y"]),
        ("MIG-y, 0", ["MIG-y", "0"]),
        ("GPU-a", []),
        ("", []),
    ],
)
def test_a_card_that_is_cut_up_counts_as_its_instances(listed, names):
    assert names_with_mig(listed, [("GPU-a", []), ("GPU-b", ["MIG-x", "MIG-y"])]) == names


def test_a_trial_never_spans_mig_instances():
    slices = [Gpu(name, "slice", name, 2**33, None, True) for name in ("MIG-x1", "MIG-y1")]
    assert DevicePool(DeviceInventory(slices), DeviceLimits()).take(2).gpus == ("MIG-x1",)
    assert DevicePool(DeviceInventory([*slices, *THREE.gpus]), DeviceLimits()).take(2).gpus == ("4", "5")
    assert DevicePool(DeviceInventory(slices), DeviceLimits(devices="MIG-y")).take(1).gpus == ("MIG-y1",)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_small_trials_do_not_overtake_one_that_waits_for_every_gpu(service, tmp_path, monkeypatch):
    """These GPUs do not exist, so an attempt only holds them until the test lets it go."""
    placed, may_end = [], threading.Semaphore(0)

    def hold(attempt, take):
        while (resources := take()) is None:
            pass
        placed.append((attempt._assignment.sweep.name, len(resources.gpus)))
        may_end.acquire()
        return service.complete(attempt._assignment)

    monkeypatch.setattr(Attempt, "run", hold)
    pool = DevicePool(THREE, DeviceLimits())
    context = Context(pool.describe("a", None), service.home, tmp_path, service.agent, print)
    service.submit(name="small", run_cap=6)
    (agent := threading.Thread(target=Agent(context, pool, AgentOptions(exit_when_done=True)).run, daemon=True)).start()
    eventually(lambda: len(placed) == 3)
    service.submit(name="wide", run_cap=1, training={"budget": {"updates": 1}, "devices": 3})
    may_end.release()
    eventually(lambda: service.status("wide").counts["running"])
    may_end.release(6)
    agent.join()
    assert placed == [("small", 1)] * 3 + [("wide", 3)] + [("small", 1)] * 3


@pytest.mark.gpu
def test_nvml_knows_each_gpu_that_torch_sees():
    for usage in DevicePool(list_devices(), DeviceLimits()).usage():
        assert 0 < usage.used < 1.1 * usage.total


@pytest.mark.parametrize(
    ("name", "caught"),
    [
        *(
            (name, True)
            for name in (
                "CUDA_AVAILABLE_DEVICES",
                "CUDA_VISIBLE_DEVICE",
                "cuda_visible_devices",
                "CUDA_VISABLE_DEVICES",
            )
        ),
        *(
            (name, False)
            for name in ("CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_HOME")
        ),
    ],
)
def test_misspellings_of_cuda_visible_devices(name, caught, monkeypatch):
    monkeypatch.setenv(name, "0")
    assert any(problem.startswith(name) for problem in host.misspelt_variables()) is caught
