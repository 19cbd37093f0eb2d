"""Plain loops that save their weights at one fixed path, and resume from it, as every trial of a sweep then does."""

import json
import subprocess
import sys

import pytest
import torch

RATES = [0.1, 0.02]
LOOPS = """
import argparse, glob, json, os, shutil
from pathlib import Path
import torch

def train(folder, find, save):
    os.makedirs(folder, exist_ok=True)
    torch.manual_seed(0)
    model, x, done = torch.nn.Linear(3, 1), torch.randn(16, 3), 0
    if (state := find()) is not None:
        model.load_state_dict(state["model"])
        done = state["epoch"]
    for epoch in range(done + 1, 4):
        model.zero_grad()
        (model(x) - 1).square().mean().backward()
        for weight in model.parameters():
            weight.data -= arguments.lr * weight.grad
        save({"model": model.state_dict(), "epoch": epoch})
    model.load_state_dict(find()["model"])
    losses[folder] = (model(x) - 1).square().mean().item()

def at(path):
    return lambda: torch.load(path) if os.path.exists(path) else None

def newest(pattern):
    return lambda: torch.load(max(glob.glob(pattern), key=os.path.basename)) if glob.glob(pattern) else None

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
    Path(f"rotated/net{state['epoch'] - 2}.pt").unlink(missing_ok=True)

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
train("rotated", newest("rotated/*.pt"), keeping_two)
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


@pytest.mark.slow
def test_no_trial_resumes_from_the_weights_of_another_in_its_sweep_or_in_an_earlier_one(shell):
    expected = [run_alone(shell.folder / f"alone-{rate}", rate) for rate in RATES]
    after_another_run = run_alone(shell.folder / f"alone-{RATES[0]}", RATES[1])
    assert all(after_another_run[habit] != loss for habit, loss in expected[1].items())
    program = shell.script("loops.py", LOOPS + REPORT.format("losses['last']"))
    for name, rates in (("first", RATES), ("second", RATES[::-1])):
        shell.run("launch", shell.program_sweep(name, program, {"lr": rates}), "--agents=1")
    assert recorded_losses(shell.folder) == [*expected, *expected[::-1]]


def test_a_model_under_any_name_replaces_no_file_and_a_cache_or_a_download_is_shared(shell):
    script = """
import os, shutil, sys, torch
mine = float(sys.argv[1].partition("=")[2])
if not os.path.exists("prepared"):
    torch.save({"rows": torch.ones(2), "class_weight": torch.ones(2)}, "model_inputs.pt")
    shutil.copyfile("upstream.bin", "download.partial")
    shutil.move("download.partial", "pretrained_model.pth")
    os.mkdir("prepared")
assert torch.load("model_inputs.pt")["rows"].sum() == 2 and torch.load("pretrained_model.pth") == "downloaded"
model = torch.nn.Linear(1, 1)
torch.nn.init.constant_(model.bias, mine)
torch.save(model.state_dict(), "mnist_cnn.pt")
"""
    torch.save("the user's", shell.folder / "mnist_cnn.pt")
    torch.save("downloaded", shell.folder / "upstream.bin")
    program = shell.script("save.py", script + REPORT.format("torch.load('mnist_cnn.pt')['bias'].item()"))
    trials = shell.ended(shell.program_sweep("named", program, {"mine": [1, 2]}), "--agents=1")
    assert [trial["value"] for trial in trials] == [1, 2]
    assert torch.load(shell.folder / "mnist_cnn.pt") == "the user's"
    assert sorted(torch.load(file)["bias"].item() for file in shell.folder.glob("trial-*/mnist_cnn.pt")) == [1, 2]
