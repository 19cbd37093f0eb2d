"""Defines the networks of the unchanged modules."""

from contextvars import ContextVar
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def mlp(middle=nn.Tanh, outputs=3):
    return nn.Sequential(nn.Linear(6, 16), middle(), nn.Linear(16, outputs))


class LayerDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(mlp(nn.Dropout, 6) for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            if not self.training or torch.rand(()) > 0.5:
                x = x + checkpoint(block, x, use_reentrant=False)
        return x[:, :3] + self.blocks[0][2].bias[:3]


class Recurrent(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.gru = nn.GRU(6, 3, num_layers=2, dropout=dropout)

    def forward(self, x):
        return self.gru(x)[1][-1]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, dropout=0.3, batch_first=True)
        self.channels = nn.Dropout1d(0.3)

    def forward(self, x):
        x = self.channels(self.attention(x, x, x)[0])
        return x.mean(1)[:, :3]


class MessagePassing(nn.Module):
    def __init__(self):
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.convolution = GCNConv(6, 3)

    def forward(self, graph):
        from torch_geometric.nn import global_mean_pool

        return global_mean_pool(self.convolution(graph.x, graph.edge_index), graph.batch)


FEATURES = {}


def with_feature_hook():
    net = mlp()
    net[1].register_forward_hook(lambda layer, inputs, output: FEATURES.update(hidden=output))
    return net


class Attached(torch.autograd.Function):
    """Passes its input on, and adds a loss to the graph in backward only."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


class Balanced(nn.Module):
    def forward(self, x):
        return Attached.apply(x.tanh(), 0.1 * x.softmax(1).mean(0).square().sum())


class ScaledGradient(nn.Module):
    """Scales its weight's gradient by the size of its input, as learnt quantisation steps do."""

    def __init__(self):
        super().__init__()
        self.step = nn.Parameter(torch.ones(()))

    def forward(self, x):
        scaled = self.step * x.numel() ** -0.5
        return x * (scaled + (self.step - scaled).detach())


class OwnLoss(nn.Module):
    """Its head starts at 0, so at first every part's loss is the same number."""

    def __init__(self):
        super().__init__()
        self.body = mlp()
        nn.init.zeros_(self.body[2].weight), nn.init.zeros_(self.body[2].bias)

    def forward(self, x, y):
        logits = self.body(x)
        return functional.cross_entropy(logits, y), logits


COLLECTED = ContextVar("collected", default=None)


class Collecting(nn.Module):
    """Installs a hook at its first call, which collects into a context variable, as transformers' models do."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(mlp(outputs=6), mlp())
        self.is_hooked = False

    def forward(self, x):
        if not self.is_hooked:
            self.body[0].register_forward_hook(lambda layer, inputs, output: COLLECTED.get().append(output))
            self.is_hooked = True
        token = COLLECTED.set([])
        try:
            return self.body(x) + sum(hidden[:, :3] - hidden.mean(0)[3:] for hidden in COLLECTED.get())
        finally:
            COLLECTED.reset(token)


def with_batch_norm():
    return mlp(partial(nn.BatchNorm1d, 16))
