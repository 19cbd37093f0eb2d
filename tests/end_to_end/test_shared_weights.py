"""Plain loops that save their weights at one fixed path, and resume from it, as every trial of a sweep then does."""

import json
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.slow

RATES = [0.1, 0.02]
"""The script trains for more epochs at the second, so only some of its files' names are the first's too."""
LOOPS = """
import argparse, glob, json, os, shutil, tarfile, tempfile
from pathlib import Path
import torch

def train(folder, find, save):
    os.makedirs(folder, exist_ok=True)
    torch.manual_seed(0)
    model, x, done = torch.nn.Linear(3, 1), torch.randn(16, 3), 0
    if (state := find()) is not None:
        model.load_state_dict(state["model"])
        done = state["epoch"]
    for epoch in range(done + 1, 4 if arguments.lr == 0.1 else 6):
        model.zero_grad()
        (model(x) - 1).square().mean().backward()
        torch.optim.SGD(model.parameters(), arguments.lr).step()
        save({"model": model.state_dict(), "epoch": epoch})
    model.load_state_dict(find()["model"])
    losses[folder] = (model(x) - 1).square().mean().item()

def at(path):
    return lambda: torch.load(path) if os.path.exists(path) else None

def newest(list_files, key=None):
    return lambda: torch.load(max(list_files(), key=key)) if list(list_files()) else None

def numbered(folder):
    return lambda state: torch.save(state, f"{folder}/{state['epoch']}.pt")

def listed(folder):
    return lambda: [f"{folder}/{name}" for name in os.listdir(folder)]

def passed_on(folder, pass_on):
    def save(state):
        torch.save(state, f"{folder}/epoch{state['epoch']}.pt")
        Path(f"{folder}/top.pt").unlink(missing_ok=True)
        pass_on(f"{folder}/epoch{state['epoch']}.pt", f"{folder}/top.pt")
    return save

def with_a_snapshot_of_the_code(state):
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree("snapshot", copy, dirs_exist_ok=True)
        assert os.listdir(copy) == ["last.pt"] * (state["epoch"] > 1)
    torch.save(state, "snapshot/last.pt")
    assert os.stat("snapshot/last.pt").st_mtime_ns == Path("snapshot/last.pt").stat().st_mtime_ns

def from_an_archive():
    with tarfile.open(shutil.make_archive("packed", "gztar", "archive")) as archive:
        return torch.load(archive.extractfile("./last.pt")) if "./last.pt" in archive.getnames() else None

def with_a_copy_of_the_folder(state):
    os.makedirs("tree/now", exist_ok=True)
    torch.save(state, "tree/now/model.pt")
    shutil.copytree("tree/now", f"tree/{state['epoch']}", dirs_exist_ok=True)

def without_looking():
    try:
        return torch.load("blind/last.pt")
    except FileNotFoundError:
        return None

def through_a_draft(state):
    torch.save(state, "draft/state.tmp")
    os.replace("draft/state.tmp", "draft/state.pt")

def through_an_open_file(state):
    with open("open/last.pth", "wb") as file:
        torch.save(state, file)

def with_a_copy(state):
    torch.save(state, "copy/checkpoint.pth.tar")
    shutil.copyfile("copy/checkpoint.pth.tar", "copy/top.pth.tar")

def keeping_two(state):
    torch.save(state, f"rotated/net{state['epoch']}.pt")
    for old in sorted(Path("rotated").glob("net*.pt"))[:-2]:
        old.unlink()

def with_a_link(folder, is_there):
    def save(state):
        torch.save(state, f"{folder}/epoch{state['epoch']}.pt")
        if is_there(f"{folder}/latest.pt"):
            os.remove(f"{folder}/latest.pt")
        os.symlink(f"epoch{state['epoch']}.pt", f"{folder}/latest.pt")
    return save

def as_bare_tensors(state):
    torch.save((state["epoch"], state["model"]["weight"], state["model"]["bias"]), "bare/last.pt")

def from_bare_tensors():
    if Path("bare/last.pt").is_file():
        epoch, weight, bias = torch.load("bare/last.pt")
        return {"epoch": epoch, "model": {"weight": weight, "bias": bias}}

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
arguments, losses = parser.parse_args(), {}
for path in ("last/last.pt", "ckpt/last.ckpt", "named/snapshot.pt"):
    train(os.path.dirname(path), at(path), lambda state: torch.save(state, path))
train("draft", at("draft/state.pt"), through_a_draft)
train("open", at("open/last.pth"), through_an_open_file)
train("copy", at("copy/top.pth.tar"), with_a_copy)
train("rotated", newest(lambda: glob.glob("rotated/*.pt")), keeping_two)
train("listed", newest(listed("listed")), numbered("listed"))
train("by time", newest(listed("by time"), lambda file: (os.stat(file).st_mtime, file)), numbered("by time"))
train("deep", newest(lambda: Path("deep").rglob("*.pt")), numbered("deep"))
for name, pass_on in {"copy2": shutil.copy2, "move": shutil.move, "hard link": os.link}.items():
    train(name, at(f"{name}/top.pt"), passed_on(name, pass_on))
train("snapshot", at("snapshot/last.pt"), with_a_snapshot_of_the_code)
train("archive", from_an_archive, lambda state: torch.save(state, "archive/last.pt"))
train("tree", newest(lambda: glob.glob("tree/[0-9]/model.pt")), with_a_copy_of_the_folder)
train("blind", without_looking, lambda state: torch.save(state, "blind/last.pt"))
train("exists", at("exists/latest.pt"), with_a_link("exists", os.path.exists))
train("islink", at("islink/latest.pt"), with_a_link("islink", os.path.islink))
train("bare", from_bare_tensors, as_bare_tensors)
with open("losses.jsonl", "a") as file:
    print(json.dumps(losses), file=file)
"""
REPORT = "\nimport isosweep\nisosweep.report({})\n"


