"""A GAN that optimises manually, draws its own noise, and has dropout and a `GradScaler` of its own."""

import argparse
import os
import time
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 1024), nn.Tanh(), nn.Dropout(0.1), nn.Linear(1024, outputs))


class Gan(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.automatic_optimization = False
        self.lr = lr
        self.generator, self.critic = network(2, 4), network(4, 1)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=3)

    def training_step(self, real):
        critic_optimizer, generator_optimizer = self.optimizers()
        fake = self.generator(torch.randn(len(real), 2, device=self.device))
        self.descend(critic_optimizer, functional.softplus(self.critic(fake.detach()) - self.critic(real)).mean())
        self.descend(generator_optimizer, functional.softplus(-self.critic(fake)).mean())
        self.scaler.update()

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(self.scaler.scale(loss))
        self.scaler.unscale_(optimizer)
        self.clip_gradients(optimizer, 1.0, "norm")
        self.scaler.step(optimizer)

    def validation_step(self, real):
        self.log("val_loss", functional.mse_loss(self.generator(real[:, :2]), real) + self.critic(real).abs().mean())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        while self.global_step == 6 and Path(os.environ.get("HOLD", "/none")).exists():
            time.sleep(0.02)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), self.lr, momentum=0.5) for part in (self.critic, self.generator)]


parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
rows = torch.randn(700, 4) + 1
trainer = lightning.Trainer(max_epochs=2, val_check_interval=1, enable_progress_bar=False, enable_checkpointing=False)
trainer.fit(Gan(parser.parse_args().lr), DataLoader(rows, 256, shuffle=True), DataLoader(rows, 256))
