"""Which of the things that a script logs make its value. The tests share a controller and agent."""

import zipfile

import pytest
import torch

from support.shell import Shell, eventually
from support.wandb_server import WandbServer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("values")]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("values")) as shell, WandbServer() as shell.wandb:
        shell.env |= shell.wandb.env
        shell.serve()
        shell.start("agent")
        yield shell


FOLDS = """
import sys, wandb, isosweep
model, last = (word.partition("=")[2] for word in sys.argv[1:])
folds = {"steady": [0.3, 0.3, 0.3], "erratic": [0.7, 0.1, 0.7]}[model]
for fold, loss in enumerate(folds):
    with wandb.init(name=f"fold-{fold}") as run:
        run.config.fold = fold
        for epoch, above in enumerate((1, 0, 0.5)):
            run.log({"loss": loss + above}, step=epoch)
if last == "a report":
    isosweep.report(sum(folds) / 3)
elif last == "a summary":
    with wandb.init() as run:
        run.summary["loss"] = sum(folds) / 3
else:
    with wandb.init() as run:
        run.log({"loss": sum(folds) / 3})
"""


def test_k_folds_are_scored_by_their_mean_and_not_by_the_luckiest(shell):
    parameters = {"model": ["steady", "erratic"], "then": ["a run", "a summary", "a report"]}
    output = shell.run("launch", shell.program_sweep("folds", shell.script("folds.py", FOLDS), parameters)).stdout
    values = [(trial["params"]["model"], round(trial["value"], 6)) for trial in shell.json("trials")]
    assert sorted(values) == [("erratic", 0.5)] * 3 + [("steady", 0.3)] * 3
    assert "only the last of them gives the trial's value" in output


RANKS = """
import multiprocessing, os, sys, torch.distributed, torch.multiprocessing, wandb

def main(rank, how):
    join = lambda: torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/{how}", rank=rank, world_size=2)
    if how == "Process":
        join()
    with wandb.init() as run:
        if how == "spawn":
            join()
        for epoch in range(3):
            run.log({"loss": 1.0 if rank == 0 else 0.25})
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        run.log({"loss": 1.0 if rank == 0 else 0.25})

if __name__ == "__main__":
    if sys.argv[1].endswith("spawn"):
        torch.multiprocessing.spawn(main, ("spawn",), nprocs=2)
    else:
        for rank in range(2):
            multiprocessing.Process(target=main, args=(rank, "Process")).start()
"""


def test_ranks_with_no_variable_count_once_and_do_not_write_to_the_trials_run(shell):
    trials = shell.ended(shell.program_sweep("ranks", shell.script("ranks.py", RANKS), {"how": ["spawn", "Process"]}))
    assert [(trial["value"], trial["updates"]) for trial in trials] == [(1, 4), (1, 4)]
    for run in shell.wandb.runs_of("ranks"):
        assert [row["loss"] for row in shell.wandb.history(run)] == [1] * 4
        assert [row["loss"] for row in shell.wandb.history(f"{run}-rank-1")] == [0.25] * 4


MISTYPED = """
import sys, numpy, isosweep
isosweep.report(loss=eval(sys.argv[1].partition("=")[2]))
"""


def test_a_metric_of_the_wrong_type_is_named(shell):
    types = {
        "'0.25'": "str",
        "[0.25]": "list",
        "numpy.ones(2)": "ndarray of shape (2,)",
    }
    file = shell.program_sweep("mistyped", shell.script("mistyped.py", MISTYPED), {"value": list(types)})
    failed = shell.run("launch", file, status=1)
    assert all(f"'loss' as a {name}, which" in failed.stdout for name in types.values())
    assert "not logged it" not in failed.stdout and "No trial gave a value of 'loss'" in failed.stderr


def test_keys_past_the_limit_are_named(shell):
    text = "import isosweep\nisosweep.report({f'k{n}': n for n in range(600)})\nisosweep.report(loss=1, acc=2)"
    output = shell.run("launch", shell.program_sweep("many", shell.script("many.py", text), {"n": [1]})).stdout
    assert "keeps 500 metrics" in output and "'k500'" in output and "'acc'" in output
    assert shell.json("best")["value"] == 1