def recorded_losses(folder):
    return [json.loads(line) for line in (folder / "losses.jsonl").read_text().splitlines()]


def run_alone(folder, rate):
    """Run the loops with no sweep, and give their losses."""
    folder.mkdir(exist_ok=True)
    subprocess.run([sys.executable, "-c", LOOPS, f"--lr={rate}"], cwd=folder, check=True)
    return recorded_losses(folder)[-1]


@pytest.fixture(autouse=True)
def no_wandb(shell):
    shell.env["WANDB_MODE"] = "disabled"


def test_no_trial_resumes_from_the_weights_of_another_in_its_sweep_or_in_an_earlier_one(shell):
    expected = [run_alone(shell.folder / f"alone-{rate}", rate) for rate in RATES]
    after_another_run = run_alone(shell.folder / f"alone-{RATES[1]}", RATES[0])
    assert all(after_another_run[habit] != loss for habit, loss in expected[0].items())
    program = shell.script("loops.py", LOOPS + REPORT.format("losses['last']"))
    for name, rates in (("first", RATES), ("second", RATES[::-1])):
        shell.run("launch", shell.program_sweep(name, program, {"lr": rates}), "--agents=1")
    assert recorded_losses(shell.folder) == [*expected, *expected[::-1]]


def test_a_model_under_any_name_replaces_no_file_and_a_cache_or_a_download_is_shared(shell):
    script = """
import os, shutil, sys, torch
mine = float(sys.argv[1].partition("=")[2])
if not os.path.exists("prepared"):
    torch.save({"rows": torch.ones(2), "transform": torch.nn.Tanh()}, "model_inputs.pt")
    shutil.copyfile("upstream.bin", "download.partial")
    shutil.move("download.partial", "pretrained_model.pth")
    torch.save(torch.nn.BatchNorm1d(2).state_dict(), "scaler.pt")
    os.mkdir("prepared")
assert "running_mean" in torch.load("scaler.pt")
assert torch.load("model_inputs.pt", weights_only=False)["rows"].sum() == 2
assert torch.load("pretrained_model.pth") == "downloaded"
model = torch.nn.Linear(1, 1)
torch.nn.init.constant_(model.bias, mine)
torch.save(model.state_dict(), "mnist_cnn.pt")
shutil.copy("mnist_cnn.pt", "kept")
with open("opened.pt", "wb") as file:
    torch.save(model.state_dict(), file)
os.remove("removed.pt")
assert [torch.load(name)["bias"] for name in ("kept/mnist_cnn.pt", "opened.pt")] == [mine, mine]
"""
    (shell.folder / "kept").mkdir()
    users_files = [shell.folder / name for name in ("mnist_cnn.pt", "kept/mnist_cnn.pt", "opened.pt", "removed.pt")]
    for file in users_files:
        torch.save(torch.nn.Linear(2, 2).state_dict(), file)
    contents = [file.read_bytes() for file in users_files]
    torch.save("downloaded", shell.folder / "upstream.bin")
    program = shell.script("save.py", script + REPORT.format("torch.load('mnist_cnn.pt')['bias'].item()"))
    trials = shell.ended(shell.program_sweep("named", program, {"mine": [1, 2]}), "--agents=1")
    assert [trial["value"] for trial in trials] == [1, 2]
    assert [file.read_bytes() for file in users_files] == contents
    assert sorted(torch.load(file)["bias"].item() for file in shell.folder.glob("trial-*/mnist_cnn.pt")) == [1, 2]


def test_a_loop_that_finds_a_run_of_the_users_is_refused_unless_they_name_it(shell):
    script = """
import glob, importlib.metadata, sys, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), float(sys.argv[1].partition("=")[2]))
importlib.metadata.version("torch")  # This lists the script's folder.
torch.optim.SGD(model.parameters()).load_state_dict(torch.load("pretrained.pt")["optimizer"])
for pretrained in glob.glob("pretrained*.pt"):
    model.load_state_dict(torch.load(pretrained)["model"])
for latest in sorted(glob.glob("ckpt_*.pt"))[-1:]:
    optimizer.load_state_dict(torch.load(latest)["optimizer"])
"""
    model = torch.nn.Linear(1, 1)
    by_hand = {"model": model.state_dict(), "optimizer": torch.optim.SGD(model.parameters(), lr=7).state_dict()}
    for name in ("pretrained.pt", "ckpt_80.pt"):
        torch.save(by_hand, shell.folder / name)
    program = shell.script("resume.py", script + REPORT.format("optimizer.param_groups[0]['lr']"))
    file = shell.program_sweep("resuming", program, {"lr": [0.5]})
    refusal = shell.run("train", file, status=1).stderr
    assert f"has found {shell.folder / 'ckpt_80.pt'}" in refusal and "Move the file away" in refusal
    assert shell.json("train", file, env={"START": "ckpt_80.pt"})["value"] == 7
    (shell.folder / "ckpt_80.pt").unlink()
    assert shell.json("train", file)["value"] == 0.5
