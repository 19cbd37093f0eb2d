"""Tests that a trial whose audit fails in mid-run goes back, and ends as one that was never cut."""

import re

import optuna
import pytest

from support.long_run import largest_difference

pytestmark = pytest.mark.slow

DRIFTING = {"drift_from": {"value": 20}, "lr": {"value": 0.002}}
TRAINING = {"budget": {"updates": 40}, "validations": 8}
SCRIPT = """
import sys
import lightning
import torch
from toy import build

module, (train, validation) = build({"notional_batch": 24, "lr": 0.002})

class Drift(torch.nn.Module):
    # No guard sees this begin, so wrong updates are applied until the next audit.
    def forward(self, x):
        is_drifting = self.training and module.global_step >= 14
        return x * (1 + 0.02 * len(x) * is_drifting)

module.net.append(Drift())
trainer = lightning.Trainer(max_epochs=7, logger=False, enable_checkpointing=False, enable_progress_bar=False)
try:
    trainer.fit(module, train, validation)
except RuntimeError:
    sys.exit("A script may catch this, but must not get the chance.")
"""
DRIFTING_VALIDATION = """
import lightning
import torch
from toy import build

module, (train, validation) = build({"notional_batch": 24, "lr": 0.002})

class Drift(torch.nn.Module):
    def forward(self, x):
        is_drifting = not self.training and module.global_step >= 12
        return x * (1 + 0.01 * len(x) * is_drifting)

module.net.append(Drift())
trainer = lightning.Trainer(max_epochs=5, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(module, train, validation)
"""


@pytest.fixture
def shell(shell):
    shell.env["WANDB_MODE"] = "disabled"
    return shell


def curve(shell, name):
    (trial,) = optuna.load_study(study_name=name, storage=f"sqlite:///{shell.home / 'sweeps.db'}").trials
    return list(trial.intermediate_values.values())


def test_a_recipe_goes_back_in_a_sweep_on_two_ranks_and_in_sweep_train(shell):
    file = shell.toy_sweep(DRIFTING, TRAINING)
    whole = shell.run("train", file, "--output=whole")
    whole_curve = [float(value) for value in re.findall(r"updates: val_loss (\S+)", whole.stderr)]

    cut = shell.run("train", file, "--output=cut", "--max-micro-batch=8")
    assert cut.stderr.count("An audit after") == 1 and "Going on from update" in cut.stderr
    assert (
        "ruled out the mode `step`, because the loss is not made of sums" in cut.stderr
        and "split: layers" in cut.stderr
    )
    assert largest_difference(shell.folder / "whole/final.ckpt", shell.folder / "cut/final.ckpt") < 1e-5

    shell.toy_sweep(DRIFTING, TRAINING | {"max_micro_batch": 8, "devices": 2})
    assert "trial 0 will run again: An audit after" in shell.run("launch", file, "--agents=1", "--port=0").stdout
    (trial,) = shell.json("trials")
    assert (trial["state"], trial["attempts"], trial["split_invariant"]) == ("complete", 2, True)
    assert "attempt 2 resumed from update" in shell.run("logs", 0).stdout
    assert curve(shell, "toy") == pytest.approx(whole_curve, rel=1e-4)
    shell.run("best", "--checkpoint=best.ckpt")
    assert largest_difference(shell.folder / "whole/final.ckpt", shell.folder / "best.ckpt") < 1e-5


def test_an_unedited_script_goes_back_after_training_fails_and_starts_again_after_validation_does(shell):
    def count_attempts(script, name, max_micro_batch):
        training = {"replace_trainer": True, "max_micro_batch": max_micro_batch}
        file = shell.program_sweep(name, script, {"copy": [0]}, metric={"name": "val_loss"}, training=training)
        (trial,) = shell.ended(file)
        assert (trial["state"], trial["split_invariant"]) == ("complete", True)
        return trial["attempts"]

    shell.serve()
    shell.start("agent").wait_for("is ready")
    script = shell.script("drifting.py", SCRIPT)
    assert (count_attempts(script, "whole", None), count_attempts(script, "cut", 8)) == (1, 3)  # `step`, then `layers`
    assert shell.run("logs", 0).stdout.count("making update 1\n") == 1
    assert curve(shell, "cut") == pytest.approx(curve(shell, "whole"), rel=1e-4)

    script = shell.script("drifting_validation.py", DRIFTING_VALIDATION)
    assert count_attempts(script, "validated-whole", None) == 1
    attempts = count_attempts(script, "validated-cut", 8)
    assert shell.run("logs", 0).stdout.count("making update 1\n") == attempts > 1
    assert curve(shell, "validated-cut") == pytest.approx(curve(shell, "validated-whole"), rel=1e-4)
