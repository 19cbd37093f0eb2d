"""A plain loop with dropout, which resumes from its own checkpoint and knows nothing of memory."""

import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import isosweep

torch.manual_seed(0)
x = torch.randn(1536, 8)
y = x[:, :3].sum(1, keepdim=True).sin()
model = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Dropout(0.2), nn.Linear(512, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
file = Path(os.environ["SWEEP_CHECKPOINT_DIR"], "last.pt")
start = 0
if file.exists():
    saved = torch.load(file)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["generator"])
    start = saved["epoch"] + 1

for epoch in range(start, 5):
    model.train()
    for inputs, targets in DataLoader(TensorDataset(x, y), 512, shuffle=True):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    with torch.no_grad():
        isosweep.report(loss=nn.functional.mse_loss(model.eval()(x), y))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "generator": torch.get_rng_state()}
    torch.save({**state, "epoch": epoch}, file)
    while epoch == 1 and Path("hold").exists():
        time.sleep(0.05)
