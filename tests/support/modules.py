"""Defines modules that use more of Lightning, for tests on one rank and on several."""

import torch
import torchmetrics
from torch import nn
from torch.nn import functional

import isobatch
from support.training import Classifier, table


class Logging(Classifier):
    """Logs means, sums, extremes, and F1, which no mean of micro-batches gives."""

    def __init__(self):
        super().__init__()
        self.f1, self.val_f1 = (torchmetrics.F1Score("multiclass", num_classes=3, average="macro") for _ in range(2))
        self.group = torchmetrics.MetricCollection(
            {"recall": torchmetrics.Recall("multiclass", num_classes=3, average="macro")}
        )
        self.history = []

    def training_step(self, batch, batch_idx):
        logits, y = self.net(batch[0]), batch[1]
        loss = functional.cross_entropy(logits, y)
        self.log("loss", loss, on_epoch=True)
        self.log("rows", float(len(y)), reduce_fx="sum", on_epoch=True, sync_dist=True)
        self.log("largest", logits.max(), reduce_fx=torch.max)
        self.log("f1_value", self.f1(logits, y))
        self.log("f1", self.f1, on_epoch=True)
        self.log_dict(self.group(logits, y))
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.history.append({name: value.clone() for name, value in self.trainer.callback_metrics.items()})

    def validation_step(self, batch, batch_idx):
        logits, y = self.net(batch[0]), batch[1]
        self.val_f1.update(logits, y)
        self.log("val_f1", self.val_f1)
        self.log("val_loss", functional.cross_entropy(logits, y))
        self.log("val_rows", float(len(y)), reduce_fx="sum")

    test_step = validation_step


class Gan(Classifier):
    """Steps two optimizers under manual optimisation. With plain Lightning it runs backward itself."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))

    def critic_loss(self, batch):
        real, noise = batch[0].chunk(2, dim=1)
        return (
            functional.softplus(-self.critic(real)) + functional.softplus(self.critic(self.generator(noise).detach()))
        ).mean()

    def generator_loss(self, batch):
        return functional.softplus(-self.critic(self.generator(batch[0][:, 3:]))).mean()

    def training_step(self, batch, batch_idx):
        for optimizer, loss_fn in zip(self.optimizers(), (self.critic_loss, self.generator_loss), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.log(loss_fn.__name__, self.backpropagate(loss_fn, batch))
                optimizer.step()

    def backpropagate(self, loss_fn, batch):
        if isinstance(self.trainer, isobatch.Trainer):
            return self.trainer.accumulate(loss_fn, batch)
        loss = loss_fn(batch)
        self.manual_backward(loss)
        return loss

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.3, momentum=0.5) for part in (self.critic, self.generator)]


class Poisoned(Classifier):
    """Gives NaN for row 39 of the table on its second visit, which is update 4 in batches of 40."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss * torch.nan if self.global_step == 3 and (batch[0] == table()[39][0]).all(1).any() else loss


class Skipping(Classifier):
    """Is the reference for `Poisoned`: plain Lightning skips a step that returns None, and moves the schedule on."""

    def training_step(self, batch, batch_idx):
        return None if self.global_step == 3 else super().training_step(batch, batch_idx)
