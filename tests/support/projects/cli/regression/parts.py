"""A LightningCLI project's module and data. It waits in its second epoch while the file that HOLD names exists."""

import os
import time
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self, lr: float = 0.1, dropout: float = 0.1):
        super().__init__()
        self.save_hyperparameters()
        layers = [torch.nn.Linear(4, 2048), torch.nn.Tanh(), torch.nn.Dropout(dropout), torch.nn.Linear(2048, 1)]
        self.net = torch.nn.Sequential(*layers)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0])[:, 0], batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        while self.global_step == 5 and Path(os.environ.get("HOLD", "/none")).exists():
            Path(os.environ["HOLD"] + "-reached").touch()
            time.sleep(0.02)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Data(lightning.LightningDataModule):
    def __init__(self, batch_size: int = 8):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        x = torch.randn(700, 4)
        self.rows = TensorDataset(x, x.sum(1))

    def train_dataloader(self):
        return DataLoader(self.rows, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.rows, self.batch_size)
