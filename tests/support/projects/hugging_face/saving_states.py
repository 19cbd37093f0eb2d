"""Trains under Accelerate, and saves its state in each of the usual ways, in folders that other runs use too."""

import argparse
import shutil
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

import isosweep

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--resumes", type=int, default=0)
options = parser.parse_args()

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), options.lr)
model, optimizer, schedule = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 99))
if options.resumes and Path("saved").is_dir():
    accelerator.load_state("saved")

for step in range(1, 4):
    for old in sorted(Path("out").glob("checkpoint-*"))[:-1]:
        shutil.rmtree(old)
    accelerator.save_state(f"out/checkpoint-{step}")
accelerator.save_state("saved")
accelerator.project_configuration = ProjectConfiguration("project", automatic_checkpoint_naming=True)
accelerator.save_state()

for folder in ("out/checkpoint-3", "saved", None):
    optimizer.param_groups[0]["lr"] = 0
    accelerator.load_state(folder)
    assert optimizer.param_groups[0]["lr"] == options.lr
isosweep.report(loss=options.lr)
