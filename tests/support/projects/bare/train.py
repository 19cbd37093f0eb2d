"""A script that needs only torch and either form of Lightning. Its loss is no plain mean over the rows."""

import argparse
import os
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

try:
    import lightning.pytorch as pl
except ImportError:
    import pytorch_lightning as pl


class Classifier(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr = lr
        self.losses = []
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 2))

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1], weight=torch.tensor([1.0, 9.0]))

    def training_step(self, batch):
        return self.loss(batch) / self.trainer.world_size

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def on_train_epoch_end(self):
        self.losses.append(float(self.trainer.callback_metrics["val_loss"]))
        self.trainer.optimizers[0].param_groups[0]["lr"] = self.lr / (1 + len(self.losses))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        while self.global_step == 7 and Path(os.environ.get("HOLD", "/none")).exists():
            Path(os.environ["HOLD"] + "-reached").touch()
            time.sleep(0.02)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.5)


parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--devices", type=int, default=1)
args = parser.parse_args()
torch.manual_seed(0)
x = torch.randn(700, 4)
loader = DataLoader(TensorDataset(x, (x.sum(1) > 1).long()), 256)
trainer = pl.Trainer(max_epochs=4, devices=args.devices, logger=False, enable_progress_bar=False)
trainer.fit(Classifier(args.lr), loader, loader)
print("value", float(trainer.callback_metrics["val_loss"]))
