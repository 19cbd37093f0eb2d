import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import isobatch
from isobatch.memory import CpuMemory
from support.memory import Deep, largest_that_fits
from support.modules import Logging
from support.training import Classifier, CountingTagger, TrimmingTagger, fitted, gap, ours, plain, sentences, table


class Wide(Classifier):
    """Its weights dwarf a small batch's activations, so small batches hide the slope."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 3))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_the_cpu_counter_follows_storages():
    memory, before = CpuMemory(limit=10_000), torch.ones(100)
    with memory.watch(lambda: [before], measure=True):
        made = torch.ones(1000)
        views = [made[:10], before.view(10, 10), made.mul_(2)]
        assert memory.used() == 4400
        del made, views
        assert (memory.used(), memory.peak()) == (400, 4400)
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(2500)


@pytest.mark.parametrize(
    ("module", "limit"),
    [(Classifier, 30_000), (Classifier, 200_000), (Wide, 5_600_000), (Wide, 8_000_000), (Deep, 4_000_000)],
)
def test_four_passes_find_most_of_what_bisection_finds(module, limit):
    passes = []

    class Counted(module):
        def training_step(self, batch, batch_idx):
            passes.append(len(batch[0]))
            return super().training_step(batch, batch_idx)

    plan = ours(memory_limit=limit).probe(Counted(), DataLoader(table(2000), 2000))
    true = largest_that_fits(module, lambda rows: table(rows).tensors, limit, 2000)
    assert len(passes) <= 4
    assert 0.8 * true <= plan.max_micro_batch <= true < 2000


def test_without_a_limit_it_stops_at_the_notional_batch():
    trainer = ours()
    plan = trainer.probe(Classifier(), DataLoader(table(), 40))
    assert (plan.max_micro_batch, plan.accumulation_steps, trainer.batch_plan) == (40, 1, plan)


def test_the_footprint_is_the_real_optimizers():
    class Factored(Wide):
        def configure_optimizers(self):
            return torch.optim.Adafactor(self.parameters())

    for module in (Wide, Factored):
        trainer = ours(max_epochs=1)
        weights = sum(parameter.nbytes for parameter in fitted(trainer, module, DataLoader(table(), 97)).parameters())
        state = sum(value.nbytes for values in trainer.optimizers[0].state.values() for value in values.values())
        memory = trainer._measurements.memory
        assert (memory.parameters, memory.gradients, memory.optimizer) == (weights, weights, state)


class Stateful(Logging):
    """Everything that a probe could disturb: dropout, running statistics, metrics, lists and three generators."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 3).eval())
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(len(batch[0]))
        return super().training_step(batch, batch_idx) * (1 + random.random() + np.random.rand())


@pytest.mark.filterwarnings("ignore::isobatch.SplitWarning")
def test_training_after_the_probe_is_identical_to_training_by_hand():
    def run(trainer):
        random.seed(0)
        np.random.seed(0)
        return fitted(trainer, Stateful, DataLoader(table(), 40, shuffle=True), DataLoader(table(53), 31))

    trainer = ours(memory_limit=16_000)
    probed = run(trainer)
    assert trainer.batch_plan.accumulation_steps > 1
    for module, other in ((probed, ours(max_micro_batch=trainer.batch_plan.max_micro_batch)), (run(ours()), plain())):
        expected = run(other)
        assert gap(module, expected) == 0
        assert module.seen == expected.seen
        torch.testing.assert_close(module.history, expected.history, rtol=0, atol=0)


def test_probing_alone_changes_nothing():
    module, generator = Stateful(), torch.Generator().manual_seed(0)
    before, states = copy.deepcopy(module), (torch.get_rng_state(), generator.get_state())
    trainer = ours(memory_limit=16_000)
    trainer.probe(module, DataLoader(table(), 40, shuffle=True, generator=generator))
    assert gap(module, before) == 0
    assert [layer.training for layer in module.modules()] == [layer.training for layer in before.modules()]
    assert all(parameter.grad is None for parameter in module.parameters())
    assert (module.seen, module.f1.update_count, trainer.global_step, trainer.callback_metrics) == ([], 0, 0, {})
    torch.testing.assert_close((torch.get_rng_state(), generator.get_state()), states)


