"""A script that takes only a config, which names its output folder, is swept unedited and survives a kill."""

import json
import signal
import zipfile

import pytest

from isosweep.operations.results import open_results
from support.shell import eventually

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, pathlib, signal, sys, time, tomllib

path = pathlib.Path(sys.argv[1].removeprefix("--config="))
config = tomllib.loads(path.read_text())
offset = float((path.parent / config["data"]).read_text())
state = pathlib.Path(config["out"]) / "state.json"
done = json.loads(state.read_text())["epochs"] if state.exists() else 0
for epoch in range(done + 1, 5):
    print(f"epoch {epoch} loss {offset + config['training']['lr'] / epoch}")
    state.write_text(json.dumps({"epochs": epoch, "name": config["name"], "started_after": done}))
    if epoch == 2:
        time.sleep(1)  # The folder is sent meanwhile.
        os.kill(os.getpid(), signal.SIGKILL)
"""
LIGHTNING = """
import argparse, lightning, torch
from lightning.pytorch.loggers import TensorBoardLogger

parser = argparse.ArgumentParser()
parser.add_argument("--unused")
parser.parse_args()

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(8.0))

    def training_step(self, batch):
        self.log("train_loss", self.weight + 100, on_step=False, on_epoch=True)
        return self.weight * 1

    def validation_step(self, batch):
        self.log("loss", -1.0 if self.trainer.sanity_checking else self.weight)

    def on_validation_end(self):
        print("validated:", self.trainer.callback_metrics["loss"].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)

loader = torch.utils.data.DataLoader(torch.zeros(2, 1), 2)
trainer = lightning.Trainer(max_epochs=3, logger=TensorBoardLogger("logs"), enable_progress_bar=False)
trainer.fit(Model(), loader, loader)
"""


def test_the_config_and_the_folder_follow_the_trial(shell):
    confs = shell.folder / "confs"
    confs.mkdir()
    (confs / "offset.txt").write_text("10")
    (confs / "base.toml").write_text('data = "offset.txt"\nout = "out"\nname = ""\n[training]\nlr = 1')
    parameters = {"training.lr": [24, 12, 6], "out": ["${trial_dir}"], "name": ["run-${trial}"]}
    command = ["python", "${program}", "--config=${config:confs/base.toml}"]
    metric = {"name": "loss", "pattern": r"loss (\S+)"}
    file = shell.program_sweep("own", shell.script("train.py", SCRIPT), parameters, command=command, metric=metric)

    launch = shell.run("launch", file, "--port=0", "--agents=1", "--set=training.lr=12", env={"WANDB_MODE": "disabled"})
    assert "arning" not in launch.stdout + launch.stderr
    (trial,) = open_results(str(shell.home / "sweeps.db")).sweep_history().trials
    assert (trial.curve, trial.value, trial.attempts) == ([22, 16, 14, 13], 13, 2)
    shell.run("best", "--checkpoint=best.zip")
    with zipfile.ZipFile(shell.folder / "best.zip") as folder:
        assert json.loads(folder.read("state.json")) == {"epochs": 4, "name": "run-0", "started_after": 2}
    assert sorted(file.name for file in confs.iterdir()) == ["base.toml", "offset.txt"]


@pytest.mark.parametrize("ending", ["an interrupted run", "a killed run", "a killed trial", "a killed agent"])
def test_no_copy_of_a_config_stays_in_the_project(shell, ending):
    (shell.folder / "base.yaml").write_text("lr: 1")
    script = shell.script("train.py", "import time; time.sleep(300)")
    command = ["python", "${program}", "${config:base.yaml}"]
    file = shell.program_sweep("own", script, {"lr": [2]}, command=command, metric={"name": "loss"})
    env = {"WANDB_MODE": "disabled"}
    if ending in ("an interrupted run", "a killed run"):
        started = shell.start("train", file, env=env)
    else:
        shell.start("launch", file, "--port=0", env=env).wait_for("sweep agent")
        started = shell.start("agent", "--count=1", env=env)
    (copy,) = eventually(lambda: list(shell.folder.glob("base-trial-*.yaml")))

    if ending == "an interrupted run":
        started.process.send_signal(signal.SIGINT)
    elif ending == "a killed run":
        started.process.send_signal(signal.SIGKILL)
    elif ending == "a killed trial":
        shell.run("pause")  # A later attempt would delete the copy too.
        started.trial_processes()[0].kill()
    else:
        shell.run("pause")
        started.kill_all()
        assert copy.exists()
        shell.start("agent", env=env)
    eventually(lambda: not copy.exists())
    assert (shell.folder / "base.yaml").read_text() == "lr: 1"


@pytest.mark.parametrize(
    ("replace_trainer", "pattern"), [(False, None), (True, None), (True, r"validated: (\S+)")], ids=str
)
def test_a_lightning_script_gives_each_value_once_and_its_other_curves(shell, replace_trainer, pattern):
    keys = {"metric": {"name": "loss", "pattern": pattern}, "training": {"replace_trainer": replace_trainer}}
    file = shell.program_sweep("lit", shell.script("train.py", LIGHTNING), {"unused": [1, 2]}, **keys)
    output = shell.run("launch", file, "--port=0", "--agents=1", env={"WANDB_MODE": "disabled"}).stdout
    assert "Trials 0 and 1 differ in unused, but gave the very same curve" in output
    results = open_results(str(shell.home / "sweeps.db"))
    assert [trial.curve for trial in results.sweep_history().trials] == [[7, 6, 5]] * 2
    curve = results.metric_curves("lit", [0]).curves["train_loss"][0]
    assert (curve.x, curve.y) == ([1, 2, 3] if replace_trainer else [0, 1, 2], [108, 107, 106])
    shell.run("report")
    budget = "3 epochs" if replace_trainer else "as long as the script trains"
    assert f", for {budget}</h1>" in (shell.folder / "report.html").read_text()
