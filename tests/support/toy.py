"""A user's recipe: a small regression that can be told to misbehave."""

import os
import signal
import time
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Toy(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.config = config
        middle = torch.nn.BatchNorm1d(256) if config.get("batch_norm") else torch.nn.Tanh()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 256), middle, torch.nn.Linear(256, 1))

    def training_step(self, batch):
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        self.log("world_size", float(self.trainer.world_size))
        return self.loss(batch) * (torch.nan if self.config.get("fault") == "nan" else 1)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0])[:, 0], batch[1])

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 0 and self.global_rank == 0:
            Path("first-lr").write_text(repr(self.optimizers().param_groups[0]["lr"]))
        if self.global_step != 3:
            return
        if self.config.get("fault") == "raise":
            raise KeyError("a bug in the recipe")
        if self.config.get("fault") == "segfault":
            print("last words", flush=True)
            os.kill(os.getpid(), signal.SIGSEGV)
        while Path("hold").exists():  # the test decides when the trial may go on
            Path("held").touch()
            time.sleep(0.02)

    def configure_optimizers(self):
        lr, optimizer = self.config["lr"], torch.optim.SGD(self.parameters(), self.config["lr"])
        if self.config.get("schedule") == "one_cycle":
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, self.config["max_updates"], div_factor=4)
        else:
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 0.25)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def build(config):
    print("the recipe prints this")
    x = torch.randn(131, 4)
    data, workers = TensorDataset(x, x.sum(1)), config.get("workers", 0)
    train = DataLoader(data, config["notional_batch"], shuffle=True, num_workers=workers)
    return Toy(config), (train, DataLoader(data, 50))


def cube_root(lr, notional, reference):
    return lr * (notional / reference) ** (1 / 3)
