"""Measures isobatch.Trainer's time per update, as a ratio to a hand-written accumulation loop at the same split.

The two take turns, update by update, so that both see the same machine. The trainer's time runs from the end of one
of the loop's updates to the start of the next, and so includes all of Lightning and the loader.
"""

import statistics
import time

import lightning
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import isobatch
from common import DEVICE, QUIET, begin

UPDATES = 210
WARM_UP = 10
BATCH = 32
STEPS = 4
WIDTH = 1024 if DEVICE == "cuda" else 128
LENGTH = 256 if DEVICE == "cuda" else 64


def make_network():
    """Return a four-layer transformer over 256 tokens, on the device."""
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(256, WIDTH), nn.TransformerEncoder(layer, 4), nn.Linear(WIDTH, 256)).to(DEVICE)


def compute_loss(net, x, y):
    """Return the mean cross-entropy over all the tokens."""
    return cross_entropy(net(x).flatten(0, 1), y.flatten())


def make_loader():
    """Return a loader of random inputs and labels, with one batch for each update."""
    return DataLoader(TensorDataset(*torch.randint(256, (2, UPDATES * BATCH, LENGTH))), BATCH)


def now():
    """Wait for the device, and return the time in seconds."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Transformer(lightning.LightningModule):
    """The module that the trainer runs."""

    def __init__(self):
        super().__init__()
        self.net = make_network()

    def training_step(self, batch):
        loss = compute_loss(self.net, *batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


class HandWrittenLoop(lightning.Callback):
    """Makes one update of its own network after each of the trainer's, and times both."""

    def __init__(self):
        self.net = make_network()
        self.batches = iter(make_loader())
        self.optimizer = torch.optim.AdamW(self.net.parameters(), 1e-4)
        self.loop_seconds = []
        self.trainer_seconds = []
        self.ended_at = now()

    def on_train_batch_end(self, *arguments):
        started_at = now()
        x, y = next(self.batches)
        self.optimizer.zero_grad()
        for part_x, part_y in zip(x.chunk(STEPS), y.chunk(STEPS), strict=True):
            (compute_loss(self.net, part_x.to(DEVICE), part_y.to(DEVICE)) / STEPS).backward()
        self.optimizer.step()
        self.trainer_seconds.append(started_at - self.ended_at)
        self.ended_at = now()
        self.loop_seconds.append(self.ended_at - started_at)


def main():
    """Run the benchmark, and print its figures."""
    begin()
    loop = HandWrittenLoop()
    trainer = isobatch.Trainer(accumulation_steps=STEPS, max_epochs=1, callbacks=[loop], **QUIET)
    trainer.fit(Transformer(), make_loader())
    pairs = zip(loop.trainer_seconds[WARM_UP:], loop.loop_seconds[WARM_UP:], strict=True)
    ratios = [trainer_seconds / loop_seconds for trainer_seconds, loop_seconds in pairs]
    low, median, high = statistics.quantiles(ratios)
    print(f"hand-written update: {1000 * statistics.median(loop.loop_seconds):.0f} ms")
    print(f"isobatch / hand-written: median {median:.3f}, quartiles {low:.3f} to {high:.3f}, {len(ratios)} pairs")


if __name__ == "__main__":
    main()
