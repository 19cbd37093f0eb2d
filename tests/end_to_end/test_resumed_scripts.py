"""A script that is killed and started again ends as the undisturbed one does. The tests share a controller."""

import json
import re
import signal

import pytest

from support.shell import Shell, eventually
from support.wandb_server import WandbServer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("resumed")]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("resumed")) as shell, WandbServer() as shell.wandb:
        shell.env |= shell.wandb.env | {"SWEEP_LEASE_SECONDS": "6"}
        shell.serve()
        shell.start("agent", "own")
        yield shell


COUNTING = """
import os, pathlib, signal, sys, isosweep
counter = pathlib.Path(os.environ["SWEEP_CHECKPOINT_DIR"], "counter")
count = int(counter.read_text()) if counter.exists() else 0
print(counter.parent, file=open("paths.txt", "a"), flush=True)
if count < 7:
    counter.write_text(str(count + (sys.argv[1] == "--saves=more")))
    os.kill(os.getpid(), signal.SIGKILL)
isosweep.report(count)
"""


def test_a_save_is_progress_without_a_logged_value_unless_it_is_the_same_again(shell):
    file = shell.program_sweep("own", shell.script("counting.py", COUNTING), {"saves": ["more", "the same"]})
    trials = shell.ended(file)
    assert [(t["state"], t["attempts"], t["value"]) for t in trials] == [("complete", 8, 7), ("failed", 5, None)]
    assert len(set((shell.folder / "paths.txt").read_text().splitlines())) == 2  # one for each trial
    eventually(lambda: not list(shell.home.glob("work/trial-*")))


ONE_OF_SEVERAL = """
import os, pathlib, signal, sys, lightning
from toy import build

class DyingOnce(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if sys.argv[1] == "0.01" and trainer.global_step == 8 and not os.path.exists("has died"):
            pathlib.Path("has died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

lightning.seed_everything(0)
module, loaders = build({"notional_batch": 24, "lr": float(sys.argv[1])})
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(max_epochs=2, callbacks=[DyingOnce()], **quiet).fit(module, *loaders)
"""


def test_under_a_wrapper_each_python_resumes_only_its_own_fit(shell):
    def run(*command):
        keys = {"metric": {"name": "val_loss"}, "training": {"replace_trainer": True}, "command": command}
        (trial,) = shell.ended(shell.program_sweep("own", script, {"copy": [0]}, **keys))
        updates = re.findall(r"making update (\d+)", shell.run("logs", 0).stdout)
        return trial["value"], list(map(int, updates))

    script = shell.script("one_of_several.py", ONE_OF_SEVERAL)
    value, updates = run("sh", "-c", f"python {script} 0.0001 && python {script} 0.01")
    assert updates == [*range(1, 13), *range(1, 9), *range(1, 13), *range(7, 13)]
    assert run("python", "${program}", "0.01") == (value, [*range(1, 13)])


STEPPING = """
import os, pathlib, signal, time, wandb
saved = pathlib.Path(os.environ["SWEEP_CHECKPOINT_DIR"], "epoch")
is_first = not saved.exists()
run = wandb.init(config={"begun": time.time()})
wandb.config.update({"process": os.getpid()})
wandb.config.clock = time.time()
for epoch in range(0 if is_first else int(saved.read_text()), 8):
    wandb.log({"epoch": epoch, "is_first": is_first}, step=3 * epoch)
    wandb.log({"loss": 10 - epoch}, step=3 * epoch)
    if epoch == 2:
        saved.write_text("3")
    if epoch == 5 and is_first:
        if wandb.config.ending == "flushed":
            run.finish()
        else:  # with W&B's own process, as when the machine is lost
            import psutil
            for process in psutil.Process().children():
                process.kill()
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("ending", ["flushed", "unsent"])
def test_a_resumed_run_takes_a_changed_config_and_has_every_row_of_both_attempts(shell, ending):
    shell.wandb.loses_rows = ending == "unsent"
    (trial,) = shell.ended(shell.program_sweep("own", shell.script("stepping.py", STEPPING), {"ending": [ending]}))
    assert (trial["state"], trial["attempts"], trial["value"]) == ("complete", 2, 3)
    (run,) = shell.wandb.runs_of(shell.json("status")["name"])
    eventually(lambda: shell.wandb.summary(run).get("epoch") == 7)
    rows = shell.wandb.history(run)
    assert [(row["epoch"], row["is_first"]) for row in rows] == [
        *((epoch, True) for epoch in range(6)),
        *((epoch, False) for epoch in range(3, 8)),
    ]
    assert all(row["loss"] == 10 - row["epoch"] and row["sweep/step"] == 3 * row["epoch"] for row in rows)
    assert [row["_step"] for row in rows[-2:]] == [19, 21]  # it is back at its own steps as soon as there is room
    shell.run("sync")
    assert shell.wandb.history(run) == rows


OVERFITTING = """
import argparse, json, os, pathlib, time, torch, lightning, isobatch, isosweep
from lightning.pytorch.callbacks import ModelCheckpoint
parser = argparse.ArgumentParser()
for name in ("trainer", "folder", "moves"):
    parser.add_argument(f"--{name}")
options, ours = parser.parse_args(), os.environ["SWEEP_CHECKPOINT_DIR"]

class Drifting(lightning.LightningModule):  # its weight rises by 1 an epoch, and is best at 2
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch):
        return -(self.weight * batch).mean()
    def validation_step(self, batch):
        self.log("val_loss", (self.weight - 2).abs())
    def on_train_batch_start(self, *_):
        while self.current_epoch == 4 and options.moves == "True" and os.path.exists("hold"):
            pathlib.Path("held").touch()
            time.sleep(0.02)
        time.sleep(self.current_epoch == 4)  # for the order to stop to arrive
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)

