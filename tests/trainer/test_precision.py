"""A difference that comes only from rounding is told from a dependence by repeating the check in float64."""

import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader

from support.training import Classifier, fitted, gap, ours, plain, table


class OnTheEdge(Classifier):
    """One unit's input is just above 0 or just below, by the number of rows, as a kernel's rounding may make it."""

    is_rounding = True

    def training_step(self, batch, batch_idx):
        hidden = self.net[0](batch[0])
        error = torch.finfo(hidden.dtype if self.is_rounding else torch.float32).eps * (1 if len(hidden) > 7 else -1)
        edge = hidden[:, :1] - hidden[:, :1].detach() + (1e-10 + error)
        return functional.cross_entropy(self.net[2](torch.cat([edge, hidden[:, 1:]], 1).relu()), batch[1])


@pytest.mark.parametrize(("is_rounding", "mode"), [(True, "step"), (False, "layers")])
def test_a_relu_that_flips_by_rounding_is_no_dependence(monkeypatch, is_rounding, mode):
    monkeypatch.setattr(OnTheEdge, "is_rounding", is_rounding)
    trainer = ours(max_micro_batch=8)
    module = fitted(trainer, OnTheEdge, DataLoader(table(32), 32))
    assert trainer.batch_plan.mode == mode
    assert {parameter.dtype for parameter in module.parameters()} == {torch.get_default_dtype()} == {torch.float32}
    verdict = ours(max_micro_batch=8, split="step").verify(OnTheEdge(), DataLoader(table(32), 32))
    assert verdict.split_invariant is is_rounding


@pytest.mark.parametrize("limit", [{}, {"max_micro_batch": 8}, {"max_micro_batch": 8, "split": "layers"}])
def test_under_autocast_a_pass_without_gradients_costs_the_next_none(limit):
    """Lightning 2.5.0 leaves on autocast's cache, which would hand the second pass the first's converted weights."""

    class SelfTaught(Classifier):
        def training_step(self, batch, batch_idx):
            with torch.no_grad():
                taught = self.net(batch[0]).softmax(1)
            logits = self.net(batch[0] + 0.1) + self.net[2].bias
            return functional.cross_entropy(logits, batch[1]) + functional.cross_entropy(logits, taught)

    loader = DataLoader(table(32), 32)
    trained = fitted(ours(precision="bf16-mixed", **limit), SelfTaught, loader)
    reference, untrained = fitted(plain(), SelfTaught, loader), fitted(plain(max_steps=0), SelfTaught, loader)
    assert gap(trained, reference) < 0.03 * gap(untrained, reference)
