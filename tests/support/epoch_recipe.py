"""A recipe with three batches in an epoch, no randomness in training, and schedules that ask the trainer."""

import lightning
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0])[:, 0], batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.config["lr"] / 4)
        trainer = self.trainer
        match self.config["schedule"]:
            case "cosine":
                schedule = {"scheduler": lr_scheduler.CosineAnnealingLR(optimizer, trainer.max_epochs)}
            case "plateau":
                plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.6)
                schedule = {"scheduler": plateau, "monitor": "val_loss"}
            case "one_cycle":
                assert trainer.estimated_stepping_batches == self.config["max_updates"] == 3 * trainer.max_epochs
                cycle = lr_scheduler.OneCycleLR(optimizer, 0.05, trainer.estimated_stepping_batches)
                schedule = {"scheduler": cycle, "interval": "step"}
            case _:
                return optimizer
        return {"optimizer": optimizer, "lr_scheduler": schedule}


class Data(lightning.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        x = torch.randn(40, 4, generator=torch.Generator().manual_seed(1))
        self.rows = TensorDataset(x, x.sum(1))

    def train_dataloader(self):
        return DataLoader(self.rows, self.batch_size)

    def val_dataloader(self):
        return DataLoader(self.rows, 40)


def build(config):
    return Regression(config), Data(config["notional_batch"])
