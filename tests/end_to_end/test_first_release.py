"""What the first release stored opens and resumes, and its agents are told to upgrade."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import optuna
import pytest

from isosweep.protocol.operator_api import Submission
from isosweep.storage.database import Database
from isosweep.sweepfile import features
from isosweep.sweepfile.schema import Sweep
from support import release
from support.service import Service, request, sweep
from support.shell import eventually

STORED = json.loads((release.RELEASED / "trials.json").read_text())


@pytest.fixture
def shell(shell):
    shutil.copytree(release.RELEASED / "project", shell.folder, dirs_exist_ok=True)
    return shell


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return release.unpack(tmp_path_factory.mktemp("release"))


def updates_made(shell, name, trial):
    return [
        int(update) for update in re.findall(r"made update (\d+)", shell.run("logs", trial, "--sweep", name).stdout)
    ]


def test_its_state_folder_opens_whole(shell):
    shutil.copytree(release.RELEASED / "state", shell.home)
    for name, trials in STORED.items():
        read = shell.json("trials", name)
        assert [{key: now[key] for key in then} for now, then in zip(read, trials, strict=True)] == trials
        shell.run("best", name, f"--checkpoint={name}.best")
        assert updates_made(shell, name, 0) == list(range(1, 13))


@pytest.mark.slow
def test_its_trials_resume_to_their_twins_values_and_its_histories_reach_wandb(shell, wandb_server):
    shutil.copytree(release.RELEASED / "state", shell.home)
    for name, (complete, _) in STORED.items():
        assert f"Continuing sweep {name}" in shell.run("launch", f"{name}.yaml", "--agents=1", "--port=0").stdout
        resumed = shell.json("trials", name)[1]
        assert (resumed["attempts"], resumed["value"]) == (2, pytest.approx(complete["value"], rel=1e-5))
        assert updates_made(shell, name, 1) == list(range(1, 13))
        study = optuna.load_study(study_name=name, storage=f"sqlite:///{shell.home / 'sweeps.db'}")
        assert [trial.value for trial in study.trials] == [complete["value"], resumed["value"]]
    shell.run("sync", "recipe", env=wandb_server.env)
    for run in wandb_server.runs_of("recipe"):
        assert [row["trainer/global_step"] for row in wandb_server.history(run) if "loss" in row] == [4, 8, 12]


@pytest.mark.slow
def test_its_agent_is_told_to_upgrade_and_leaves_the_trials_that_it_could_not_resume(shell, released):
    shell.env["WANDB_MODE"] = "disabled"
    launch = shell.start("launch", "recipe.yaml", "--port=0")
    release.hand_back_in_mid_run(shell)
    shell.start("agent", env=released).wait_for("its isosweep is too old for this controller. Upgrade it there.")
    shell.run("agent", "--exit-when-done")
    launch.wait()
    assert [(trial["state"], trial["attempts"]) for trial in shell.json("trials")] == [("complete", 2), ("complete", 1)]


@pytest.mark.slow
def test_todays_agent_works_with_its_controller(shell, released):
    shell.env["WANDB_MODE"] = "disabled"
    launch = shell.start("launch", "program.yaml", "--port=0", env=released)
    release.hand_back_in_mid_run(shell)
    shell.run("agent", "--exit-when-done")
    launch.wait()
    assert [trial["value"] for trial in shell.json("trials")] == pytest.approx([STORED["program"][0]["value"]] * 2)


@pytest.mark.long
def test_its_hubert_sweep_continues_after_an_upgrade_to_the_value_that_it_would_have_had(shell, released):
    shell.env["WANDB_MODE"] = "disabled"
    pins = ["notional_batch=16", "lr=2e-3", "training.budget.updates=32", "training.validations=8"]
    released_file = Path(released["PYTHONPATH"].split(os.pathsep)[0]).with_name("sweeps") / "hubert.yaml"
    arguments = [released_file, *(f"--set={pin}" for pin in pins)]
    old_cache = {"ISOBATCH_CACHE": str(shell.folder / "old-cache")}
    launch = shell.start("launch", *arguments, "--run-cap=1", "--agents=1", "--port=0", env=released | old_cache)
    eventually(lambda: list(shell.home.glob("checkpoints/*/*.ckpt")), 240)
    launch.process.terminate()
    launch.process.wait()
    shell.serve()
    shell.run("agent", "--exit-when-done")  # It makes the labels again, and the controller compares them.
    (trial,) = shell.json("trials")
    assert "attempt 2 resumed from update" in shell.run("logs", 0).stdout
    undisturbed = shell.json("train", *arguments, env=released | old_cache)
    assert trial["value"] == pytest.approx(undisturbed["value"], rel=1e-5)


@pytest.fixture
def newer_service(shell, monkeypatch):
    """A controller to which `training.tf32` and `method: qmc` are new since the first release."""
    monkeypatch.setattr(features, "RELEASED", features.RELEASED - {"Training.tf32", "Sweep.method=qmc"})
    monkeypatch.setenv("WANDB_MODE", "offline")
    shell.home.mkdir()
    with Service(shell.home, Database(str(shell.home / "sweeps.db"))) as service:
        yield service.restart(lease_seconds=2)


def test_a_new_key_is_sent_only_when_it_is_set_and_only_to_agents_that_know_it(newer_service):
    assert "tf32" not in Submission(sweep=sweep()).model_dump(mode="json")["sweep"]["training"]
    assert {"Training.tf32", "Sweep.method=qmc"} <= features.known(Sweep)
    newer_service.submit(name="new", method="qmc", training={"budget": {"updates": 1}, "tf32": True})
    newer_service.submit(name="old")
    assert [newer_service.lease().sweep.name for _ in range(2)] == ["old", "old"]
    assert newer_service.operator.agents()[0].problems == [
        "new: its isosweep is too old for method=qmc, tf32. Upgrade it there."
    ]
    assert newer_service.agent.lease(request(features=list(features.known(Sweep)))).assignment.sweep.training.tf32


def test_the_keys_that_are_listed_as_released_are_that_releases(shell, released):
    listing = """
from isosweep.sweepfile import base, schema
print(*(f"{section.__name__}.{key}" for section in base.Section.__subclasses__() for key in section.model_fields))
"""
    keys = subprocess.check_output([sys.executable, "-c", listing], env=shell.env | released, text=True).split()
    assert {feature for feature in features.RELEASED if "=" not in feature} == set(keys)