@pytest.mark.parametrize("module", [CountingTagger, TrimmingTagger])
def test_short_examples_get_more_rows(module, caplog):
    class Watching(module):
        def __init__(self):
            super().__init__()
            self.shapes = []

        def training_step(self, batch, batch_idx):
            self.shapes.append(tuple(batch.shape))
            return super().training_step(batch, batch_idx)

    batches = [torch.ones(48, width, dtype=torch.long) for width in (40, 10, 80)]
    shapes = fitted(ours(memory_limit=120_000, max_epochs=1), Watching, DataLoader(batches, None)).shapes
    rows = {width: max(rows for rows, other in shapes if other == width) for width in (10, 40, 80)}
    assert rows[10] > 2 * rows[40] > 3 * rows[80] > 3
    assert "out of memory" not in caplog.text


def test_worst_case_batch_is_what_is_probed():
    class Warned(CountingTagger):
        def worst_case_batch(self):
            return torch.ones(1, 100, dtype=torch.long)

    plans = [ours(memory_limit=120_000).probe(module(), sentences(48)) for module in (Warned, CountingTagger)]
    assert plans[0].max_micro_batch < plans[1].max_micro_batch / 2


def test_validation_is_probed_and_split():
    class Hungry(Classifier):
        def validation_step(self, batch, batch_idx):
            self.log("mean", batch[0].repeat(1, 1000).mean())

    found = ours(memory_limit=200_000).validate(Hungry(), DataLoader(table(), 97), verbose=False)
    assert found[0]["mean"] == pytest.approx(float(table().tensors[0].mean()), abs=1e-6)


@pytest.mark.parametrize("stack", [nn.Sequential, nn.ModuleList])
def test_checkpointing_comes_on_when_one_example_does_not_fit_and_keeps_the_arithmetic(stack):
    def keyed():
        return isobatch.keyed_dropout(Deep(stack, dropout=0.1))

    loader, trainer = DataLoader(table(12), 6), ours(memory_limit=330_000)
    module = fitted(trainer, keyed, loader)
    assert trainer._measurements.recomputes
    assert gap(module, fitted(ours(), keyed, loader)) < 1e-5
    assert all("forward" not in vars(layer) for layer in module.modules())


def test_checkpointing_updates_running_statistics_once():
    module = partial(Deep, norm=nn.BatchNorm1d)
    loader, trainer = DataLoader(table(3), 1), ours(memory_limit=330_000)
    assert gap(fitted(trainer, module, loader), fitted(plain(), module, loader)) < 1e-5
    assert trainer._measurements.recomputes


def test_when_nothing_fits_a_table_and_remedies_say_why():
    with pytest.raises(isobatch.DoesNotFitError) as raised:
        fitted(ours(memory_limit="3MiB"), Wide, DataLoader(table(), 40))
    lines = [" ".join(line.split()) for line in str(raised.value).splitlines()]
    assert {"parameters 1.0 MiB", "gradients 1.0 MiB", "optimizer state 2.0 MiB", "limit 3.0 MiB"} <= set(lines)
    for remedy in ("activations", "8-bit Adam", "Adafactor", "freezing", "lower precision", "shorter inputs"):
        assert any(line.startswith(remedy) and line.endswith("B") for line in lines)


def test_a_list_of_ragged_tensors_can_be_probed():
    class Pooling(Classifier):
        def training_step(self, batch, batch_idx):
            pooled = torch.stack([clip.mean(0) for clip in batch["clips"]])
            return super().training_step((pooled, batch["y"]), batch_idx)

    batch = {"clips": [torch.randn(n, 6) for n in (2, 1, 2, 1, 2)], "y": torch.tensor([0, 1, 2, 0, 1])}
    loader = DataLoader([batch], None)
    assert gap(fitted(ours(), Pooling, loader), fitted(plain(), Pooling, loader)) < 1e-5


@pytest.mark.parametrize(("limit", "shape"), [(None, (48, 1)), (20, (16, 3))])
def test_a_run_that_begins_on_a_short_batch_corrects_its_plan(limit, shape):
    batches = [list(range(12)), list(range(12, 60))]
    fitted(trainer := ours(max_micro_batch=limit), Logging, DataLoader(table(), batch_sampler=batches))
    plan = trainer.batch_plan
    assert (plan.notional, plan.micro_batch, plan.accumulation_steps) == (48, *shape)


def test_freezing_saves_no_more_than_there_is_when_validation_is_what_does_not_fit():
    with pytest.raises(isobatch.DoesNotFitError, match="even without gradients") as refusal:
        fitted(ours(memory_limit=100, num_sanity_val_steps=1), Logging, *[DataLoader(table(), 8)] * 2)
    assert "MiB" not in str(refusal.value)
