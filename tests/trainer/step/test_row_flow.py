"""Tests that a dependence between rows is found while its weight is 0, and that none is seen where there is none."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from isobatch.step.row_flow import Mixing, RowFlow, sample_rows
from support.training import Classifier, fitted, gap, ours, plain, table


def routed(x, y):
    """Sorts tokens by expert and counts them, as a mixture of experts does."""
    order = y.argsort()
    counts = torch.bincount(y, minlength=3).tolist()
    pieces = [piece * (index + 1) for index, piece in enumerate(x[order].split(counts))]
    return torch.cat(pieces)[order.argsort()]


MIXES = {
    "mean": lambda x, y: x - x.mean(0),
    "detached maximum": lambda x, y: x / x.detach().max(),
    "similarity": lambda x, y: (x @ x.T).logsumexp(1, keepdim=True),
    "covariance": lambda x, y: (x.T @ x).square().sum(),
    "flip": lambda x, y: x.flip(0),
    "reordered index": lambda x, y: x[torch.arange(len(x)).roll(1)],
    "hardest rows": lambda x, y: x[x.sum(1).argsort()],
    "nearest row": lambda x, y: x[torch.cdist(x, x).argmax(1)],
    "neighbours": lambda x, y: torch.cat([x[1:], x[:1]]),
    "softmax over rows": lambda x, y: x.softmax(0),
    "running sum": lambda x, y: x.cumsum(0),
    "class counts": lambda x, y: x / torch.bincount(y, minlength=3).float()[y, None],
}
KEEPS_APART = {
    "layer norm": lambda x, y: functional.layer_norm(x, (3,)).softmax(1),
    "time first": lambda x, y: x.T.cumsum(0).T,
    "selected rows": lambda x, y: x[y > 0].square().mean(),
    "mean in two stages": lambda x, y: (2 * x.mean(0)).sum(),
    "function of a mean": lambda x, y: x.square().mean().sqrt(),
    "loop over rows": lambda x, y: torch.stack([row - row.mean() for row in x]),
    "experts": routed,
}


@pytest.mark.parametrize("max_rows", [3, 4])
@pytest.mark.parametrize("name", MIXES | KEEPS_APART)
def test_mixing_is_told_from_shapes_alone(name, max_rows):
    x, y = torch.zeros(2, 3), torch.tensor([1, 0])
    flows = []
    for rows in sample_rows(2, max_rows):
        flows.append(RowFlow(len(rows)))
        inputs = x[rows], y[rows]
        with flows[-1].recording():
            flows[-1].mark("result", (0 * (MIXES | KEEPS_APART)[name](*inputs)).sum())
    assert (flows[0].findings(flows[1]).marks["result"] >= Mixing.MIXED) == (name in MIXES)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gate", torch.zeros(()))

    def forward(self, x):
        return x.tanh() + self.gate * x.mean(0)


class Opening(Classifier):
    def __init__(self):
        super().__init__(middle=Gated)

    def on_train_batch_start(self, batch, batch_idx):
        self.net[1].gate.fill_(1e-9 if self.global_step < 6 else 1)


def test_a_weight_that_grows_between_two_audits_changes_nothing_at_any_precision():
    loader = DataLoader(table(120), 24)
    assert gap(fitted(ours(max_micro_batch=5), Opening, loader), fitted(plain(), Opening, loader)) < 1e-6
    assert gap(fitted(ours(max_micro_batch=5, split="step"), Opening, loader), fitted(plain(), Opening, loader)) > 1e-3
    trainer = ours(max_micro_batch=5, precision="bf16-mixed", max_steps=1)
    fitted(trainer, Opening, loader)
    assert trainer.batch_plan.mode == "layers"
