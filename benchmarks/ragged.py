"""Compares isobatch's probe with Lightning's batch-size finder, on log-normal lengths under a memory limit.

Both run under the same memory back end. The fewest micro-batches come from bisecting the rows that fit at each width.
"""

import statistics
import tempfile
from functools import cache

import lightning
import torch
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import isobatch
from common import DEVICE, QUIET, begin
from isobatch.memory import memory_of

SEEDS = 20
EXAMPLES = 1024
BATCH = 64
TYPICAL_LENGTH = 256 if DEVICE == "cuda" else 24
WIDTH = 256 if DEVICE == "cuda" else 32
LIMIT = 2**30 if DEVICE == "cuda" else 6 * 2**20


class LanguageModel(lightning.LightningModule):
    """Predicts the next token of random texts. Each micro-batch keeps the whole batch's padding."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        lengths = (TYPICAL_LENGTH * (0.6 * torch.randn(EXAMPLES)).exp()).long() + 2
        self.texts = [torch.randint(1, 50, (int(length),)) for length in lengths]
        self.batch_size = BATCH
        self.embedding = nn.Embedding(50, WIDTH)
        self.output = nn.Linear(WIDTH, 50)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0.0, batch_first=True)

    def train_dataloader(self):
        return DataLoader(self.texts, self.batch_size, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))

    def count_targets(self, batch):
        return (batch[:, 1:] != 0).sum()

    def training_step(self, batch):
        x = self.layer(self.embedding(batch[:, :-1]), src_key_padding_mask=batch[:, 1:] == 0)
        return cross_entropy(self.output(x).flatten(0, 1), batch[:, 1:].flatten(), ignore_index=0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Trimming(LanguageModel):
    """Trims each micro-batch to its own longest text."""

    def example_sizes(self, batch):
        return (batch != 0).sum(1)

    def split_batch(self, batch, rows):
        return batch[rows, : int(self.example_sizes(batch[rows]).max())]


class Limited(LanguageModel):
    """Keeps to the limit under plain Lightning, and raises the error that its finder looks for."""

    memory = memory_of(torch.device(DEVICE), LIMIT)
    passes = 0

    def training_step(self, batch):
        self.passes += 1
        return self.call_within_limit(super().training_step, batch)

    def backward(self, loss):
        self.call_within_limit(loss.backward)

    def call_within_limit(self, call, *arguments):
        """Return the result of the call, unless it goes over the memory limit."""
        try:
            with self.memory.watch(self.parameters, measure=False):
                return call(*arguments)
        except torch.OutOfMemoryError:
            raise RuntimeError("CUDA out of memory.") from None


class MicroBatchCounter(lightning.Callback):
    """Counts the micro-batches of all updates."""

    def __init__(self):
        self.count = 0

    def on_train_batch_end(self, trainer, *rest):
        self.count += trainer.stats.micro_batches


@cache
def rows_that_fit(width):
    """Return the most rows of that width that fit, found by bisection."""
    module = Limited().to(DEVICE)
    low = 1
    high = BATCH
    while low < high:
        rows = (low + high + 1) // 2
        try:
            for _ in range(2):  # The second pass has the gradients in place.
                module.backward(module.training_step(torch.ones(rows, width, dtype=torch.long, device=DEVICE)))
            low = rows
        except RuntimeError:
            high = rows - 1
    return low


def fewest_micro_batches(module):
    """Return the fewest micro-batches in which the module's epoch fits."""
    count = 0
    for batch in module.train_dataloader():
        if isinstance(module, Trimming):
            widths = sorted(module.example_sizes(batch).tolist(), reverse=True)
        else:
            widths = [batch.size(1)] * len(batch)
        while widths:
            del widths[: rows_that_fit(widths[0])]
            count += 1
    return count


def train_with_isobatch(module):
    """Return the probe's passes and the ratio of micro-batches to the fewest possible, or None if the run failed."""
    counter = MicroBatchCounter()
    trainer = isobatch.Trainer(memory_limit=LIMIT, max_epochs=1, callbacks=[counter], **QUIET)
    try:
        trainer.fit(module)
    except RuntimeError:
        return None
    return trainer.probe_result.passes, counter.count / fewest_micro_batches(module)


def train_with_finder(module):
    """Return the finder's passes, and whether training at the batch size that it found then finished."""
    with tempfile.TemporaryDirectory() as folder:
        module.batch_size = 2  # The finder's first try uses the loader as it stands.
        trainer = lightning.Trainer(max_epochs=1, default_root_dir=folder, **QUIET)
        Tuner(trainer).scale_batch_size(module, mode="binsearch")
        passes = module.passes
        try:
            trainer.fit(module)
        except RuntimeError:
            return passes, False
    return passes, True


def main():
    """Run the benchmark, and print its figures."""
    begin()
    for label, module_class in (("padding kept", LanguageModel), ("padding trimmed", Trimming)):
        results = [train_with_isobatch(module_class(seed)) for seed in range(SEEDS)]
        finished = [result for result in results if result is not None]
        passes, ratios = zip(*finished, strict=True)
        print(
            f"isobatch, {label}: {len(finished)} of {SEEDS} finished, {min(passes)} to {max(passes)} probe passes, "
            f"micro-batches / fewest: median {statistics.median(ratios):.2f}, worst {max(ratios):.2f}"
        )
    results = [train_with_finder(Limited(seed)) for seed in range(SEEDS)]
    passes, finished = zip(*results, strict=True)
    print(f"Lightning's finder: {sum(finished)} of {SEEDS} finished, {min(passes)} to {max(passes)} passes")


if __name__ == "__main__":
    main()
