"""Scripts that were written for W&B sweeps, online and offline. They share one controller and agent per mode."""

import subprocess

import optuna
import pytest
from ruamel.yaml import YAML

from support.shell import Shell, eventually
from support.wandb_server import WandbServer

pytestmark = pytest.mark.slow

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
    earlier = set(shell.folder.rglob("offline-run-*"))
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
        assert len(set(shell.folder.rglob("offline-run-*")) - earlier) == 3
        return
    sweep_id, mirror = list(wandb.sweeps.items())[-1]
    assert YAML().load(mirror["config"])["parameters"]["rate"]["values"] == [0.5, 2, 1e-5]
    for trial, name in zip(trials, wandb.runs_of(kind), strict=True):
        run, config = wandb.runs[name], wandb.config(name)
        assert (run["sweep"], run["exitcode"], run["commit"]) == (sweep_id, 0, shell.commit)
        assert config["rate"] == trial["params"]["rate"] and config.keys() <= {"rate", "epochs", "_wandb"}
        assert wandb.summary(name)["loss"] == trial["value"]
        assert run.get("tags", []) == ["pruned"] * (trial["state"] == "pruned")
        assert [row["epoch"] for row in wandb.history(name)] == list(range(trial["updates"]))


@pytest.mark.parametrize("shell", MODES[:1], indirect=True)
def test_runs_are_tagged_and_a_script_with_no_wandb_gets_one_too(shell):
    command = ["${interpreter}", "${program}", "${args_json}"]
    shell.run("launch", shell.program_sweep("bare", "with_report.py", {"fault": ["kill", "nan"]}, command=command))
    shell.run(
        "launch",
        shell.toy_sweep({"lr": {"value": 1}, "fault": {"value": "nan"}}, {"budget": {"updates": 60}}),
        status=1,
    )
    runs = eventually(lambda: [*shell.wandb.runs_of("bare"), *shell.wandb.runs_of("toy")])
    tags = [["resumed"], ["failed", "diverged"], ["failed", "diverged"]]
    eventually(lambda: [shell.wandb.runs[run].get("tags") for run in runs] == tags)
    assert [row["loss"] for row in shell.wandb.history(runs[0])] == [3, 2, 1, 0, 1, 2]
    assert shell.wandb.summary(runs[0])["loss"] == 0 and shell.wandb.runs[runs[2]]["commit"] == shell.commit
    assert shell.wandb.config(runs[2])["probe.parameters"] == 4 * (4 * 256 + 256 + 256 + 1)


@pytest.mark.parametrize("shell", MODES[:1], indirect=True)
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_script_with_our_trainer_logs_its_plan_and_vitals(shell, devices):
    name = f"trainer{devices}"
    (trial,) = shell.ended(
        shell.program_sweep(name, "with_trainer.py", {"devices": [devices]}, metric={"name": "val_loss"})
    )
    (run,) = shell.wandb.runs_of(name)
    summary, rows = shell.wandb.summary(run), shell.wandb.history(run)
    assert (summary["sweep/world_size"], summary["sweep/micro_batch"]) == (devices, 24 // devices)
    assert summary["sweep/probe.passes"] > 0
    assert [row["trainer/data_seen"] for row in rows if "trainer/grad_norm" in row][:4] == [24, 48, 96, 131]
    assert shell.wandb.summary(run)["val_loss"] == trial["value"] == min(row.get("val_loss", 9) for row in rows)
