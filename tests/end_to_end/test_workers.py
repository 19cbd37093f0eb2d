"""Launchers and agents that come and go, and what W&B sees of them."""

import re
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

from support.shell import eventually


def values(trials):
    return [(trial["state"], trial["value"]) for trial in trials]


def test_wandb_gets_a_native_sweep_and_a_run_per_trial(shell, wandb_server):
    shell.env |= wandb_server.env
    training = {"lr_scaling": {"rule": "linear", "reference_batch": 48}, "max_micro_batch": 10}
    file = shell.toy_sweep(training=training, early_terminate={"type": "hyperband", "min_iter": 1})
    output = shell.run("launch", file, "--agents=1", "--port=0").stdout
    assert "\x1b" not in output and "trial 0: notional 24 = micro-batch 8 x 3 steps x 1 device" in output
    ((sweep_id, sweep),) = wandb_server.sweeps.items()
    assert YAML().load(sweep["config"])["parameters"]["lr"]["values"] == [0.01, 0.001]
    assert sweep["state"] == "FINISHED"
    assert shell.json("status")["wandb_url"] in output
    trials = shell.json("trials")
    assert [trial["state"] for trial in trials] == ["complete", "pruned"]
    for trial, (name, run) in zip(trials, wandb_server.runs.items(), strict=True):
        plan = {"micro_batch": 8, "accumulation_steps": 3, "device": "cpu", "applied_lr": trial["params"]["lr"] / 2}
        assert (trial["params"] | plan).items() <= wandb_server.config(name).items()
        assert (run["sweep"], run["exitcode"], wandb_server.summary(name)["val_loss"]) == (sweep_id, 0, trial["value"])
        assert ("pruned" in run.get("tags", [])) is (trial["state"] == "pruned")
        validated = [row["trainer/global_step"] for row in wandb_server.history(name) if "val_loss" in row]
        assert validated == list(range(2, trial["updates"] + 1, 2))
        rows = wandb_server.history(name)
        by_data = [(row["trainer/data_seen"], row["by_data_seen/val_loss"]) for row in rows if "val_loss" in row]
        assert by_data[0] == (48, next(row["val_loss"] for row in rows if "val_loss" in row))
        vitals = [row for row in rows if "trainer/lr" in row]
        assert [row["trainer/lr"] for row in vitals] == [trial["params"]["lr"] / 8] * trial["updates"]
        assert all(row[f"trainer/{key}"] > 0 for row in vitals for key in ("grad_norm", "throughput", "peak_memory"))


@pytest.mark.slow
def test_wandb_refusing_the_key_fails_no_trial(shell, wandb_server):
    wandb_server.fault = 401
    output = shell.run(
        "launch", shell.toy_sweep(), "--agents=1", "--port=0", "--run-cap=1", env=wandb_server.env
    ).stdout
    assert "W&B did not create the sweep" in output and "kept offline" in output and "Best trial 0" in output


DEAF_CORE = """
import psutil, wandb
from isosweep.script.wandb_init import open_run

frozen = []

def init(**arguments):
    try:
        return wandb.init(**arguments)
    except wandb.Error:
        frozen.extend(psutil.Process().children())
        frozen[0].suspend()
        raise

run = open_run(wandb, init, {"id": "same"}, print)
run.finish()
print("offline:", run.offline)
frozen.pop().kill()
"""


def test_a_run_goes_offline_although_wandbs_process_misses_the_order_to_end(shell, wandb_server):
    wandb_server.fault = 401
    options = {"env": shell.env | wandb_server.env, "cwd": shell.folder, "text": True, "timeout": 60}
    assert "offline: True" in subprocess.check_output([sys.executable, "-c", DEAF_CORE], **options)


@pytest.mark.slow
def test_an_agent_elsewhere_attaches_with_the_printed_command(shell):
    launch = shell.start("launch", shell.toy_sweep(), "--host=0.0.0.0", "--port=0")
    launch.wait_for("Trials start")
    token, rest = re.search(r"SWEEP_TOKEN=(\w+) sweep agent --url https://\S+:(\d+/\S+)", launch.output).groups()
    env, url = {"SWEEP_HOME": str(shell.folder / "elsewhere"), "SWEEP_TOKEN": token}, f"https://127.0.0.1:{rest}"
    shell.run("agent", "--url", url, "--count=1", "--name=first", "--max-micro-batch=5", env=env)
    assert shell.json("status", env=env | {"SWEEP_URL": url})["counts"]["complete"] == 1
    shell.run("agent", "--url", url, "--exit-when-done", "--name=second", "--devices-per-trial=2", env=env)
    launch.wait()
    found = [(t["agent"], t["accumulation_steps"], t["metrics"]["world_size"]) for t in shell.json("trials")]
    assert found == [("first", 5, 1), ("second", 1, 2)]


@pytest.mark.slow
def test_an_interrupted_launch_continues_and_an_ended_one_starts_anew(shell):
    arguments = ["launch", shell.toy_sweep(), "--agents=1", "--port=0"]
    (shell.folder / "hold").touch()
    launch = shell.start(*arguments)
    eventually((shell.folder / "held").exists)
    launch.process.terminate()
    assert "Launch it in the same way to continue it" in launch.wait(130)
    assert [(trial["state"], trial["updates"]) for trial in shell.json("trials")] == [("queued", 2)]
    (shell.folder / "hold").unlink()
    assert "Continuing sweep toy" in shell.run(*arguments).stdout
    assert "Starting sweep toy-2, because toy has ended" in shell.run(*arguments, "--detach").stdout
    eventually(lambda: shell.json("status")["state"] == "finished")
    assert values(shell.json("trials", "toy")) == values(shell.json("trials", "toy-2"))


@pytest.mark.slow
def test_a_sweep_whose_first_trials_all_fail_stops_and_says_why(shell):
    file = shell.toy_sweep(method="random", run_cap=50, metric={"name": "val/loss"})
    assert "Did you mean 'val_loss'?" in shell.run("launch", file, "--agents=1", "--port=0", status=1).stderr
    assert (shell.json("status")["state"], len(shell.json("trials"))) == ("failed", 3)
