"""Measures isobatch.Trainer's time per update in each mode, as a ratio to a peer.

`step` and `layers` are compared with a hand-written accumulation loop at the same split, and `whole` with plain
Lightning. The model has dropout, which we key and the peer leaves to torch. The two take turns, update by update, so
that both see the same machine. A trainer's time includes all of Lightning and the loader.
"""

import argparse
import statistics
import threading
import time

import lightning
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import isobatch
from common import DEVICE, QUIET, begin

WARM_UP = 12
BATCH = 32
STEPS = 4
WIDTH = 1024 if DEVICE == "cuda" else 128
LENGTH = 256 if DEVICE == "cuda" else 64


class Transformer(lightning.LightningModule):
    """Predicts one of 256 tokens at each position, with four layers."""

    def __init__(self, dropout):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=dropout, batch_first=True)
        self.net = nn.Sequential(nn.Embedding(256, WIDTH), nn.TransformerEncoder(layer, 4), nn.Linear(WIDTH, 256))

    def loss(self, x, y):
        return cross_entropy(self.net(x).flatten(0, 1), y.flatten())

    def training_step(self, batch):
        loss = self.loss(*batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def make_loader(updates):
    """Return a loader of random inputs and labels, with one batch for each update."""
    return DataLoader(TensorDataset(*torch.randint(256, (2, updates * BATCH, LENGTH))), BATCH)


def now():
    """Wait for the device, and return the time in seconds."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.process_time()  # Other work on the machine then counts for neither.


class HandWrittenLoop:
    """Makes one update in four micro-batches at each call, and returns its time."""

    def __init__(self, module, loader):
        self.module = module.to(DEVICE)
        self.batches = iter(loader)
        self.optimizer = module.configure_optimizers()

    def __call__(self):
        started_at = now()
        x, y = next(self.batches)
        self.optimizer.zero_grad()
        for part_x, part_y in zip(x.chunk(STEPS), y.chunk(STEPS), strict=True):
            (self.module.loss(part_x.to(DEVICE), part_y.to(DEVICE)) / STEPS).backward()
        self.optimizer.step()
        return now() - started_at


class PlainLightning(lightning.Callback):
    """Lets a `lightning.Trainer`, which waits in a thread, make one update at each call, and returns its time."""

    def __init__(self, module, loader):
        self.may_start, self.has_ended = threading.Semaphore(0), threading.Semaphore(0)
        trainer = lightning.Trainer(max_epochs=1, callbacks=[self], **QUIET)
        threading.Thread(target=trainer.fit, args=(module, loader), daemon=True).start()
        self.started_at = now()
        self.has_ended.acquire()

    def on_train_batch_end(self, *arguments):
        self.seconds = now() - self.started_at
        self.has_ended.release()
        self.may_start.acquire()
        self.started_at = now()

    def __call__(self):
        self.may_start.release()
        self.has_ended.acquire()
        return self.seconds


class TakingTurns(lightning.Callback):
    """Has the peer make an update after each of the trainer's, and keeps both times."""

    def __init__(self, peer):
        self.peer = peer
        self.pairs = []
        self.started_at = now()

    def on_train_batch_end(self, *arguments):
        self.pairs.append((now() - self.started_at, self.peer()))
        self.started_at = now()


def measure(mode, dropout, updates):
    """Print the ratio of our time to the peer's in one mode."""
    peer_class = PlainLightning if mode == "whole" else HandWrittenLoop
    turns = TakingTurns(peer_class(Transformer(dropout), make_loader(updates + 2)))
    options = {
        "whole": {},
        "step": {"accumulation_steps": STEPS},
        "layers": {"accumulation_steps": STEPS, "split": mode},
    }
    trainer = isobatch.Trainer(max_epochs=1, callbacks=[turns], **options[mode], **QUIET)
    trainer.fit(Transformer(dropout), make_loader(updates))
    assert trainer.batch_plan.mode == mode
    pairs = turns.pairs[WARM_UP:]
    low, median, high = statistics.quantiles(ours / peer for ours, peer in pairs)
    milliseconds = 1000 * statistics.median(peer for _, peer in pairs)
    print(f"{mode}, dropout {dropout}: {median:.3f} of {milliseconds:.0f} ms; quartiles {low:.3f} to {high:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=60)
    options = parser.parse_args()
    begin()
    for mode in ("whole", "step", "layers"):
        for dropout in (0.1, 0.0):
            measure(mode, dropout, options.pairs + WARM_UP)


if __name__ == "__main__":
    main()
