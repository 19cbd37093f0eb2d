"""Training on log-normal lengths under a memory limit: isobatch's probe against Lightning's batch-size finder.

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

SEEDS, EXAMPLES, BATCH = 20, 1024, 64
TYPICAL, WIDTH, LIMIT = (256, 256, 2**30) if DEVICE == "cuda" else (24, 32, 6 * 2**20)


class Language(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        lengths = (TYPICAL * (0.6 * torch.randn(EXAMPLES)).exp()).long() + 2
        self.texts, self.batch_size, self.passes = [torch.randint(1, 50, (int(n),)) for n in lengths], BATCH, 0
        self.embedding, self.output = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0.0, batch_first=True)

    def train_dataloader(self):
        return DataLoader(self.texts, self.batch_size, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))

    def count_targets(self, batch):
        return (batch[:, 1:] != 0).sum()

    def training_step(self, batch):
        self.passes += 1
        x = self.layer(self.embedding(batch[:, :-1]), src_key_padding_mask=batch[:, 1:] == 0)
        return cross_entropy(self.output(x).flatten(0, 1), batch[:, 1:].flatten(), ignore_index=0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Trimming(Language):
    def example_sizes(self, batch):
        return (batch != 0).sum(1)

    def split_batch(self, batch, rows):
        return batch[rows, : int(self.example_sizes(batch[rows]).max())]


class Limited(Language):
    """For plain Lightning: forward and backward under the limit, with the error that its finder looks for."""

    memory = memory_of(torch.device(DEVICE), LIMIT)

    def training_step(self, batch):
        return self.limited(super().training_step, batch)

    def backward(self, loss):
        self.limited(loss.backward)

    def limited(self, call, *arguments):
        try:
            with self.memory.watch(self.parameters, measure=False):
                return call(*arguments)
        except torch.OutOfMemoryError:
            raise RuntimeError("CUDA out of memory.") from None


@cache
def rows_that_fit(width):
    module, low, high = Limited().to(DEVICE), 1, BATCH
    while low < high:
        rows = (low + high + 1) // 2
        try:
            for _ in range(2):  # the second has the gradients in place
                module.backward(module.training_step(torch.ones(rows, width, dtype=torch.long, device=DEVICE)))
            low = rows
        except RuntimeError:
            high = rows - 1
    return low


def fewest(module):
    count = 0
    for batch in module.train_dataloader():
        trims = isinstance(module, Trimming)
        widths = sorted(module.example_sizes(batch).tolist(), reverse=True) if trims else [batch.size(1)] * len(batch)
        while widths:
            del widths[: rows_that_fit(widths[0])]
            count += 1
    return count


def with_isobatch(module):
    """(the probe's passes, micro-batches per fewest possible), or None if the run failed."""

    class Tally(lightning.Callback):
        used = 0

        def on_train_batch_end(self, trainer, *rest):
            self.used += trainer._engine.micro_batches

    tally = Tally()
    trainer = isobatch.Trainer(memory_limit=LIMIT, max_epochs=1, callbacks=[tally], **QUIET)
    try:
        trainer.fit(module)
    except RuntimeError:
        return None
    return trainer._measurements.passes, tally.used / fewest(module)


def with_finder(module):
    """(the finder's passes, whether the run then finished)."""
    with tempfile.TemporaryDirectory() as folder:
        module.batch_size = 2  # the finder's first try uses the loader as it stands
        trainer = lightning.Trainer(max_epochs=1, default_root_dir=folder, **QUIET)
        Tuner(trainer).scale_batch_size(module, mode="binsearch")
        passes = module.passes
        try:
            trainer.fit(module)
        except RuntimeError:
            return passes, False
    return passes, True


if __name__ == "__main__":
    begin()
    for label, kind in (("padding kept", Language), ("padding trimmed", Trimming)):
        finished = [result for seed in range(SEEDS) if (result := with_isobatch(kind(seed)))]
        passes, ratios = zip(*finished, strict=True)
        print(
            f"isobatch, {label}: {len(finished)} of {SEEDS} finished, {min(passes)} to {max(passes)} probe passes, "
            f"micro-batches / fewest: median {statistics.median(ratios):.2f}, worst {max(ratios):.2f}"
        )
    passes, finished = zip(*(with_finder(Limited(seed)) for seed in range(SEEDS)), strict=True)
    print(f"Lightning's finder: {sum(finished)} of {SEEDS} finished, {min(passes)} to {max(passes)} passes")
