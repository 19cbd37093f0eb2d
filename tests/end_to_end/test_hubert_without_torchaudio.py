"""Runs the built-in recipe, from preparing to exporting, where torchaudio cannot be imported."""

import os

import pytest
import torch
import torchaudio

from support.hubert import write_files
from support.paths import HUBERT, REPOSITORY

pytestmark = pytest.mark.slow

BROKEN_LIBRARIES = REPOSITORY / "tests" / "support" / "broken_libraries"
"""Processes share their imports only if all of their path is in the repository."""


def test_a_sweep_is_prepared_trained_exported_and_used_as_a_teacher(shell):
    marker = shell.folder / ".imported"
    path = os.pathsep.join([str(BROKEN_LIBRARIES), shell.env["PYTHONPATH"]])
    shell.env |= {"PYTHONPATH": path, "TORCHAUDIO_IMPORT_MARKER": str(marker), "WANDB_MODE": "disabled"}
    write_files(shell.folder / "audio", 6, 1)
    values = ["data.root=audio", "data.clusters=8", "notional_batch=2", "training.budget.updates=2"]
    settings = [f"--set={value}" for value in (*values, "training.validations=1")]

    (from_mfccs,) = shell.json("prepare", HUBERT, *settings)["corpora"]
    shell.run("launch", HUBERT, *settings, "--run-cap=1", "--agents=1", "--port=0")
    shell.run("best", "--checkpoint=first.ckpt")
    call = shell.run("export", "first.ckpt", "encoder.pt").stdout.splitlines()[-1]
    (from_teacher,) = shell.json("prepare", HUBERT, *settings, "--set=data.teacher=encoder.pt")["corpora"]
    assert from_teacher["fingerprint"] != from_mfccs["fingerprint"]
    eval(call, {"torchaudio": torchaudio}).load_state_dict(torch.load(shell.folder / "encoder.pt"), strict=True)
    assert not marker.exists()

    (shell.folder / "needs_it.py").write_text("import torchaudio\n")
    control = shell.run("export", "first.ckpt", "other.pt", "--recipe=needs_it:build", status=1)
    assert marker.exists() and "undefined symbol" in control.stderr
