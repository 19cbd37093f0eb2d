"""Tests a user's recipe that has the hooks which the manual shows."""

import re

import pytest
import torch

from support.paths import REPOSITORY

pytestmark = pytest.mark.slow

PREPARE = """
from dataclasses import replace
from isobatch.recipes import PreparedData

def prepare(config, downloads):
    return PreparedData({"size": config["data"]["size"]}, "ready")

build.hooks = replace(build.hooks, prepare=prepare)
"""


def test_the_hooks_prepare_compare_and_export(shell):
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (REPOSITORY / "docs" / "recipes.md").read_text())
    with (shell.folder / "toy.py").open("a") as recipe:
        recipe.write(example + PREPARE)
    (shell.folder / "data").mkdir()
    (shell.folder / "data" / "train.csv").write_text("1,2")
    shell.env["WANDB_MODE"] = "offline"

    sizes = shell.toy_sweep({"data.size": {"values": [1, 2]}})
    assert shell.json("prepare", sizes) == {"corpora": [{"size": 1}, {"size": 2}]}

    shell.serve()
    shell.run("launch", shell.toy_sweep(), "--detach")
    shell.run("agent", "--count=1", "--name=first")
    (shell.folder / "data" / "train.csv").write_text("1,3")
    shell.run("agent", "--count=1", "--name=second")
    compared = shell.json("trials")[1]
    assert compared["state"] == "queued" and "fingerprint" in compared["error"]

    shell.run("best", "--checkpoint=best.ckpt")
    assert "load_state_dict" in shell.run("export", "best.ckpt", "weights.pt", "--recipe=toy:build").stdout
    assert torch.load(shell.folder / "weights.pt")["net.0.weight"].shape == (256, 4)
