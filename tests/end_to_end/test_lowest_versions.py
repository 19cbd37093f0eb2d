"""Small sweeps in an environment that has the lowest versions that pyproject.toml allows."""

import os
from pathlib import Path

import pytest

from support.paths import HUBERT
from support.shell import eventually

pytestmark = pytest.mark.lowest


@pytest.fixture
def shell(shell, request):
    if (command := request.config.getoption("lowest")) is None:
        pytest.skip("runs under `make test-lowest`")
    shell.command = [command]
    shell.env["PATH"] = f"{Path(command).parent}{os.pathsep}{shell.env['PATH']}"
    return shell


def test_the_hubert_sweep_with_wandb_and_s3_and_the_commands_that_read_it(shell, wandb_server, s3):
    shell.env |= wandb_server.env | s3.env
    s3.client.create_bucket(Bucket="bucket")
    small = ["--run-cap=5", "--set=training.budget.units=200", "--set=training.checkpoint_url=s3://bucket/sweeps"]
    shell.run("launch", HUBERT, *small, "--agents=1", "--port=0")
    trials = shell.json("trials")
    assert {trial["state"] for trial in trials} <= {"complete", "pruned"} and trials[-1]["sampler"] == "freeze_thaw"
    assert len(wandb_server.members("sweep0")) == 5
    for command in ("--help", "doctor", "report", "trials --csv", "best --yaml", "best --checkpoint=b.ckpt", "sync"):
        shell.run(*command.split())
    assert "#SBATCH" in shell.run("agent", "--on=slurm", "--dry-run").stdout
    shell.start("dashboard", "--port=0").wait_for("read-only")


def test_a_program_that_is_stopped_resumes_to_the_same_value(shell):
    (shell.folder / "wait").touch()
    shell.env["TOY_SECONDS_PER_UPDATE"] = "0.1"
    file = shell.program_sweep("s", "with_trainer.py", {"copy": [1, 2]}, metric={"name": "val_loss"})
    launch, agent = shell.start("launch", file, "--port=0"), shell.start("agent")
    eventually((shell.folder / "waiting").exists)
    agent.process.terminate()
    agent.wait_for("asked to stop")
    (shell.folder / "wait").unlink()
    agent.wait()
    shell.run("agent", "--exit-when-done")
    launch.wait()
    disturbed, undisturbed = shell.json("trials")
    assert (disturbed["attempts"], disturbed["value"]) == (2, undisturbed["value"])


@pytest.mark.parametrize("method", ["bayes", "gp", "cmaes", "qmc"])
def test_each_sampler(shell, method):
    file = shell.toy_sweep({"lr": {"min": 0.001, "max": 0.01}, "unused": {"min": 0.0, "max": 1.0}}, method=method)
    trials = shell.ended(file, "--run-cap=5", "--agents=1", "--port=0")
    assert [trial["state"] for trial in trials] == ["complete"] * 5
    assert trials[-1]["sampler"] == ("tpe" if method == "bayes" else method)