WRAPPED = """
import os, signal, sys, isosweep
ending = sys.argv[1].partition("=")[2]
print(ending, file=open("starts.txt", "a"), flush=True)
isosweep.report(1)
if ending == "raises":
    raise KeyError("a bug")
if ending == "exits":
    sys.exit(3)
if ending == "is killed once" and not os.path.exists("killed"):
    open("killed", "w")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_wrapper_that_signals_its_own_process_group_ends_as_its_script_did(shell):
    shell.script("wrapped.py", WRAPPED)
    shell.script("run.sh", 'trap "kill 0" EXIT\nsleep 600 &\npython wrapped.py "$@"\n')
    endings = ["returns", "raises", "exits", "is killed once"]
    file = shell.program_sweep("trap", "run.sh", {"ending": endings}, command=["bash", "${program}", "${args}"])
    launch = shell.start("launch", file)
    starts = shell.folder / "starts.txt"
    eventually(lambda: launch.process.poll() is not None or (starts.exists() and starts.read_text().count("\n") > 5))
    trials = shell.json("trials")
    expected = [("complete", 1), ("failed", 1), ("failed", 1), ("complete", 2)]
    assert [(trial["state"], trial["attempts"]) for trial in trials] == expected
    assert "KeyError: 'a bug'" in trials[1]["error"] and "status 3" in trials[2]["error"]


def test_a_misspelt_metric_stops_the_sweep_after_three_trials(shell):
    text = "import isosweep\nisosweep.report(train_error=1, accuracy=2)"
    file = shell.program_sweep("misspelt", shell.script("misspelt.py", text), {"n": list(range(9))})
    assert "It logged 'train_error', 'accuracy'." in shell.run("launch", file, status=1).stderr
    assert [trial["metrics"] for trial in shell.json("trials")] == [{"train_error": 1, "accuracy": 2}] * 3


LIGHTNING = """
import argparse, glob, os, time, lightning, torch, wandb, isosweep
from lightning.pytorch.callbacks import ModelCheckpoint
parser = argparse.ArgumentParser()
parser.add_argument("--how")
how = parser.parse_args().how

class Drifting(lightning.LightningModule):  # its weight rises by 1 an update, and is best at 2
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch):
        self.log("loss" if how == "training loss" else "other", 9 - self.weight)
        time.sleep(0.2 * (how == "max_time"))
        return -(self.weight * batch).mean()
    def validation_step(self, batch):
        loss = (1 + (self.weight - 2).abs()) * (not self.trainer.sanity_checking)
        self.log("watched", loss)
        if how == "wandb.log":
            wandb.log({"loss": loss})
        elif how not in ("only test", "training loss", "reported later"):
            self.log("loss", loss)
    def test_step(self, batch):
        wandb.log({"loss": self.weight / 10}) if how == "wandb.log" else self.log("loss", self.weight / 10)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)

how == "wandb.log" and wandb.init()
folder = os.environ["SWEEP_CHECKPOINT_DIR"] if how == "own best.ckpt" else f"out/{os.environ['WANDB_RUN_ID']}"
saving = ModelCheckpoint(folder, "best", "watched", mode="max" if how == "own best.ckpt" else "min")
limit = {"seconds": 0.3 if how == "max_time" else 3600}
trainer = lightning.Trainer(max_epochs=5, max_time=limit, logger=False, callbacks=[saving], enable_progress_bar=False)
module, loader = Drifting(), torch.utils.data.DataLoader(torch.ones(2), 2)
trainer.validate(module, loader)
trainer.fit(module, loader, loader)
assert glob.glob(f"{folder}/*.ckpt")
if how == "reported later":
    isosweep.report(7)
else:
    trainer.test(module, loader, ckpt_path="best")
