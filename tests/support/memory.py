"""Defines a module that is mostly activations, and bisection as the reference for the probe."""

import torch
from torch import nn
from torch.nn import functional

from isobatch.memory import CpuMemory
from support.training import Classifier


class Deep(Classifier):
    def __init__(self, stack=nn.Sequential, dropout=0.0, norm=nn.Identity):
        super().__init__()
        blocks = [
            nn.Sequential(nn.Conv1d(6, 6, 3, padding=1), norm(6), nn.GELU(), nn.Dropout(dropout)) for _ in range(16)
        ]
        self.net = nn.Sequential(*blocks) if stack is nn.Sequential else stack(blocks)

    def training_step(self, batch, batch_idx):
        x = batch[0][..., None] * torch.linspace(-1, 1, 500, device=self.device)
        for block in [self.net] if isinstance(self.net, nn.Sequential) else self.net:
            x = block(x)
        return functional.cross_entropy(x.mean(-1), batch[1])


def fits(module, batch, limit):
    """Return whether a plain update of two such micro-batches stays within the limit, once the optimizer has state."""
    optimizer = module.configure_optimizers()
    optimizer = optimizer["optimizer"] if isinstance(optimizer, dict) else optimizer
    for parameter in module.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    held = [*module.parameters(), *module.buffers(), *(v for state in optimizer.state.values() for v in state.values())]
    inputs = [batch] if isinstance(batch, torch.Tensor) else batch
    try:
        with CpuMemory(limit).watch(lambda: [*held, *inputs], measure=False):
            for _ in range(2):
                module.training_step(batch, 0).backward()
    except torch.OutOfMemoryError:
        return False
    return True


def largest_that_fits(make_module, make_batch, limit, high):
    """Return the most rows, up to `high`, that fit in the limit."""
    low = 0
    while low < high:
        middle = (low + high + 1) // 2
        if fits(make_module(), make_batch(middle), limit):
            low = middle
        else:
            high = middle - 1
    return low
