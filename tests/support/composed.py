"""Builds a module from a list of blocks, a list of losses and a kind of batch, each chosen by name."""

from dataclasses import dataclass

import lightning
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

WIDTH = 6
CLASSES = 3


class Block(nn.Module):
    """Applies `function(self, x, mask)` to (rows, time, width), with the layers that it is given."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("gate", torch.zeros(()))
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x, mask):
        return self.function(self, x, mask)


def over_channels(block, x, mask):
    return block.layer(x.transpose(1, 2)).transpose(1, 2)


def packed_gru(block, x, mask):
    """Its output is as long as the longest row that it is given, and the mean sees that padding."""
    packed = pack_padded_sequence(x, mask.sum(1).cpu(), batch_first=True, enforce_sorted=False)
    states, _ = pad_packed_sequence(block.layer(packed)[0], batch_first=True)
    return x + states.mean(1, keepdim=True)


def experts(block, x, mask):
    tokens = x.flatten(0, 1)
    scores, chosen = block.linear(tokens)[:, :2].softmax(1).max(1)
    output = torch.zeros_like(tokens)
    for index, expert in enumerate(block.layer):
        (rows,) = torch.where(chosen == index)
        output = output.index_add(0, rows, expert(tokens[rows]) * scores[rows, None])
    return x + output.view_as(x)


def added_in_place(block, x, mask):
    x = x * 1
    x += block.layer(x)
    return x


def moving_average(block, x, mask):
    if block.training:
        block.gate.lerp_(x.detach().mean(), 0.1)
    return block.linear(x) - block.gate.clone()


BLOCKS = {
    "linear": lambda: Block(lambda block, x, mask: block.linear(x).tanh()),
    "layer norm": lambda: Block(lambda block, x, mask: block.layer(x), layer=nn.LayerNorm(WIDTH)),
    "convolution": lambda: Block(over_channels, layer=nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    "batch norm": lambda: Block(over_channels, layer=nn.BatchNorm1d(WIDTH)),
    "attention": lambda: Block(
        lambda block, x, mask: x + block.layer(x, x, x, key_padding_mask=~mask)[0],
        layer=nn.MultiheadAttention(WIDTH, 2, batch_first=True),
    ),
    "time-first GRU": lambda: Block(
        lambda block, x, mask: block.layer(x.transpose(0, 1))[0].transpose(0, 1), layer=nn.GRU(WIDTH, WIDTH)
    ),
    "packed GRU": lambda: Block(packed_gru, layer=nn.GRU(WIDTH, WIDTH, batch_first=True)),
    "experts": lambda: Block(experts, layer=nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))),
    "checkpointed": lambda: Block(lambda block, x, mask: checkpoint(block.linear, x.sin(), use_reentrant=False)),
    "added in place": lambda: Block(
        added_in_place, layer=nn.Sequential(nn.ConstantPad1d((1, 0), 0), nn.Linear(WIDTH + 1, WIDTH))
    ),
    "spectral norm": lambda: Block(
        lambda block, x, mask: block.layer(x), layer=nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
    ),
    "moving average": lambda: Block(moving_average),
    "scaled by the batch's maximum": lambda: Block(lambda block, x, mask: block.linear(x) / x.detach().abs().max()),
    "gated batch mean": lambda: Block(lambda block, x, mask: block.linear(x) + block.gate * x.mean(0)),
    "gated neighbour": lambda: Block(lambda block, x, mask: block.linear(x) + block.gate * x.roll(1, 0)),
}


def token_cross_entropy(logits, mask, labels):
    targets = labels[:, None].expand_as(mask).masked_fill(~mask, -100)
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class FusedLoss(torch.autograd.Function):
    """Is a mean over the tokens that are not padding, whose making no trace can follow."""

    @staticmethod
    def forward(ctx, logits, mask):
        count = int(mask.sum())
        ctx.save_for_backward(2 * logits * mask[..., None] / count)
        return (logits.square() * mask[..., None]).sum() / count

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


def row_losses(logits, labels, **options):
    return functional.cross_entropy(logits[:, 0], labels, **options)


def in_batch_negatives(logits, mask, labels):
    return functional.cross_entropy(logits[:, 0] @ logits[:, -1].T, torch.arange(len(logits)))


LOSSES = {
    "mean": lambda logits, mask, labels: row_losses(logits, labels),
    "sum": lambda logits, mask, labels: row_losses(logits, labels, reduction="sum") / 10,
    "class weights": lambda logits, mask, labels: row_losses(logits, labels, weight=logits.new_tensor([0.2, 1, 5])),
    "tokens": token_cross_entropy,
    "masked mean": lambda logits, mask, labels: (logits.square().sum(2) * mask).sum() / mask.sum(),
    "selected tokens": lambda logits, mask, labels: logits[mask].square().mean(),
    "root": lambda logits, mask, labels: logits.square().mean().sqrt(),
    "mean over rows first": lambda logits, mask, labels: logits.square().mean(0).sum(),
    "loop over rows": lambda logits, mask, labels: (
        sum(row[keep].square().mean() for row, keep in zip(logits, mask, strict=True)) / len(mask)
    ),
    "fused": lambda logits, mask, labels: FusedLoss.apply(logits, mask),
    "hardest": lambda logits, mask, labels: row_losses(logits, labels, reduction="none").max(),
    "negatives": in_batch_negatives,
    "variance": lambda logits, mask, labels: logits[:, 0].var(0, correction=0).mean(),
}


class Field(nn.Module):
    def __init__(self, tensor):
        super().__init__()
        self.register_buffer("tensor", tensor)


class OwnBatch:
    def __init__(self, *tensors):
        self.x, self.lengths, self.labels = map(Field, tensors)


BATCHES = {
    "tuple": (lambda *fields: fields, lambda batch: batch),
    "dict": (lambda x, *rest: {"x": x, "rest": rest, "rate": 8}, lambda batch: (batch["x"], *batch["rest"])),
    "object": (OwnBatch, lambda batch: (batch.x.tensor, batch.lengths.tensor, batch.labels.tensor)),
    "time first": (lambda x, *rest: (x.transpose(0, 1), *rest), lambda batch: (batch[0].transpose(0, 1), *batch[1:])),
    "list of rows": (lambda x, *rest: (list(x), *rest), lambda batch: (torch.stack(batch[0]), *batch[1:])),
    "with a table": (lambda *fields: (*fields, torch.arange(3.0)), lambda b: (b[0] + b[3].mean(), *b[1:3])),
    "flat labels": (
        lambda x, lengths, labels: (x, lengths, torch.stack([torch.arange(len(x)), labels], 1).repeat(2, 1)),
        lambda batch: (
            *batch[:2],
            torch.stack([batch[2][batch[2][:, 0] == row][0, 1] for row in range(len(batch[0]))]),
        ),
    ),
}
"""How to make each kind of batch from (x, lengths, labels), and how to get those back."""


@dataclass(frozen=True)
class Composition:
    blocks: tuple[str, ...]
    losses: tuple[str, ...]
    batch: str
    batch_size: int
    length: int
    last_rows: int
    """The rows of a short last batch, which follows three full ones."""
    full_batches_first: int
    """How many batches come first that have no padding."""
    seed: int

    def loader(self):
        generator = torch.Generator().manual_seed(self.seed)
        rows = 3 * self.batch_size + min(self.last_rows, self.batch_size)
        x = torch.randn(rows, self.length, WIDTH, generator=generator, dtype=torch.float64)
        lengths = torch.randint(1, self.length + 1, (rows,), generator=generator)
        lengths[: self.full_batches_first * self.batch_size] = self.length
        examples = list(zip(x, lengths, torch.randint(CLASSES, (rows,), generator=generator), strict=True))
        pack, _ = BATCHES[self.batch]
        return DataLoader(
            examples, self.batch_size, collate_fn=lambda rows: pack(*map(torch.stack, zip(*rows, strict=True)))
        )


class Composed(lightning.LightningModule):
    """Opens its blocks' gates at the third update, which no scheduled audit falls on."""

    def __init__(self, composition):
        super().__init__()
        self.composition = composition
        self.blocks = nn.ModuleList(BLOCKS[name]() for name in composition.blocks)
        self.head = nn.Linear(WIDTH, CLASSES)

    def on_train_batch_start(self, batch, batch_idx):
        for name, block in zip(self.composition.blocks, self.blocks, strict=True):
            if name.startswith("gated"):
                block.gate.fill_(float(self.global_step >= 2))

    def loss(self, batch):
        _, unpack = BATCHES[self.composition.batch]
        x, lengths, labels = unpack(batch)
        mask = torch.arange(x.shape[1]) < lengths[:, None]
        for block in self.blocks:
            x = block(x, mask)
        logits = self.head(x)
        return sum(LOSSES[name](logits, mask, labels) for name in self.composition.losses)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, batch_size=self.composition.batch_size)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=self.composition.batch_size)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)