"""


def run_lightning(shell, how, replace_trainer=True):
    script, training = shell.script("drifting.py", LIGHTNING), {"replace_trainer": replace_trainer}
    (trial,) = shell.ended(shell.program_sweep("drifting", script, {"how": [how]}, training=training))
    return trial


def test_under_lightnings_own_trainer_neither_the_sanity_check_nor_the_test_gives_the_value(shell):
    trial = run_lightning(shell, "wandb.log", replace_trainer=False)
    assert (trial["value"], trial["updates"]) == (1, 5)
    (run,) = shell.wandb.runs_of(shell.json("status")["name"])
    assert shell.wandb.summary(run)["loss"] == 1


@pytest.mark.parametrize(
    ("how", "value", "name", "update", "is_known"),
    [
        ("only test", 0.2, "best.ckpt", 2, True),
        ("own best.ckpt", 1, "sweep-best.ckpt", 2, True),
        ("training loss", 5, "best.ckpt", 5, False),
        ("reported later", 7, "best.ckpt", 5, False),
    ],
)
def test_best_fetches_the_weights_behind_the_value_or_says_that_it_cannot_tell(
    shell, how, value, name, update, is_known
):
    trial = run_lightning(shell, how)
    assert trial["value"] == pytest.approx(value) and trial["split_invariant"] and len(trial["code_version"]) == 10
    message = shell.run("best", f"--checkpoint={how}.zip").stderr
    assert f"Its {name} has the weights of update {update}" in message
    assert ("which gave the trial's value" in message) == is_known
    with zipfile.ZipFile(shell.folder / f"{how}.zip").open(name) as file:
        assert torch.load(file, weights_only=True)["state_dict"]["weight"] == update


SAVING = """
import glob, os, pickle, shutil, sys, tempfile, torch, isosweep
from pathlib import Path
mine = float(sys.argv[1].partition("=")[2])
found = [torch.load("models/weights.pt") - 100 + mine]
os.remove("models/final.pt")
os.rename("models/latest.pt", f"models/old{mine}.bin")
assert not os.path.exists("models/final.pt") and torch.load(f"models/old{mine}.bin") == 100
for name in ("best.pt", "model.pth", "last.ckpt", "final.pt", "cache.pt"):
    torch.save(torch.tensor(mine), f"models/{name}")
    found.append(torch.load(f"models/{name}", mmap=True))
found += [torch.load(file) for file in (*glob.glob("models/last*.ckpt"), *Path("models").glob("best*.pt"))]
shutil.copy2("models/best.pt", "models/ckpt.pt")
torch.save(mine, "models/draft.tmp")
os.replace("models/draft.tmp", "models/weights.pt")
Path("models/last.ckpt").rename(f"models/{mine}.ckpt")
os.symlink("best.pt", f"models/link{mine}")
found += [torch.load(f"models/{name}") for name in ("ckpt.pt", "weights.pt", f"{mine}.ckpt", f"link{mine}")]
with tempfile.NamedTemporaryFile(suffix=".ckpt") as file:
    torch.save(mine, file.name)
    found.append(torch.load(file))
layer = torch.nn.Linear(1, int(mine))
torch.jit.save(torch.jit.trace(layer, torch.ones(1)), "models/model.pt")
found.append(len(torch.jit.load("models/model.pt").bias))
pickle.loads(pickle.dumps(os.remove))("models/best.pt")
assert found == [mine] * 14 and not os.path.exists("models/best.pt") and not Path("models/last.ckpt").exists(), found
isosweep.report(mine)
"""


def test_weights_that_a_script_saves_itself_replace_nobodys_and_are_the_ones_that_it_finds(shell):
    folder = shell.folder / "models"
    folder.mkdir()
    users_files = ["best.pt", "ckpt.pt", "weights.pt", "last.ckpt", "final.pt", "latest.pt", "model.pt"]
    for name in users_files:
        torch.save(100, folder / name)
    trials = shell.ended(shell.program_sweep("saving", shell.script("saving.py", SAVING), {"mine": [1, 2]}))
    assert [(trial["value"], trial["error"]) for trial in trials] == [(1, None), (2, None)]
    assert {torch.load(folder / name) for name in users_files} == {100}
    assert sorted(torch.load(file) for file in folder.rglob("model.pth")) == [1, 2]
    assert [torch.load(file) for file in folder.rglob("cache.pt")] == [2]


def test_a_trial_that_max_time_ended_depends_on_the_machine(shell):
    trial = run_lightning(shell, "max_time")
    assert trial["updates"] < 5 and trial["split_invariant"] is False
