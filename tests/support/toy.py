"""A user's recipe: a small regression on shuffled, augmented data, that can be told to misbehave."""

import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path

import lightning
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(4), y


class Toy(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.config, width = config, config.get("width", 256)
        middle = torch.nn.BatchNorm1d(width) if config.get("batch_norm") else torch.nn.Tanh()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, width), middle, torch.nn.Linear(width, 1))

    def setup(self, stage):
        self.ranks = self.trainer.world_size  # inside a step, all ranks look like one

    def training_step(self, batch):
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        self.log("world_size", float(self.ranks))
        if "drift_from" in self.config:
            return self.drifting_loss(*batch)
        return self.loss(batch) * (torch.nan if self.config.get("fault") == "nan" else 1)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch).sqrt() if self.config.get("root") else self.loss(batch))

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0])[:, 0], batch[1])

    def drifting_loss(self, x, y):
        """From that update on it depends on how many rows the step sees, in a way that only an audit can find."""
        weight = 1 if self.global_step < self.config["drift_from"] else 1 + 0.1 * len(x)
        weights = torch.from_numpy(np.full(len(x), weight, np.float32))
        return (weights * (self.net(x)[:, 0] - y) ** 2).mean()

    def on_train_batch_start(self, batch, batch_idx):
        time.sleep(float(os.environ.get("TOY_SECONDS_PER_UPDATE", 0)))
        if self.global_rank == 0:
            print("making update", self.global_step + 1, flush=True)
        if self.global_step == 0 and self.global_rank == 0:
            Path("first-lr").write_text(repr(self.optimizers().param_groups[0]["lr"]))
        if "fault" in self.config:
            self.logger.experiment.log({"by hand": 1})
        while Path(f"hold-at-{self.global_step}").exists():
            time.sleep(0.02)
        if self.global_step == 3:
            self.misbehave(self.config.get("fault"))

    def on_train_end(self):
        Path("trained").touch()

    def misbehave(self, fault):
        if self.config.get("daemon"):
            subprocess.run("setsid sleep 600 &", shell=True, check=True)
        if fault == "raise":
            raise KeyError("a bug in the recipe")
        if fault == "leak":
            print(dict(os.environ))
            raise ValueError(os.environ["WANDB_API_KEY"])
        if fault == "segfault":
            print("last words", flush=True)
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "hang":
            Path("held").touch()
            while True:
                ctypes.PyDLL(None).sleep(600)  # holding Python's lock
        signs = Path(os.environ.get("TOY_SIGNS", "."))
        while (signs / "hold").exists():  # the test decides when the trial may go on
            (signs / "held").touch()
            time.sleep(0.02)

    def configure_optimizers(self):
        lr, optimizer = self.config["lr"], torch.optim.SGD(self.parameters(), self.config["lr"], momentum=0.5)
        if self.config.get("schedule") == "one_cycle":
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, self.config["max_updates"], div_factor=4)
        else:
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 0.25)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def build(config):
    print("the recipe prints this")
    Path(os.environ.get("TOY_DATA", ".")).stat()
    assert config.get("fault") != "build", "these parameters make no model"
    x = torch.randn(131, 4)
    workers = int(os.environ.get("TOY_WORKERS", config.get("workers", 0)))
    train = DataLoader(Noisy(x, x.sum(1)), config["notional_batch"], shuffle=True, num_workers=workers)
    return Toy(config), (train, DataLoader(TensorDataset(x, x.sum(1)), 50))


def cube_root(lr, notional, reference):
    return lr * (notional / reference) ** (1 / 3)
