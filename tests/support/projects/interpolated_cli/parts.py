"""One weight that moves towards 3, so that the loss after any number of updates has a formula."""

import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self, batch_size: int = 1):
        super().__init__()
        self.batch_size, self.seed = batch_size, torch.initial_seed()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, targets):
        return ((self.weight - targets) ** 2).mean()

    def validation_step(self, targets):
        logs = {"val_loss": self.training_step(targets), "linked_batch": float(self.batch_size)}
        self.log_dict(logs | {"torch_seed": float(self.seed)})


class Data(lightning.LightningDataModule):
    def __init__(self, batch_size: int = 8):
        super().__init__()
        self.loader = DataLoader(torch.full((64,), 3.0), batch_size)

    def train_dataloader(self):
        return self.loader

    def val_dataloader(self):
        return self.loader
