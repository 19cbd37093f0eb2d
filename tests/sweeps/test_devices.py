import pytest

from isosweep import machine
from isosweep.agent.devices import Limits, Pool
from isosweep.errors import InputError
from isosweep.trial.job import Gpu, Survey

THREE = Survey([Gpu(str(n + 4), "card", f"GPU-{n}", 2**34, None, bf16=n > 0) for n in range(3)])


def test_gpus_go_to_one_trial_at_a_time():
    pool = Pool(THREE, Limits())
    first, second = pool.take(2), pool.take(1)
    assert (first.gpus, first.ranks, second.gpus, pool.take(1, timeout=0)) == (("4", "5"), 2, ("6",), None)
    pool.give_back(first)
    pool.give_back(second)
    assert pool.take(8).ranks == 3


def test_choosing_devices():
    assert Pool(THREE, Limits(devices="2,GPU-1", devices_per_trial=2)).take(1).gpus == ("6", "5")
    assert [Pool(THREE, Limits(share=(index, 2))).slots for index in range(2)] == [2, 1]
    assert Pool(THREE, Limits(devices="cpu")).take(2).gpus == ()
    assert ["bf16-mixed" in Pool(THREE, Limits(devices=devices)).precisions for devices in ("0,1", "1")] == [
        False,
        True,
    ]
    with pytest.raises(InputError, match="0 to 2"):
        Pool(THREE, Limits(devices="3"))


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
    assert any(problem.startswith(name) for problem in machine.misspelt_variables()) is caught
