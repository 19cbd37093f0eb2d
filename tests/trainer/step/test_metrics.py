"""Tests that torchmetrics give their results for the whole batch."""

import torch
import torchmetrics
from torch.nn import functional
from torch.utils.data import DataLoader

from support.modules import Logging
from support.training import fitted, ours, plain, table


def test_metrics_fed_losses_or_called_twice_are_the_whole_batches():
    class Regressing(Logging):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()
            self.error = torchmetrics.MeanSquaredError()

        def training_step(self, batch, batch_idx):
            logits = self.net(batch[0])
            y = batch[1]
            loss = functional.cross_entropy(logits, y)
            self.mean(loss)
            self.log("mean", self.mean, on_epoch=True)
            self.log("first", self.error(logits[:, 0], y.float()))
            self.log("second", self.error(logits[:, 1], y.float()))
            return loss

    loader = DataLoader(table(), 40)
    reference = plain()
    whole = fitted(reference, Regressing, loader)
    for trainer in (ours(max_micro_batch=13), ours()):
        torch.testing.assert_close(fitted(trainer, Regressing, loader).history, whole.history)
        torch.testing.assert_close(trainer.callback_metrics, reference.callback_metrics)
