"""A script on `pytorch_lightning` that sets no seed, subclasses the trainer and logs with `wandb.log`."""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import wandb
from pytorch_lightning.callbacks import Callback
from torch.utils.data import DataLoader, TensorDataset


class Model(pl.LightningModule):
    def __init__(self, args):
        super().__init__()
        self.save_hyperparameters(args)
        layers = [torch.nn.Linear(4, 2048), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(2048, 1)]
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
        return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.5)


class LogToWandb(Callback):
    def on_train_epoch_end(self, trainer, module):
        wandb.log({"val_loss": trainer.callback_metrics["val_loss"].item()})


class QuietTrainer(pl.Trainer):
    def __init__(self, **arguments):
        super().__init__(logger=False, enable_progress_bar=False, enable_checkpointing=False, **arguments)


parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--batch_size", type=int, default=256)
args = parser.parse_args()
wandb.init()
x = torch.from_numpy(np.random.randn(700, 4)).float()
rows = TensorDataset(x, x.sum(1))
trainer = QuietTrainer(
    max_epochs=4, val_check_interval=1, callbacks=[LogToWandb()], accumulate_grad_batches=args.accumulate
)
trainer.fit(Model(args), DataLoader(rows, args.batch_size, shuffle=True), DataLoader(rows, 256))
