"""isosweep is installed with `uv tool`, and sweeps a script in environments that have only torch and Lightning."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import support
from support import environments, wheel
from support.environments import PYTORCH_LIGHTNING, TORCH
from support.paths import HUBERT
from support.shell import eventually

pytestmark = pytest.mark.lowest

SCRIPT = Path(support.__file__).with_name("projects") / "bare" / "train.py"
KEYS = {"metric": {"name": "val_loss", "summary": "last"}, "training": {"replace_trainer": True}}
SAVING_THROUGH_PATHLIB = """
import sys
from pathlib import Path
import isosweep, torch

mine = float(sys.argv[1].partition("=")[2])
last = Path("out/last.pt")
last.parent.mkdir(exist_ok=True)
assert not list(last.parent.glob("*.pt")), "another trial's weights are listed"
layer = torch.nn.Linear(1, 1)
torch.optim.SGD(layer.parameters())
torch.nn.init.constant_(layer.weight, mine)
torch.save(layer.state_dict(), last)
with last.open("rb") as file:
    isosweep.report(torch.load(file)["weight"].item())
"""


@pytest.fixture(scope="module")
def tool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tool")
    return environments.install_as_tool(folder, wheel.build(wheel.copy_source(folder / "copy")))


@pytest.fixture(scope="module")
def with_lightning(tmp_path_factory):
    python = environments.make(tmp_path_factory.mktemp("lightning"))
    assert environments.versions(python).keys().isdisjoint(["isosweep", "psutil", "pydantic", "scipy", "wandb"])
    return python


@pytest.fixture(scope="module")
def with_pytorch_lightning(tmp_path_factory):
    """An environment without the package `lightning`, on the lowest Python if this machine has that."""
    base = environments.find_python("3.10") or sys.executable
    return environments.make(tmp_path_factory.mktemp("pytorch_lightning"), [TORCH, PYTORCH_LIGHTNING], base)


@pytest.fixture
def shell(shell, tool):
    shell.start_cold()
    shell.command = [str(tool)]
    shell.env |= {"PATH": os.defpath, "WANDB_MODE": "offline", "SWEEP_LEASE_SECONDS": "4"}
    for name in ("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX"):
        shell.env.pop(name, None)
    shutil.copy(SCRIPT, shell.folder)
    return shell


@pytest.fixture(scope="module")
def plain_value(with_lightning, tmp_path_factory):
    """What the script gives with nothing of ours."""
    command = [with_lightning, SCRIPT, "--lr=0.0005"]
    done = subprocess.run(command, cwd=tmp_path_factory.mktemp("plain"), capture_output=True, check=True)
    return float(done.stdout.split()[-1])


def test_a_sweep_in_the_python_on_the_path_gives_plain_lightnings_value(shell, with_lightning, plain_value):
    before = environments.versions(with_lightning)
    shell.env["PATH"] = f"{with_lightning.parent}{os.pathsep}{shell.env['PATH']}"
    file = shell.program_sweep("s", "train.py", {"lr": [0.0005, 0.0004]}, **KEYS)
    same, other = shell.ended(file, "--agents=1", "--port=0", "--memory-limit=3MiB")
    assert same["accumulation_steps"] > 1 and same["split_invariant"]
    assert same["value"] == pytest.approx(plain_value, rel=1e-5) != other["value"]
    assert (same["packages"]["torch"], same["packages"]["lightning"]) == ("2.8.0", "2.5.0")
    assert environments.versions(with_lightning) == before


def test_a_trial_moves_between_the_two_forms_of_lightning(shell, with_lightning, with_pytorch_lightning, plain_value):
    launch = shell.start("launch", shell.program_sweep("s", "train.py", {"lr": [0.0005]}, **KEYS), "--port=0")
    hold = shell.folder / "hold"
    hold.touch()
    first = shell.start("agent", "--python", with_pytorch_lightning, "--memory-limit=3MiB", env={"HOLD": str(hold)})
    eventually(lambda: (shell.folder / "hold-reached").exists() or "failed" in first.output)
    eventually(lambda: list(shell.home.glob("checkpoints/*/attempt1-update6.ckpt")) or "failed" in first.output)
    first.kill_all()
    shell.run("agent", "--python", with_lightning, "--exit-when-done")
    launch.wait()
    (trial,) = shell.json("trials")
    assert (trial["attempts"], trial["exact_resume"], trial["split_invariant"]) == (2, True, True), first.output
    assert trial["value"] == pytest.approx(plain_value, rel=1e-5)


def test_pathlib_leads_each_trial_to_its_own_weights_on_the_lowest_python(shell, with_pytorch_lightning):
    file = shell.program_sweep("s", shell.script("saving.py", SAVING_THROUGH_PATHLIB), {"mine": [1, 2]})
    trials = shell.ended(file, "--agents=1", "--port=0", "--python", with_pytorch_lightning)
    assert [(trial["value"], trial["error"]) for trial in trials] == [(1, None), (2, None)]


def test_two_ranks_look_like_one_device_with_pytorch_lightning_alone(shell, tmp_path_factory, plain_value):
    python = environments.make(tmp_path_factory.mktemp("ranks"), [TORCH, PYTORCH_LIGHTNING])
    keys = KEYS | {"training": {"replace_trainer": True, "devices": 2}}
    file = shell.program_sweep("s", "train.py", {"lr": [0.0005], "devices": [2]}, **keys)
    assert shell.json("train", file, "--python", python)["value"] == pytest.approx(plain_value, rel=1e-5)


def test_a_plain_install_runs_the_hubert_sweep(shell):
    trials = shell.ended(HUBERT, "--run-cap=2", "--set=training.budget.units=200", "--agents=1", "--port=0")
    assert any(trial["state"] == "complete" and trial["value"] > 0 for trial in trials)
    assert not list(Path(shell.command[0]).resolve().parent.parent.glob("lib/*/site-packages/torchaudio"))
