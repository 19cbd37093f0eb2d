"""One weight that moves towards a target, so that the loss after any number of updates has a formula."""

import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        self.make_optimizer = optimizer
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def step(self, targets, stage):
        loss = ((self.weight - targets) ** 2).mean()
        self.log(f"{stage}/loss", loss)
        return loss

    def training_step(self, batch):
        return self.step(batch, "train")

    def validation_step(self, batch):
        self.step(batch, "val")

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Data(lightning.LightningDataModule):
    def __init__(self, batch_size, target):
        super().__init__()
        self.loader = DataLoader(torch.full((64,), target), batch_size)

    def train_dataloader(self):
        return self.loader

    def val_dataloader(self):
        return self.loader
