"""Tests that logged values are those of the whole batch."""

import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader

from support.modules import Logging
from support.training import CountingTagger, fitted, ours, plain, sentences, table


def test_logged_values_are_the_whole_batches():
    loaders = DataLoader(table(), 40), DataLoader(table(53, seed=1), 31)
    trainer = ours(max_micro_batch=7)
    reference = plain()
    split = fitted(trainer, Logging, *loaders)
    whole = fitted(reference, Logging, *loaders)
    assert len(whole.history) == 6
    torch.testing.assert_close(split.history, whole.history)
    torch.testing.assert_close(trainer.callback_metrics, reference.callback_metrics)
    assert trainer.test(split, loaders[1], verbose=False)[0] == pytest.approx(
        reference.test(whole, loaders[1], verbose=False)[0]
    )
    assert trainer.batch_plan.accumulation_steps == 6


@pytest.mark.parametrize("batch_size", [lambda batch: None, len])
def test_a_validation_mean_is_over_all_targets(batch_size):
    class Validated(CountingTagger):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.training_step(batch, batch_idx), batch_size=batch_size(batch))

    module = Validated()
    loader = sentences(61 if batch_size is len else 23)
    tokens = [(row[:-1], row[1:]) for row in loader.dataset]
    losses = [functional.cross_entropy(module.net(x), y, reduction="none").detach() for x, y in tokens]
    found = ours(max_micro_batch=4).validate(module, loader, verbose=False)[0]["val_loss"]
    assert found == pytest.approx(float(torch.cat(losses).mean()), rel=1e-6)
    assert found != pytest.approx(float(torch.stack([row.mean() for row in losses]).mean()), rel=1e-4)
