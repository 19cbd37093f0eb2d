"""Measures isobatch.Trainer's time for a run of updates in each mode, as a ratio to a peer.

`step` and `layers` are compared with a hand-written accumulation loop at the same split, and `whole` and `offload` with
plain Lightning. `control` is plain Lightning against itself. The model may have dropout, which we key and the peer
leaves to torch. The two take turns, update by update, so that both see the same machine. A trainer's time includes all
of Lightning, the loader, and every check and audit.
"""

import argparse
import ctypes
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
from isobatch.memory import memory_of

WARM_UP = 3
MODES = ("control", "whole", "step", "layers", "offload")
OFFLOADED_SHARE = 0.5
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


class Counting(lightning.Callback):
    """Makes a plain trainer on the CPU count its steps' memory, as ours must under a limit. A GPU does that free."""

    def on_train_batch_start(self, *arguments):
        self.block = memory_of(torch.device(DEVICE), limit=None).watch(list, measure=True)
        self.block.__enter__()

    def on_after_backward(self, *arguments):
        self.block.__exit__(None, None, None)


class PlainLightning(lightning.Callback):
    """Lets a `lightning.Trainer`, which waits in a thread, make one update at each call, and returns its time."""

    def __init__(self, module, loader, *callbacks):
        self.may_start, self.has_ended = threading.Semaphore(0), threading.Semaphore(0)
        trainer = lightning.Trainer(max_epochs=1, callbacks=[*callbacks, self], **QUIET)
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

    def on_train_start(self, *arguments):
        self.started_at = now()

    def on_train_batch_end(self, *arguments):
        self.pairs.append((now() - self.started_at, self.peer()))
        self.started_at = now()


def limit_for_offloading(dropout):
    """Return the bytes of the weights, their gradients and Adam's moments, and of a share of the activations."""
    trainer = isobatch.Trainer(max_steps=1, **QUIET)
    trainer.fit(Transformer(dropout), make_loader(1))
    memory = trainer.probe_result.memory
    return memory.fixed + int(OFFLOADED_SHARE * memory.activations)


def options_for(mode, dropout):
    if mode == "offload":
        return {"split": mode, "memory_limit": limit_for_offloading(dropout)}
    return {"whole": {}, "step": {"accumulation_steps": STEPS}, "layers": {"accumulation_steps": STEPS, "split": mode}}[
        mode
    ]


def take_turns(mode, dropout, updates):
    """Return our time and the peer's for each update."""
    module, loader = Transformer(dropout), make_loader(updates + 2)
    if mode in ("step", "layers"):
        peer = HandWrittenLoop(module, loader)
    else:
        peer = PlainLightning(module, loader, *([Counting()] if mode == "offload" else []))
    turns = TakingTurns(peer)
    if mode == "control":
        lightning.Trainer(max_epochs=1, callbacks=[turns], **QUIET).fit(Transformer(dropout), make_loader(updates))
        return turns.pairs
    trainer = isobatch.Trainer(max_epochs=1, callbacks=[turns], **options_for(mode, dropout), **QUIET)
    trainer.fit(Transformer(dropout), make_loader(updates))
    assert trainer.batch_plan.mode == mode
    return turns.pairs


def measure(mode, dropout, updates):
    """Print the ratio of our time to the peer's in one mode, over the whole run and for the median update."""
    take_turns(mode, dropout, WARM_UP)  # Torch imports some modules at first use, which is no cost of a run's length.
    pairs = take_turns(mode, dropout, updates)
    our_seconds, peer_seconds = map(sum, zip(*pairs, strict=True))
    median = statistics.median(ours / peer for ours, peer in pairs)
    print(
        f"{mode}, dropout {dropout}: {our_seconds / peer_seconds:.3f} times {peer_seconds:.1f} s for {updates} updates;"
        f" the median update {median:.3f}",
        flush=True,
    )


def steady_the_allocator():
    """Keep glibc from giving freed memory back, which it does in some threads and not in others.

    The page faults that follow would otherwise be charged to one side, and move a ratio by several hundredths.
    """
    trim_threshold, mmap_max, arena_max = -1, -4, -8  # These are the numbers of `mallopt`'s parameters.
    for parameter, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
        ctypes.CDLL(None).mallopt(parameter, value)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--dropouts", nargs="+", type=float, default=[0.1, 0.0])
    options = parser.parse_args()
    steady_the_allocator()
    begin()
    for mode in options.modes:
        for dropout in options.dropouts:
            measure(mode, dropout, options.updates)


if __name__ == "__main__":
    main()
