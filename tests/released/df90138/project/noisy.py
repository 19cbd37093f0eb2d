"""A recipe with dropout and shuffled data, which is also a script that trains with Lightning's own trainer."""

import argparse

import lightning
import torch
from progress import Progress
from torch.utils.data import DataLoader

SCHEDULE = {"max_steps": 12, "val_check_interval": 2, "check_val_every_n_epoch": None}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class Noisy(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr = lr
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))

    def loss(self, batch):
        return (self.layers(batch)[:, 0] - batch.sum(1)).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch))

    def configure_callbacks(self):
        return Progress()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def build(config):
    data = torch.linspace(-1, 1, 54).reshape(18, 3)
    return Noisy(config["lr"]), (DataLoader(data, 6, shuffle=True), DataLoader(data, 18))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    lightning.seed_everything(0)
    module, loaders = build(vars(parser.parse_args()))
    lightning.Trainer(**SCHEDULE, **QUIET).fit(module, *loaders)