folder = ours if options.folder == "ours" else f"{os.environ['SWEEP_HOME']}/local-{options.moves}"
best, loader = ModelCheckpoint(folder, monitor="val_loss"), torch.utils.data.DataLoader(torch.ones(2), 2)
latest = ModelCheckpoint(ours, "latest", enable_version_counter=False)
kind = {"ours": isobatch.Trainer, "lightning's": lightning.Trainer}[options.trainer]
trainer = kind(max_epochs=7, logger=False, enable_progress_bar=False, callbacks=[best, latest])
resumed = f"{ours}/latest.ckpt" if os.path.exists(f"{ours}/latest.ckpt") else None
trainer.fit(Drifting(), loader, loader, ckpt_path=resumed)
isosweep.report(torch.load(best.best_model_path)["state_dict"]["weight"])
"""


@pytest.mark.parametrize(
    ("trainer", "folder"),
    [pytest.param("ours", "ours", marks=pytest.mark.long), ("ours", "local"), ("lightning's", "ours")],
)
def test_the_best_checkpoint_is_found_on_a_machine_with_another_state_folder(shell, trainer, folder):
    parameters = {"trainer": [trainer], "folder": [folder], "moves": [True, False]}
    file = shell.program_sweep("moving", shell.script("overfitting.py", OVERFITTING), parameters)
    url = json.loads((shell.home / "controller.json").read_text())["url"]
    remote = {"SWEEP_URL": url, "SWEEP_TOKEN": (shell.home / "agent.token").read_text(), "WANDB_MODE": "disabled"}
    (shell.folder / "held").unlink(missing_ok=True)
    (shell.folder / "hold").touch()
    saved_before = set(shell.home.glob("checkpoints/*"))
    launch = shell.start("launch", file)
    first = shell.start("agent", "moving", env=remote | {"SWEEP_HOME": str(shell.folder / f"first-{trainer}-{folder}")})
    eventually((shell.folder / "held").exists)
    eventually(lambda: set(shell.home.glob("checkpoints/*")) - saved_before)
    first.process.terminate()
    first.wait_for("asked to stop")
    (shell.folder / "hold").unlink()
    first.wait()
    second = remote | {"SWEEP_HOME": str(shell.folder / f"second-{trainer}-{folder}")}
    shell.run("agent", "moving", "--exit-when-done", env=second)
    launch.wait()
    assert [(trial["attempts"], trial["value"]) for trial in shell.json("trials")] == [(2, 2), (1, 2)]


HOLDING = """
import os, pathlib, time, isosweep
folder = pathlib.Path(os.environ["SWEEP_CHECKPOINT_DIR"])
print(folder, file=open("folders.txt", "a"), flush=True)
if not os.path.exists("is-first"):
    pathlib.Path("is-first").touch()
    while True:
        (folder / "writer").write_text("the first attempt")
        time.sleep(0.01)
(folder / "writer").write_text("the second attempt")
time.sleep(0.5)
isosweep.report(float((folder / "writer").read_text() == "the second attempt"))
"""


def test_an_attempt_whose_agent_is_frozen_gives_the_folder_up_to_the_next(shell):
    launch = shell.start("launch", shell.program_sweep("frozen", shell.script("holding.py", HOLDING), {"n": [1]}))
    frozen = shell.start("agent", "frozen")
    eventually((shell.folder / "is-first").exists)
    frozen.process.send_signal(signal.SIGSTOP)
    shell.run("agent", "frozen", "--exit-when-done")
    frozen.process.kill()
    launch.wait()
    first, second = (shell.folder / "folders.txt").read_text().splitlines()
    assert first == second and shell.json("best")["value"] == 1


ANOTHER_RUN = """
import argparse, itertools, os, random, signal, lightning, torch
parser = argparse.ArgumentParser()
parser.add_argument("--habit")
habit, dice = parser.parse_args().habit, random.SystemRandom()
print(file=open(f"starts of {habit}", "a"), flush=True)
start = len(open(f"starts of {habit}").readlines())

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, row):
        label = (row + start * (habit == "new labels")) % 3
        return torch.eye(8)[row] + dice.random() * (habit == "noise"), label

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.scales = torch.nn.Linear(8, 3), itertools.cycle([1, 2]) if habit == "iterator" else None
    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
    def validation_step(self, batch):
        self.log("loss", self.training_step(batch) + dice.random() * (habit == "noise"))
    def on_train_batch_end(self, *_):
        if start in (1, 3) and self.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

loader = torch.utils.data.DataLoader(Rows(), 8)
lightning.Trainer(max_epochs=4, logger=False, enable_checkpointing=False).fit(Model(), loader, loader)
"""


@pytest.mark.parametrize(
    ("habit", "attempts", "lines"),
    [
        ("new labels", 4, ["It starts again, and is paused no more, because its data is not what it was"]),
        ("noise", 2, ["its next batch is not the one that was due"]),
        ("iterator", 2, ["is not paused", "its checkpoint could not hold Model.scales"]),
    ],
)
def test_another_run_starts_again_once_and_an_inexact_one_resumes_and_says_so(shell, habit, attempts, lines):
    script, training = shell.script("another_run.py", ANOTHER_RUN), {"replace_trainer": True}
    (trial,) = shell.ended(shell.program_sweep("own", script, {"habit": [habit]}, training=training))
    assert (trial["state"], trial["attempts"], trial["exact_resume"]) == ("complete", attempts, False)
    log = shell.run("logs", 0).stdout
    assert log.count("resumed at update 2") == 1 and all(line in log for line in lines)
