"""An agent finds its devices, and shares them among its trials."""

import pytest

from isosweep import host
from isosweep.agent.device_discovery import list_devices, names_with_mig
from isosweep.agent.devices import CUDA_CONTEXT_BYTES, DeviceLimits, DevicePool
from isosweep.errors import InputError
from isosweep.trial.messages import DeviceInventory, Gpu

THREE_GPUS = DeviceInventory([Gpu(str(n + 4), "card", f"GPU-{n}", 2**34, None, bf16=n > 0) for n in range(3)])


def test_gpus_go_to_one_trial_at_a_time():
    pool = DevicePool(THREE_GPUS, DeviceLimits())
    first = pool.take(2)
    second = pool.take(1)
    assert (first.gpus, first.ranks, second.gpus, pool.take(1, timeout=0)) == (("4", "5"), 2, ("6",), None)
    pool.release(first)
    pool.release(second)
    assert pool.take(8).ranks == 3


def test_choosing_devices():
    assert DevicePool(THREE_GPUS, DeviceLimits(devices="2,GPU-1", devices_per_trial=2)).take(1).gpus == ("6", "5")
    assert [DevicePool(THREE_GPUS, DeviceLimits(share=(index, 2))).slots for index in range(2)] == [2, 1]
    assert DevicePool(THREE_GPUS, DeviceLimits(devices="cpu")).take(2).gpus == ()
    assert "bf16-mixed" not in DevicePool(THREE_GPUS, DeviceLimits(devices="0,1")).precisions
    assert "bf16-mixed" in DevicePool(THREE_GPUS, DeviceLimits(devices="1")).precisions
    with pytest.raises(InputError, match="0 to 2"):
        DevicePool(THREE_GPUS, DeviceLimits(devices="3"))


def test_a_trial_gets_the_largest_free_gpu_that_has_its_precision():
    sizes = {"0": (16, True), "1": (32, False), "2": (24, True)}
    gpus = [Gpu(name, "card", f"GPU-{name}", size * 2**30, None, bf16) for name, (size, bf16) in sizes.items()]
    pool = DevicePool(DeviceInventory(gpus), DeviceLimits())
    wide = pool.take(3, precision="bf16-mixed")
    assert (wide.gpus, wide.memory) == (("2", "0"), 16 * 2**30)
    assert [card.is_free for card in pool.cards()] == [False, True, False]
    assert pool.take(1, timeout=0, precision="bf16-mixed") is None
    pool.release(wide)
    assert [pool.take(1).gpus for _ in gpus] == [("1",), ("2",), ("0",)]


def test_with_more_agents_than_gpus_some_agents_share_one():
    pools = [DevicePool(THREE_GPUS, DeviceLimits(share=(index, 5))) for index in range(5)]
    assert [pool.take(1).gpus for pool in pools] == [("4",), ("5",), ("6",), ("4",), ("5",)]


def test_packed_trials_spread_over_the_gpus_and_divide_memory_and_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    pool = DevicePool(THREE_GPUS, DeviceLimits(trials_per_device=2, cpus=24))
    small = [pool.take(1) for _ in range(3)]
    wide = pool.take(3)
    assert [trial.gpus for trial in small] == [("4",), ("5",), ("6",)] and wide.gpus == ("4", "5", "6")
    assert (small[0].memory_limit, small[0].threads, wide.threads) == (2**33 - CUDA_CONTEXT_BYTES, 4, 12)
    assert small[0].loader_workers == wide.loader_workers == 4 and pool.take(1, timeout=0) is None
    pool.release(small[0])
    assert pool.take(2, timeout=0) is None and pool.take(1).gpus == ("4",)
    with pytest.raises(InputError, match="leaves no memory"):
        DevicePool(THREE_GPUS, DeviceLimits(trials_per_device=32))


@pytest.mark.parametrize(
    ("listed", "names"),
    [
        (None, ["GPU-a", "MIG-x", "MIG-y"]),
        ("1", ["MIG-x", "MIG-y"]),
        ("MIG-y, 0", ["MIG-y", "GPU-a"]),
        ("GPU-a", []),
        ("", []),
    ],
)
def test_a_card_that_mig_divides_counts_as_its_instances(listed, names):
    assert names_with_mig(listed, [("GPU-a", []), ("GPU-b", ["MIG-x", "MIG-y"])]) == names


def test_a_trial_never_spans_mig_instances():
    slices = [Gpu(name, "slice", name, 2**33, None, True) for name in ("MIG-x1", "MIG-y1")]
    assert DevicePool(DeviceInventory(slices), DeviceLimits()).take(2).gpus == ("MIG-x1",)
    assert DevicePool(DeviceInventory([*slices, *THREE_GPUS.gpus]), DeviceLimits()).take(2).gpus == ("4", "5")
    assert DevicePool(DeviceInventory(slices), DeviceLimits(devices="MIG-y")).take(1).gpus == ("MIG-y1",)


@pytest.mark.gpu
def test_nvml_knows_each_gpu_that_torch_sees():
    for usage in DevicePool(list_devices(), DeviceLimits()).usage():
        assert 0 < usage.used < 1.1 * usage.total


@pytest.mark.parametrize(
    ("name", "caught"),
    [
        ("CUDA_AVAILABLE_DEVICES", True),
        ("CUDA_VISIBLE_DEVICE", True),
        ("cuda_visible_devices", True),
        ("CUDA_VISABLE_DEVICES", True),
        ("CUDA_DEVICE_ORDER", False),
        ("NVIDIA_VISIBLE_DEVICES", False),
        ("HIP_VISIBLE_DEVICES", False),
        ("CUDA_HOME", False),
    ],
)
def test_misspellings_of_cuda_visible_devices(name, caught, monkeypatch):
    monkeypatch.setenv(name, "0")
    assert any(problem.startswith(name) for problem in host.misspelt_variables()) is caught
