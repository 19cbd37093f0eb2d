"""Defines a small model and its training in a plain loop, under Accelerate and under Fabric."""

from collections import UserList
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from support.training import table

BATCH = 16
ROWS_SEEN = UserList()
"""The rows of each pass through a `Net`'s encoder. The splitter would take back what is added to a list."""


class Encoder(nn.Sequential):
    def forward(self, x):
        if not torch.compiler.is_compiling():
            ROWS_SEEN.append(len(x))
        return super().forward(x)


class Net(nn.Module):
    def __init__(self, dropout=0.0, middle=nn.Tanh, width=32):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = Encoder(nn.Linear(6, width), middle(), nn.Dropout(dropout), nn.Linear(width, 8))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.encoder(x).tanh())

    def classify(self, x):
        return self.head(self.encoder(x).tanh())


def loader(batch=BATCH):
    return DataLoader(table(64), batch)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)


def train(model, forward=None, batches=None):
    """Train for an epoch, and return the weights in order, since wrappers change their names."""
    torch.manual_seed(1)
    optimizer = sgd(model)
    for x, y in batches or loader():
        optimizer.zero_grad()
        functional.cross_entropy((forward or model)(x), y).backward()
        optimizer.step()
    return weights(model)


def train_with_accelerate(accelerator, model, after=lambda model: model, batch=BATCH):
    """`after` gets the prepared model."""
    model, optimizer, batches = accelerator.prepare(model, sgd(model), loader(batch))
    model = after(model)
    torch.manual_seed(1)
    for x, y in batches:
        with accelerator.accumulate(model):
            accelerator.backward(functional.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


def train_with_fabric(fabric, model, after=lambda model: model, batch=BATCH, accumulates=False):
    model, optimizer = fabric.setup(model, sgd(model))
    model = after(model)
    batches = fabric.setup_dataloaders(loader(batch))
    torch.manual_seed(1)
    for number, (x, y) in enumerate(batches):
        is_early = accumulates and number % 2 == 0
        with fabric.no_backward_sync(model) if is_early else nullcontext():
            fabric.backward(functional.cross_entropy(model(x), y) / (1 + accumulates))
        if not is_early:
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


def weights(model):
    return dict(enumerate(parameter.detach().clone() for parameter in model.parameters()))


def was_cut(rows=5):
    """Return whether the encoder's latest pass, which no audit has made, had at most that many rows."""
    return 0 < ROWS_SEEN[-1] <= rows
