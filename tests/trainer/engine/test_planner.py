"""Tests which batch the plan is made from, and how later batches are split."""

import pytest
import torch
from torch.utils.data import DataLoader

from support.modules import Logging
from support.training import Classifier, CountingTagger, TrimmingTagger, fitted, ours, sentences, table


@pytest.mark.parametrize("module", [CountingTagger, TrimmingTagger])
def test_short_examples_get_more_rows(module, caplog):
    rows = {}

    class RecordsRows(module):
        def on_train_batch_end(self, output, batch, batch_idx):
            rows[batch.shape[1]] = len(batch) / self.trainer.stats.micro_batches

    batches = [torch.ones(48, width, dtype=torch.long) for width in (40, 10, 80)]
    fitted(ours(memory_limit=120_000, max_epochs=1), RecordsRows, DataLoader(batches, None))
    assert rows[10] > 2 * rows[40] > 3 * rows[80] > 3
    assert "out of memory" not in caplog.text


def test_worst_case_batch_is_what_is_probed():
    class WithWorstCase(CountingTagger):
        def worst_case_batch(self):
            return torch.ones(1, 100, dtype=torch.long)

    plans = [ours(memory_limit=120_000).probe(module(), sentences(48)) for module in (WithWorstCase, CountingTagger)]
    assert plans[0].max_micro_batch < plans[1].max_micro_batch / 2


def test_validation_is_probed_and_split():
    class LargeValidation(Classifier):
        def validation_step(self, batch, batch_idx):
            self.log("mean", batch[0].repeat(1, 1000).mean())

    found = ours(memory_limit=200_000).validate(LargeValidation(), DataLoader(table(), 97), verbose=False)
    assert found[0]["mean"] == pytest.approx(float(table().tensors[0].mean()), abs=1e-6)


@pytest.mark.parametrize(("limit", "shape"), [(None, (48, 1)), (20, (16, 3))])
def test_a_run_that_begins_on_a_short_batch_corrects_its_plan(limit, shape):
    batches = [list(range(12)), list(range(12, 60))]
    trainer = ours(max_micro_batch=limit)
    fitted(trainer, Logging, DataLoader(table(), batch_sampler=batches))
    plan = trainer.batch_plan
    assert (plan.notional, plan.micro_batch, plan.accumulation_steps) == (48, *shape)
