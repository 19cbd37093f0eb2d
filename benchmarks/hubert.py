"""Audio-seconds per second and peak memory of the hubert recipe, as ratios to torchaudio's `HuBERTPretrainModel`.

Both get the same unpadded batch, with dropout on, and take turns update by update. An update is forward, backward,
clipping and AdamW. Ours runs in `isobatch.Trainer`, with its logging; the stock model in a bare loop. Layer drop is off
in both, so that every update does the same work. Memory is the peak of live tensors over an update, measured apart.
"""

import argparse
import gc
import statistics
import sys
import time
from pathlib import Path

import lightning
import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import isobatch
from common import DEVICE, QUIET, begin
from isobatch.memory import memory_of
from isobatch.recipes.hubert import build
from isobatch.recipes.hubert.batch import SpeechBatch
from isobatch.recipes.hubert.corpus.audio import samples_in
from isobatch.recipes.hubert.data import span_mask

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.stock_hubert import stock_model

CASES = {
    "small": ({"size": "small"}, 100, 40),
    "small-256": ({"size": "small", "final_width": 256}, 100, 40),
    "base-100": ({"size": "base"}, 100, 5),
    "base-500": ({"size": "base"}, 500, 5),
}
"""The model, the clusters, and how many pairs of updates are timed. The stock logits' cost goes by the final width."""
FRAMES = 615
"""12.3 s, the mean in LibriSpeech's training sets."""
ROWS = 7 if DEVICE == "cuda" else 3


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def one_batch(data, width):
    """The corpus's first audio, end to end."""
    clips, rng = data.corpus.train, np.random.default_rng(0)
    samples = np.concatenate([clips.samples(index) for index in range(min(50, len(clips.rows)))])
    labels = np.concatenate([clips.labels(index) for index in range(min(50, len(clips.rows)))])
    return SpeechBatch(
        waveforms=torch.tensor(samples[: ROWS * samples_in(FRAMES)]).view(ROWS, -1),
        frames=torch.full((ROWS,), FRAMES),
        labels=torch.tensor(labels[: ROWS * FRAMES]).view(ROWS, -1).long(),
        masked=torch.tensor(np.stack([span_mask(rng, FRAMES, 0.8, 10, 2) for _ in range(ROWS)])),
        masked_channels=torch.zeros(ROWS, width, dtype=torch.bool),
        keys=torch.arange(ROWS),
        update_keys=torch.zeros(ROWS, dtype=torch.int64),
    )


def stock_loss(model, batch):
    lengths = torch.full((ROWS,), batch.waveforms.size(1), device=DEVICE)
    masked, _, penalty = model(batch.waveforms.to(DEVICE), batch.labels.to(DEVICE), lengths)
    return cross_entropy(masked, torch.zeros(len(masked), dtype=torch.int64, device=DEVICE)) + 10 * penalty


def update(model, optimizer, loss_of):
    optimizer.zero_grad()
    loss_of().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
    optimizer.step()


def peak(model, optimizer, loss_of):
    """Of this model's tensors alone, with the gradients of earlier micro-batches and the optimizer's state in place."""
    own = [*model.parameters(), *(value for state in optimizer.state.values() for value in state.values())]
    memory = memory_of(torch.device(DEVICE), None)
    memory.capacity = lambda: 2**62  # the stock model may need more than the half of the machine that a probe may take
    optimizer.zero_grad()
    gc.collect()
    others = memory.used() - sum(tensor.nbytes for tensor in own) if DEVICE == "cuda" else 0
    with memory.watch(lambda: own, measure=True):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        loss_of().backward()
        optimizer.step()
    optimizer.zero_grad()
    return memory.peak() - others


class Stock(lightning.Callback):
    def __init__(self, config, clusters, batch):
        self.model, self.own, self.ours = stock_model(config, clusters).to(DEVICE), [], []
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 5e-4, betas=(0.9, 0.98), eps=1e-6)
        self.loss_of, self.ended = lambda: stock_loss(self.model, batch), now()

    def on_train_batch_end(self, *arguments):
        started = now()
        update(self.model, self.optimizer, self.loss_of)
        self.ours.append(started - self.ended)
        self.ended = now()
        self.own.append(self.ended - started)


def compare(name, root, compiled):
    model, clusters, pairs = CASES[name]
    model = {**model, "layer_drop": 0, "compile": compiled}
    config = {"notional_batch": 10, "max_updates": 1000, "model": model, "data": {"root": root, "clusters": clusters}}
    module, data = build(config)
    batch, seconds = one_batch(data, module.config.model.embedding_width), ROWS * FRAMES / 50
    stock = Stock(module.config.model, clusters, batch)
    trainer = isobatch.Trainer(accumulation_steps=1, max_epochs=1, callbacks=[stock], **QUIET)
    trainer.fit(module, DataLoader([batch] * (pairs + 1), batch_size=None))
    ours, theirs = stock.ours[1:], stock.own[1:]
    ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
    print(
        f"{name}: {seconds / statistics.median(ours):.3g} audio-s/s against {seconds / statistics.median(theirs):.3g}; "
        f"{statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f}, {pairs} pairs)"
    )
    module.to(DEVICE).trainer = None
    own = peak(module, module_optimizer(module), lambda: module.training_step(batch, 0))
    other = peak(stock.model, stock.optimizer, stock.loss_of)
    print(f"{name}: peak memory {own / 2**20:.0f} MiB against {other / 2**20:.0f}; {own / other:.2f} of it")


def module_optimizer(module):
    """With its state made."""
    optimizer = module.configure_optimizers()["optimizer"]
    for parameter in module.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    return optimizer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"Some of: {', '.join(CASES)}.")
    parser.add_argument("--root", help="A folder of audio. Default: the synthetic corpus.")
    parser.add_argument("--compile", action="store_true", help="Set model.compile for ours.")
    arguments = parser.parse_args()
    begin()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    for case in arguments.cases:
        compare(case, arguments.root, arguments.compile)
