"""Scripts that were written for W&B sweeps, online and offline. They share one controller and agent per mode."""

import subprocess

import optuna
import pytest
from ruamel.yaml import YAML

from support.shell import Shell
from support.wandb_server import WandbServer

BANDS = {"type": "hyperband", "min_iter": 2}
HYDRA = ["${env}", "${interpreter}", "${program}", "${args_no_hyphens}"]
MODES = [pytest.param(mode, marks=pytest.mark.xdist_group(mode)) for mode in ("online", "offline")]


@pytest.fixture(scope="module", params=MODES)
def shell(request, tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("scripts")) as shell, WandbServer() as server:
        shell.wandb = server if request.param == "online" else None
        shell.env |= server.env if shell.wandb else {}
        git = ["git", "-C", shell.folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["commit", "--allow-empty", "-m", "First"], ["rev-parse", "HEAD"]):
            shell.commit = subprocess.run([*git, *step], check=True, capture_output=True, text=True).stdout.strip()
        serve, _ = shell.start("serve", "--port=0"), shell.start("agent")
        serve.wait_for("listening")
        yield shell


@pytest.mark.parametrize(("kind", "command"), [("argparse", None), ("config", None), ("hydra", HYDRA)])
def test_an_unchanged_script_completes_a_pruned_sweep(shell, kind, command):
    assert "isosweep" not in (shell.folder / f"with_{kind}.py").read_text()
    keys = {"command": command, "early_terminate": BANDS}
    trials = shell.ended(shell.program_sweep(kind, f"with_{kind}.py", {"rate": [0.5, 2, 1e-5]}, **keys))
    results = [("complete", 0.5), ("pruned", 4), ("complete", 1e-5)]
    assert [(trial["state"], trial["value"]) for trial in trials] == results
    study = optuna.load_study(study_name=kind, storage=f"sqlite:///{shell.home / 'sweeps.db'}").trials
    assert [(trial.state.name.lower(), trial.value) for trial in study] == results
    assert study[1].intermediate_values == {0: 5, 1: 4}
    log = shell.run("logs", 1).stdout
    assert "finished epoch 0" in log and "finished epoch 1" not in log and "warm start" in log
    assert "tidied up" in log or kind != "argparse"
    if (wandb := shell.wandb) is None:
        assert len(list(shell.folder.rglob("offline-run-*"))) % 3 == 0 < len(list(shell.folder.rglob("offline-run-*")))
        return
    sweep_id, mirror = list(wandb.sweeps.items())[-1]
    assert YAML().load(mirror["config"])["parameters"]["rate"]["values"] == [0.5, 2, 1e-5]
    for trial, name in zip(trials, wandb.runs_of(kind), strict=True):
        run, config = wandb.runs[name], wandb.config(name)
        assert (run["sweep"], run["exitcode"], run["commit"]) == (sweep_id, 0, shell.commit)
        assert (config["rate"], config["git_commit"]) == (trial["params"]["rate"], shell.commit)
        assert wandb.summary(name)["loss"] == trial["value"]
        assert run.get("tags", []) == ["pruned"] * (trial["state"] == "pruned")
        assert [row["epoch"] for row in wandb.history(name)] == list(range(trial["updates"]))
