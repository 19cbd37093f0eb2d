"""Lightning scripts as people have them, shipped to agents in empty folders, from an installed wheel."""

import inspect
import json
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import optuna
import pytest

import support
from support import epoch_recipe
from support.folders import write
from support.paths import REPOSITORY
from support.shell import eventually

pytestmark = pytest.mark.slow

PROJECTS = {
    "cli": {
        "program": "main.py",
        "command": ["${env}", "${interpreter}", "${program}", "fit", "--config", "config.yaml", "${args}"],
        "parameters": {"model.lr": {"value": 0.02}},
    },
    "older": {"program": "train.py", "parameters": {"lr": {"value": 0.0005}}},
    "gan": {"program": "train.py", "parameters": {"lr": {"value": 0.002}}},
}
PLAIN_SCRIPT = """
import argparse
import lightning as L
from model import Data, Regression

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--batch_size", type=int)
args = parser.parse_args()
L.Trainer(max_epochs=5).fit(Regression({"lr": args.lr, "schedule": "cosine"}), Data(args.batch_size))
"""


def write_project(shell, name, **keys):
    project = shutil.copytree(Path(support.__file__).with_name("projects") / name, shell.folder / name)
    sweep = {"method": "random", "run_cap": 2, "metric": {"name": "val_loss", "summary": "last"}, **PROJECTS[name]}
    (project / "sweep.yaml").write_text(json.dumps(sweep | {"training": {"replace_trainer": True}} | keys))
    return project


def study(shell):
    return optuna.load_study(study_name=None, storage=f"sqlite:///{shell.home / 'sweeps.db'}")


def start_agent(shell, name, *flags, **variables):
    (shell.folder / name).mkdir()
    return shell.start("agent", f"--name={name}", *flags, cwd=shell.folder / name, env=variables)


@pytest.mark.parametrize("name", PROJECTS)
@pytest.mark.xdist_group("wheel")
def test_unequal_agents_give_one_value_also_when_one_is_killed(installed_shell, name):
    shell = installed_shell
    shell.env |= {"SWEEP_LEASE_SECONDS": "4", "WANDB_MODE": "offline"}
    project = write_project(shell, name)
    shell.serve()
    launched = shell.run("launch", "sweep.yaml", "--ship-code", "--detach", cwd=project)
    assert PROJECTS[name]["program"] in launched.stdout and "warning" not in launched.stderr
    shutil.rmtree(project)

    hold = shell.folder / "hold"
    hold.touch()
    small = start_agent(shell, "small", "--memory-limit=3MiB", HOLD=str(hold))
    large = start_agent(shell, "large", "--exit-when-done", HOLD=str(hold))
    eventually(lambda: [t["updates"] >= 3 for t in shell.json("trials")] == [True, True] or "failed" in small.output)
    assert sorted(trial["accumulation_steps"] > 1 for trial in shell.json("trials")) == [False, True], small.output
    eventually(lambda: len(list(shell.home.glob("checkpoints/*/attempt1-*"))) >= 2)
    small.kill_all()
    hold.unlink()
    large.wait()

    undisturbed, resumed = sorted(shell.json("trials"), key=lambda trial: trial["attempts"])
    assert (undisturbed["attempts"], resumed["attempts"], resumed["updates"]) == (1, 2, 12)
    assert resumed["value"] == pytest.approx(undisturbed["value"], rel=1e-5) and resumed["split_invariant"]
    assert len({len(trial.intermediate_values) for trial in study(shell).trials}) == 1
    assert "started with its saved folder" in large.output
    assert not [*(shell.folder / "small").iterdir(), *(shell.folder / "large").iterdir()]


def test_without_randomness_in_training_the_value_is_that_of_plain_lightning(shell):
    project = write_project(shell, "cli")
    parts = project / "regression" / "parts.py"
    printing = '    def on_fit_end(self):\n        print("value", float(self.trainer.callback_metrics["val_loss"]))\n\n'
    source = parts.read_text().replace("shuffle=True", "shuffle=False")
    parts.write_text(source.replace("    def configure_optimizers", printing + "    def configure_optimizers"))
    flags = ["--config=config.yaml", "--model.lr=0.02", "--model.dropout=0", "--trainer.default_root_dir=plain"]
    plain = subprocess.run(["python", "main.py", "fit", *flags], cwd=project, env=shell.env, capture_output=True)
    expected = float(plain.stdout.split()[-1])

    config = (project / "config.yaml").read_text()
    ours = shell.json("train", "sweep.yaml", "--set=model.dropout=0", "--max-micro-batch=50", cwd=project)
    assert ours["accumulation_steps"] == 6 and ours["value"] == pytest.approx(expected, rel=1e-5)
    assert (project / "config.yaml").read_text() == config


@pytest.mark.xdist_group("wheel")
def test_the_readmes_example_runs_as_it_is_written(installed_shell):
    shell, readme = installed_shell, (REPOSITORY / "README.md").read_text()
    project = write(shell.folder / "mine", {"sweep.yaml": re.search(r"(?s)```yaml\n(.*?)```", readme)[1]})
    write(project, {"train.py": PLAIN_SCRIPT, "model.py": inspect.getsource(epoch_recipe)})
    for line in re.search(r"(?s)```sh\n(.*?)```", readme)[1].splitlines():
        shell.run(*line.split()[1:], cwd=project)
    states = {trial["state"] for trial in shell.json("trials")}
    assert "complete" in states and states <= {"complete", "pruned"}
    assert f"Use batch_size {shell.json('best')['params']['batch_size']}" in (project / "report.html").read_text()
    shell.run("best", "--checkpoint=best.zip")
    assert "best.ckpt" in zipfile.ZipFile(shell.folder / "best.zip").namelist()


def test_a_script_with_no_seed_draws_alike_after_a_warm_and_a_cold_start(shell):
    draws = "random.random() + numpy.random.rand() + torch.rand(1).item()"
    shell.script("draw.py", f"import random, numpy, torch, lightning, wandb, isosweep\nisosweep.report({draws})")
    values = []
    for option, seed in (([], 0), (["-u"], 0), ([], 1)):
        keys = {"command": ["python", *option, "draw.py"], "seed": seed, "training": {"replace_trainer": True}}
        values.append(shell.json("train", shell.program_sweep("draw", None, {"x": [1]}, **keys))["value"])
    assert values[0] == values[1] != values[2]


def test_accumulate_grad_batches_multiplies_the_notional_batch(shell):
    project = write_project(shell, "older")
    whole = shell.json("train", "sweep.yaml", cwd=project)
    flags = ["--set=accumulate=4", "--set=batch_size=64", "--max-micro-batch=100"]
    accumulated = shell.json("train", "sweep.yaml", *flags, cwd=project)
    assert (accumulated["updates"], accumulated["accumulation_steps"]) == (12, 3)
    assert accumulated["value"] == pytest.approx(whole["value"], rel=1e-5)
