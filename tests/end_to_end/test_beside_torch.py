"""Installing the wheel with pip into an environment that has its own torch and Lightning."""

import json
import re
import shlex
import subprocess

import pytest

from support import environments, wheel
from support.environments import LIGHTNING, PYTORCH_LIGHTNING, TORCH, TORCHAUDIO, TORCHVISION

pytestmark = pytest.mark.lowest

SCRIPT = """
import argparse
import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset


class Model(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr = lr
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 1))

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0])[:, 0], batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.5)


parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
L.seed_everything(0)
x = torch.randn(700, 4)
loader = DataLoader(TensorDataset(x, x.sum(1)), 256)
trainer = L.Trainer(max_epochs=2, enable_progress_bar=False)
trainer.fit(Model(parser.parse_args().lr), loader, loader)
print(float(trainer.callback_metrics["val_loss"]))
"""


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return wheel.build(wheel.copy_source(tmp_path_factory.mktemp("wheel") / "copy"))


@pytest.fixture(scope="module")
def installed(package, tmp_path_factory):
    """Give the Python of an environment into which pip has installed the wheel, and the versions that it had before."""
    python = environments.make(tmp_path_factory.mktemp("environment"), ["pip", TORCH, TORCHVISION, LIGHTNING])
    before = environments.versions(python)
    wheel.run(python, "-m", "pip", "install", "--no-compile", package)
    return python, before


def test_pip_changes_nothing_that_was_there_and_adds_no_torchaudio(installed):
    python, before = installed
    after = environments.versions(python)
    assert (before["torch"], before["torchvision"], before["lightning"]) == ("2.8.0", "0.23.0", "2.5.0")
    assert before.items() <= after.items() and "isosweep" in after and "torchaudio" not in after


def test_a_script_whose_batch_is_cut_gets_plain_lightnings_values_there(installed, shell):
    python, _ = installed
    shell.use_environment(python.parent)
    shell.env["WANDB_MODE"] = "offline"
    keys = {"metric": {"name": "val_loss", "summary": "last"}, "training": {"replace_trainer": True}}
    file = shell.program_sweep("s", shell.script("train.py", SCRIPT), {"lr": [0.0005, 0.0002]}, **keys)
    cut, other = shell.ended(file, "--agents=1", "--port=0", "--memory-limit=3MiB")
    command = [python, "train.py", f"--lr={cut['params']['lr']}"]
    plain = subprocess.run(command, cwd=shell.folder, env=shell.env, capture_output=True, check=True)
    assert cut["accumulation_steps"] > 1 and cut["split_invariant"]
    assert cut["value"] == pytest.approx(float(plain.stdout.split()[-1]), rel=1e-5) != other["value"]


def test_doctor_and_the_agent_name_another_torchs_torchvision_and_their_remedy_keeps_torch(installed, shell):
    python, before = installed
    shell.use_environment(python.parent)
    shell.start_cold()
    environments.add(python, "--no-deps", "torchvision==0.22.1")
    assert subprocess.run([python, "-c", "import lightning"], capture_output=True).returncode == 1
    (problem,) = shell.json("doctor", status=1)["problems"]
    assert "torchvision 0.22.1 does not match torch 2.8.0" in problem and "it needs torch==2.7.1" in problem
    assert problem in " ".join(shell.run("agent", status=1).stderr.split())

    uninstall, install = map(shlex.split, re.findall("`(.*?)`", problem))
    wheel.run(python, "-m", *uninstall, "--yes")
    wheel.run(python, "-m", *install[: install.index("--index-url")], "--no-compile")  # This torch is PyPI's.
    assert before.items() <= environments.versions(python).items()


def test_pip_leaves_torchaudio_and_pytorch_lightning_alone_too(package, tmp_path):
    python = environments.make(tmp_path, ["pip", TORCH, TORCHVISION, TORCHAUDIO, PYTORCH_LIGHTNING])
    report = wheel.run(python, "-m", "pip", "install", "--quiet", "--dry-run", "--report=-", package)
    names = {item["metadata"]["name"].lower().replace("_", "-") for item in json.loads(report)["install"]}
    assert {"isosweep", "lightning"} <= names and not names & environments.versions(python).keys()
