"""Projects of four shapes, swept unedited from the file that `sweep init` writes.

In each, SGD moves one weight from 0 towards 3 over 64 rows, so a trial's loss follows from its rate and its batch.
"""

import re
import shutil
import zipfile
from pathlib import Path

import pytest

import support

EPOCHS = 2


def loss_after(epochs, rate, batch):
    updates = epochs * 64 // batch
    return 9 * (1 - 2 * rate) ** (2 * updates)


def sweep_from_init(shell, project, *init_arguments):
    """Run two trials in ranges that leave out the script's defaults, and give them."""
    shutil.copytree(Path(support.__file__).with_name("projects") / project, shell.folder, dirs_exist_ok=True)
    done = shell.run("init", *init_arguments)
    assert "sweep launch sweep.yaml --agents 1" in done.stdout
    assert "TODO" not in done.stdout
    assert shell.json("check", "sweep.yaml")["warnings"] == []

    file = shell.folder / "sweep.yaml"
    text = file.read_text()
    edits = {
        "min: 0.0005, max: 0.05": "min: 0.01, max: 0.05",
        "[4, 8, 16, 32, 64]": "[8, 32]",
        "run_cap: 20": "run_cap: 2",
    }
    for written, wanted in edits.items():
        assert written in text, text
        text = text.replace(written, wanted)
    file.write_text(text)
    return shell.ended("sweep.yaml", "--agents=1", "--port=0")


def assert_values(trials, rate_name, batch_name):
    assert len(trials) == 2
    assert trials[0]["state"] == "complete"
    for trial in trials:
        assert trial["state"] in ("complete", "pruned"), trial
        rate, batch = trial["params"][rate_name], trial["params"][batch_name]
        epochs = EPOCHS if trial["state"] == "complete" else trial["updates"] * batch // 64
        expected = loss_after(epochs, rate, batch)
        assert trial["value"] == pytest.approx(expected, rel=1e-4)
    assert trials[0]["value"] != trials[1]["value"]


def files_of_the_best(shell):
    shell.run("best", "--checkpoint", "best.zip")
    with zipfile.ZipFile(shell.folder / "best.zip") as archive:
        return archive.namelist()


@pytest.mark.slow
def test_hydra_with_groups(shell):
    trials = sweep_from_init(shell, "hydra_groups", "train.py", "--", "experiment=short")

    assert_values(trials, "model.optimizer.lr", "data.batch_size")
    assert ".hydra/config.yaml" in files_of_the_best(shell)
    assert not (shell.folder / "outputs").exists()


@pytest.mark.slow
def test_lightning_cli_with_an_interpolated_config(shell):
    trials = sweep_from_init(shell, "interpolated_cli", "main.py", "--", "fit", "--config", "config.yaml")

    assert_values(trials, "base_rate", "data.init_args.batch_size")
    for trial in trials:
        assert trial["metrics"]["linked_batch"] == trial["params"]["data.init_args.batch_size"]
        assert trial["metrics"]["torch_seed"] == 7


def test_a_config_file_alone(shell):
    trials = sweep_from_init(shell, "config_alone", "train.py")

    assert_values(trials, "opt.lr", "training.batch_size")
    assert any("tfevents" in name for name in files_of_the_best(shell))
    assert not (shell.folder / "runs").exists()


def test_argparse_with_printed_output(shell):
    trials = sweep_from_init(shell, "printed_loss", "train.py", "--", "3", "--epochs", EPOCHS)

    assert_values(trials, "learning-rate", "batch-size")
    assert re.search(r"(?m)^seed 4$", shell.run("logs", "0").stdout)
