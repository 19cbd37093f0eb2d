"""The `sweep` command finds a machine's GPUs, says which it cannot use, and runs whole sweeps on the others."""

import pytest

from support.simulated_gpu import cards
from support.simulated_gpu.cards import Card

pytestmark = pytest.mark.simulated_gpu
MIB = 2**20
SLOW_AND_SMALL = Card("Small", 2 * MIB, (7, 5), "GPU-small")
FAST_AND_LARGE = Card("Large", 24 * MIB, (9, 0), "GPU-large")


def plug_in(shell, *plugged):
    del shell.env["CUDA_VISIBLE_DEVICES"]
    shell.env |= cards.environment(*plugged) | {"WANDB_MODE": "disabled"}


def test_a_gpu_with_too_old_a_driver_is_not_taken_for_a_cpu(shell):
    plug_in(shell, Card(has_working_driver=False))
    for command in ("agent", "doctor"):
        done = shell.run(command, status=1)
        assert "NVIDIA GPU, with driver 470.0" in done.stdout + done.stderr
    assert "ready on the CPU" in shell.run("agent", "--devices=cpu", "--max-idle=1s").stdout
    code = "import isobatch; from support.training import *; isobatch.Trainer().fit(Classifier(), DataLoader(table()))"
    assert "driver on your system is too old" in shell.start_command("python", "-c", code).wait(status=1)


def test_a_card_that_torch_has_no_kernels_for_is_named_and_left_out(shell):
    plug_in(shell, Card("Old", capability=(6, 1), uuid="GPU-old"), FAST_AND_LARGE)
    done = shell.run("agent", "--max-idle=1s")
    assert "ready on GPU 1 (Large)." in done.stdout and "GPU 0 (Old): its compute capability is 6.1" in done.stderr
    assert "--devices cpu" in shell.run("agent", status=1, env={"CUDA_VISIBLE_DEVICES": "GPU-old"}).stderr


@pytest.mark.parametrize("order", ["FASTEST_FIRST", "PCI_BUS_ID"])
def test_an_index_is_that_of_nvidia_smi_and_its_trial_runs_there(shell, order):
    plug_in(shell, SLOW_AND_SMALL, FAST_AND_LARGE)
    shell.env["CUDA_DEVICE_ORDER"] = order
    program = "import isosweep, torch; isosweep.report(loss=torch.cuda.get_device_properties(0).total_memory)"
    launch = shell.start(
        "launch", shell.program_sweep("which", shell.script("which.py", program), {"x": [1]}), "--port=0"
    )
    assert "GPU 0 (Small)" in shell.run("agent", "--devices=0", "--exit-when-done").stdout
    launch.wait()
    assert shell.json("trials")[0]["value"] == SLOW_AND_SMALL.total_bytes


def sweep_on_both_cards(shell, parameters, training=None):
    plug_in(shell, SLOW_AND_SMALL, FAST_AND_LARGE)
    launch = shell.start("launch", shell.toy_sweep({"lr": {"value": 0.001}} | parameters, training), "--port=0")
    shell.run("agent", "--exit-when-done")
    launch.wait()
    return shell.json("trials")


def test_one_configuration_has_one_value_on_two_unequal_gpus(shell):
    parameters = {"notional_batch": {"value": 128}, "width": {"value": 4096}, "copy": {"values": [0, 1]}}
    on_large, on_small = sweep_on_both_cards(shell, parameters)
    assert on_large["accumulation_steps"] == 1 and on_small["accumulation_steps"] > 2
    assert on_small["value"] == pytest.approx(on_large["value"], rel=1e-5)


def test_a_trial_that_is_too_big_for_one_gpu_moves_to_the_other(shell):
    trials = sweep_on_both_cards(shell, {"width": {"value": 40_000}, "copy": {"values": [0, 1]}, "lr": {"value": 1e-5}})
    assert [(trial["state"], trial["attempts"]) for trial in trials] == [("complete", 1), ("complete", 2)]


def test_a_bf16_sweep_runs_on_the_gpu_that_has_bf16(shell):
    trials = sweep_on_both_cards(shell, {"copy": {"values": [0, 1]}}, {"precision": "bf16-mixed"})
    assert [(trial["state"], trial["attempts"]) for trial in trials] == [("complete", 1)] * 2


def test_the_gpu_check_prints_a_table(shell):
    plug_in(shell, Card(total_bytes=256 * MIB))
    table = shell.run("doctor", "--gpu-check").stdout
    results = [line.split(" | ")[1] for line in table.splitlines() if line.startswith("| ")]
    assert results == ["Result", *["pass"] * 6, "measured"], table
    assert "Simulated GPU, 256.0 MiB, capability 9.0" in table and "driver 470.0" in table
    assert "needs a GPU" in shell.run("doctor", "--gpu-check", status=1, env={"CUDA_VISIBLE_DEVICES": ""}).stderr
