"""Makes the loaders of the unchanged modules."""

import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

from support.training import table

BATCH = 18
"""The 46 rows of a data set make two whole batches and a short one."""


def tabular(rows=46, seed=0, size=BATCH):
    return DataLoader(table(rows, seed), size)


def sequences(collate=None):
    """Return a loader of sequences of seven vectors, with a length and a class for each."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(46, 7, 6, generator=generator)
    lengths = torch.randint(8, (46,), generator=generator)
    return DataLoader(TensorDataset(x, lengths, x[:, 0, :3].argmax(1)), BATCH, collate_fn=collate)


def time_first(rows):
    x, _, y = torch.utils.data.default_collate(rows)
    return x.transpose(0, 1).contiguous(), y


def packed(rows):
    x = pack_sequence([row[0][: max(1, row[1])] for row in rows], enforce_sorted=False)
    return x, torch.stack([row[2] for row in rows])


def graphs():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader

    generator = torch.Generator().manual_seed(0)
    data = []
    for number in range(46):
        nodes = 2 + number % 5
        edges = torch.randint(nodes, (2, 2 * nodes), generator=generator)
        data.append(Data(torch.randn(nodes, 6, generator=generator), edges, y=torch.tensor([number % 3])))
    return GraphLoader(data, BATCH)


def two_loaders(second_size):
    return {"labelled": tabular(36), "unlabelled": tabular(2 * second_size, 1, second_size)}
