"""Time per update of isobatch.Trainer, as a ratio to a hand-written accumulation loop at the same split.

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

UPDATES, WARM_UP, BATCH, STEPS = 210, 10, 32, 4
WIDTH, LENGTH = (1024, 256) if DEVICE == "cuda" else (128, 64)


def network():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(256, WIDTH), nn.TransformerEncoder(layer, 4), nn.Linear(WIDTH, 256)).to(DEVICE)


def loss_of(net, x, y):
    return cross_entropy(net(x).flatten(0, 1), y.flatten())


def loader():
    return DataLoader(TensorDataset(*torch.randint(256, (2, UPDATES * BATCH, LENGTH))), BATCH)


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch):
        loss = loss_of(self.net, *batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


class ByHand(lightning.Callback):
    def __init__(self):
        self.net, self.batches, self.own, self.trainers = network(), iter(loader()), [], []
        self.optimizer, self.ended = torch.optim.AdamW(self.net.parameters(), 1e-4), now()

    def on_train_batch_end(self, *arguments):
        started = now()
        x, y = next(self.batches)
        self.optimizer.zero_grad()
        for part_x, part_y in zip(x.chunk(STEPS), y.chunk(STEPS), strict=True):
            (loss_of(self.net, part_x.to(DEVICE), part_y.to(DEVICE)) / STEPS).backward()
        self.optimizer.step()
        self.trainers.append(started - self.ended)
        self.ended = now()
        self.own.append(self.ended - started)


if __name__ == "__main__":
    begin()
    by_hand = ByHand()
    isobatch.Trainer(accumulation_steps=STEPS, max_epochs=1, callbacks=[by_hand], **QUIET).fit(Module(), loader())
    ratios = [ours / theirs for ours, theirs in zip(by_hand.trainers, by_hand.own, strict=True)][WARM_UP:]
    low, middle, high = statistics.quantiles(ratios)
    print(f"hand-written update: {1000 * statistics.median(by_hand.own):.0f} ms")
    print(f"isobatch / hand-written: median {middle:.3f}, quartiles {low:.3f} to {high:.3f}, {len(ratios)} pairs")
