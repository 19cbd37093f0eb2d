"""Preparing, both iterations, exporting, and Base, as a user runs them."""

import shutil

import pytest
import torch
import torchaudio

from support.paths import HUBERT, REPOSITORY, public_data

BASE = REPOSITORY / "sweeps" / "hubert-base.yaml"

pytestmark = pytest.mark.long


def test_both_iterations_on_real_speech(shell):
    shell.env |= {"LIBRISPEECH": str(public_data("librispeech")), "WANDB_MODE": "disabled"}
    small = ["model.size=small", "notional_batch=32", "lr=4e-3", "data.validation_fraction=0.1", "data.workers=0"]
    easier = ["mask.prob=0.5", "mask.length=5", "loss.unmasked_weight=1", "training.budget.updates=150"]
    first = [f"--set={setting}" for setting in (*small, *easier, "training.validations=1")]
    second = [*first, "--set=data.teacher=first.ckpt"]
    for name, settings, clusters in (("first", first, 100), ("second", second, 500)):
        (corpus,) = shell.json("prepare", BASE, *settings)["corpora"]
        assert corpus["clusters"] == clusters and 0.2 < corpus["train_hours"] + corpus["validation_hours"] < 0.22
        output = shell.run("launch", BASE, *settings, "--name", name, "--run-cap=1", "--agents=1", "--port=0").stdout
        assert "device-hours left" in output and "Labelling" not in output
        metrics = shell.json("best", "--checkpoint", f"{name}.ckpt")["metrics"]
        assert metrics["val_loss"] < metrics["val_baseline_loss"] and 0.05 < metrics["val_codebook_use"] <= 1
    call = shell.run("export", "second.ckpt", "encoder.pt").stdout.splitlines()[-1]
    eval(call, {"torchaudio": torchaudio}).load_state_dict(torch.load(shell.folder / "encoder.pt"))
    assert "already exists" in shell.run("export", "second.ckpt", "encoder.pt", status=2).stderr


@pytest.mark.timeout(1200)
def test_base_makes_updates_that_do_not_fit_in_4_gib(shell):
    shell.env |= {"LIBRISPEECH": str(public_data("librispeech")), "WANDB_MODE": "disabled"}
    settings = ["notional_batch=96", "training.budget.updates=2", "training.validations=1"]
    trial = shell.json(
        "train", BASE, *(f"--set={setting}" for setting in settings), "--memory-limit=4GiB", timeout=1100
    )
    assert (trial["state"], trial["updates"], trial["split_invariant"]) == ("complete", 2, True)
    assert trial["accumulation_steps"] > 1


def test_an_agent_with_other_labels_is_refused(shell):
    whole = shutil.copytree(public_data("digits"), shell.folder / "whole")
    next(shutil.copytree(whole, shell.folder / "lacking").rglob("*.wav")).unlink()
    settings = ["--set=data.root=${envvar:AUDIO}", "--set=training.budget.updates=2", "--run-cap=2", "--port=0"]
    launch = shell.start("launch", HUBERT, *settings)
    shell.run("agent", "--name=first", "--count=1", env={"AUDIO": "whole"})
    shell.start("agent", "--name=other", env={"AUDIO": "lacking"}).wait_for("is benched")
    shell.run("agent", "--name=copy", "--exit-when-done", env={"AUDIO": "whole", "ISOBATCH_CACHE": "elsewhere"})
    assert "but this sweep's, from first, have" in launch.wait()
    assert [(trial["agent"], trial["attempts"]) for trial in shell.json("trials")] == [("first", 1), ("copy", 2)]
