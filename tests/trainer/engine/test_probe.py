"""Tests that the probe finds what fits, leaves no trace, and says what takes the memory."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import isobatch
from support.memory import Deep, largest_that_fits
from support.modules import Logging
from support.training import Classifier, fitted, gap, ours, plain, table


class Wide(Classifier):
    """Has weights far larger than a small batch's activations, so a small batch hides the memory per row."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 3))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize(
    ("module", "limit"),
    [(Classifier, 30_000), (Classifier, 200_000), (Wide, 5_600_000), (Wide, 8_000_000), (Deep, 4_000_000)],
)
def test_four_passes_find_most_of_what_bisection_finds(module, limit):
    passes = []

    class Counted(module):
        def training_step(self, batch, batch_idx):
            if (batch[0] == batch[0][0]).all():  # The probe copies one row, and the check takes different ones.
                passes.append(len(batch[0]))
            return super().training_step(batch, batch_idx)

    plan = ours(memory_limit=limit).probe(Counted(), DataLoader(table(2000), 2000))
    true = largest_that_fits(module, lambda rows: table(rows).tensors, limit, 2000)
    assert 0 < len(passes) <= 4
    assert 0.8 * true <= plan.max_micro_batch <= true < 2000


def test_without_a_limit_it_stops_at_the_notional_batch():
    trainer = ours()
    plan = trainer.probe(Classifier(), DataLoader(table(), 40))
    assert (plan.max_micro_batch, plan.accumulation_steps, trainer.batch_plan) == (40, 1, plan)


def test_the_memory_breakdown_is_the_real_optimizers():
    class WithAdafactor(Wide):
        def configure_optimizers(self):
            return torch.optim.Adafactor(self.parameters())

    for module in (Wide, WithAdafactor):
        trainer = ours(max_epochs=1)
        weights = sum(parameter.nbytes for parameter in fitted(trainer, module, DataLoader(table(), 97)).parameters())
        state = sum(value.nbytes for values in trainer.optimizers[0].state.values() for value in values.values())
        memory = trainer.probe_result.memory
        assert (memory.parameters, memory.gradients, memory.optimizer) == (weights, weights, state)


class Stateful(Logging):
    """Has all that a probe could disturb: dropout, running statistics, metrics, lists and three generators."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 3).eval())
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(len(batch[0]))
        return super().training_step(batch, batch_idx) * (1 + random.random() + np.random.rand())


def test_the_probe_and_the_check_leave_no_trace():
    def run(trainer):
        random.seed(0)
        np.random.seed(0)
        return fitted(trainer, Stateful, DataLoader(table(), 40, shuffle=True), DataLoader(table(53), 31))

    for module, other in ((run(ours(randomness="native")), plain()), (run(ours()), ours(max_micro_batch=40))):
        expected = run(other)
        assert gap(module, expected) == 0
        assert module.seen == expected.seen
        torch.testing.assert_close(module.history, expected.history, rtol=0, atol=0)
    split = run(ours(max_micro_batch=7))
    assert gap(split, expected) < 1e-4 and split.seen == expected.seen


def test_probing_alone_changes_nothing():
    module = Stateful()
    generator = torch.Generator().manual_seed(0)
    before = copy.deepcopy(module)
    states = (torch.get_rng_state(), generator.get_state())
    trainer = ours(memory_limit=16_000, require_exact=False)
    trainer.probe(module, DataLoader(table(), 40, shuffle=True, generator=generator))
    assert gap(module, before) == 0
    assert [layer.training for layer in module.modules()] == [layer.training for layer in before.modules()]
    assert all(parameter.grad is None for parameter in module.parameters())
    assert (module.seen, module.f1.update_count, trainer.global_step, trainer.callback_metrics) == ([], 0, 0, {})
    torch.testing.assert_close((torch.get_rng_state(), generator.get_state()), states)


def test_when_nothing_fits_a_table_and_remedies_say_why():
    with pytest.raises(isobatch.DoesNotFitError) as raised:
        fitted(ours(memory_limit="3MiB"), Wide, DataLoader(table(), 40))
    lines = [" ".join(line.split()) for line in str(raised.value).splitlines()]
    assert {"parameters 1.0 MiB", "gradients 1.0 MiB", "optimizer state 2.0 MiB", "limit 3.0 MiB"} <= set(lines)
    for remedy in ("activations", "8-bit Adam", "Adafactor", "freezing", "lower precision", "shorter inputs"):
        assert any(line.startswith(remedy) and line.endswith("B") for line in lines)


def test_freezing_saves_no_more_than_there_is_when_validation_is_what_does_not_fit():
    with pytest.raises(isobatch.DoesNotFitError, match="even without gradients") as refusal:
        fitted(ours(memory_limit=100, num_sanity_val_steps=1), Logging, *[DataLoader(table(), 8)] * 2)
    assert "MiB" not in str(refusal.value)


def test_a_list_of_ragged_tensors_can_be_probed():
    class Pooling(Classifier):
        def training_step(self, batch, batch_idx):
            pooled = torch.stack([clip.mean(0) for clip in batch["clips"]])
            return super().training_step((pooled, batch["y"]), batch_idx)

    batch = {"clips": [torch.randn(n, 6) for n in (2, 1, 2, 1, 2)], "y": torch.tensor([0, 1, 2, 0, 1])}
    loader = DataLoader([batch], None)
    assert gap(fitted(ours(), Pooling, loader), fitted(plain(), Pooling, loader)) < 1e-5
