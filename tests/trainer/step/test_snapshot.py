"""Tests that the passes which are not part of training leave nothing in the module."""

import copy
from collections import defaultdict
from contextvars import Context, ContextVar, copy_context
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.utils.data import DataLoader

from isobatch.step.snapshot import Snapshot
from support.modules import Logging
from support.training import Classifier, fitted, gap, ours, plain, table


def test_what_a_step_collects_in_a_dict_holds_each_row_once():
    class Collecting(Logging):
        def on_fit_start(self):
            self.seen = defaultdict(list)

        def training_step(self, batch, batch_idx):
            self.seen["labels"] += batch[1].tolist()
            return super().training_step(batch, batch_idx)

    assert ours().probe(Collecting(), DataLoader(table(), 40)).micro_batch == 40
    module = fitted(ours(max_epochs=1), Collecting, DataLoader(table(), 40))
    assert module.seen["labels"] == table().tensors[1].tolist()


FLAG = ContextVar("flag")
SETTING = ContextVar("setting", default=0)


class Meddling(Classifier):
    """At its first call it installs hooks, adds a layer and resizes a buffer. It also sets context variables."""

    def __init__(self):
        super().__init__()
        self.register_buffer("ranges", torch.zeros(0))
        self.items = iter(range(1, 1000))

    def training_step(self, batch, batch_idx):
        if not len(self.ranges):
            self.ranges.resize_(3).fill_(1)
            self.net[0].register_forward_hook(lambda layer, inputs, output: output / 2)
            self.net[0].weight.register_hook(lambda gradient: gradient / 2)
            self.net.append(nn.Softplus())
        FLAG.set(True)
        SETTING.set(SETTING.get() + 1)
        return super().training_step(batch, batch_idx) * SETTING.get() / next(self.items)


@pytest.mark.parametrize("options", [{"memory_limit": 14_000}, {"max_micro_batch": 7}])
def test_hooks_buffers_iterators_and_context_variables_keep_no_trace_of_a_probe_a_check_or_an_audit(options):
    loader = DataLoader(table(), 40)

    def probe_and_fit():
        torch.manual_seed(0)
        module = Meddling()
        ours(**options).probe(module, loader)
        assert (module.ranges.shape, len(module.net), FLAG.get(None), SETTING.get()) == ((0,), 3, None, 0)
        trainer = ours(**options)
        trainer.fit(module, loader)
        assert trainer.batch_plan.mode == "layers"
        return module, SETTING.get()

    module, setting = copy_context().run(probe_and_fit)
    assert gap(module, copy_context().run(fitted, plain(), Meddling, loader)) < 1e-6
    assert (setting, type(module.items), next(module.items)) == (6, type(iter(range(1))), 7)


STEPS_TAKEN = 0


class Annealing(Classifier):
    def training_step(self, batch, batch_idx):
        global STEPS_TAKEN
        STEPS_TAKEN += 1
        return super().training_step(batch, batch_idx) * (1 + STEPS_TAKEN / 5)


@pytest.mark.parametrize("options", [{}, {"max_micro_batch": 7}, {"memory_limit": 9000}])
def test_a_counter_in_a_global_that_the_loss_depends_on_counts_each_batch_once(monkeypatch, options):
    trained = []
    for trainer in (ours(**options), plain()):
        monkeypatch.setitem(globals(), "STEPS_TAKEN", 0)
        trained.append(fitted(trainer, Annealing, DataLoader(table(), 40)))
        assert STEPS_TAKEN == 6
    assert gap(*trained) < 1e-6


def test_quantisation_that_is_switched_on_in_mid_run_observes_each_batch_once():
    class Quantised(Classifier):
        def __init__(self):
            super().__init__()
            self.net.qconfig = quantization.get_default_qat_qconfig("x86")
            quantization.prepare_qat(self.net, inplace=True)
            self.net.apply(quantization.disable_observer).apply(quantization.disable_fake_quant)

        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 3:
                self.net.apply(quantization.enable_observer).apply(quantization.enable_fake_quant)

    loader = DataLoader(table(), 40)
    assert gap(fitted(ours(max_micro_batch=7), Quantised, loader), fitted(plain(), Quantised, loader)) < 1e-5


class Meter:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0


class Hoarding(Classifier):
    """Changes state that is large, or is kept outside the module's parameters and buffers."""

    def __init__(self):
        super().__init__()
        self.teacher = SimpleNamespace(net=copy.deepcopy(self.net))
        self.shadows = [torch.zeros(3)]
        self.bank = torch.zeros(2**18 + 1)
        self.visits = np.zeros(2**18)
        self.history = {index: [] for index in range(300)}
        self.meter = Meter()
        self.shift = torch.zeros(6, requires_grad=True)

    def training_step(self, batch, batch_idx):
        self.teacher.net[2].bias.data += 1
        self.shadows[0] += 1
        self.bank[0] += 1
        self.visits[0] += 1
        self.history[299].append(1)
        self.meter.total += 1
        return super().training_step((batch[0] + self.shift, batch[1]), batch_idx)

    def summary(self):
        counts = [self.shadows[0][0], self.bank[0], self.visits[0], len(self.history[299]), self.meter.total]
        return torch.cat([torch.tensor(counts).float(), self.teacher.net[2].bias, self.shift.grad])


@pytest.mark.parametrize("options", [{"max_micro_batch": 7}, {"memory_limit": 14_000}])
def test_large_and_unregistered_state_changes_once_for_each_batch(options):
    loader = DataLoader(table(), 40)
    torch.testing.assert_close(*(fitted(each, Hoarding, loader).summary() for each in (ours(**options), plain())))


def test_a_lazy_batch_norm_counts_each_batch_once():
    module = fitted(ours(max_micro_batch=7), partial(Classifier, middle=nn.LazyBatchNorm1d), DataLoader(table(), 40))
    assert module.net[1].num_batches_tracked == 6


def test_the_compilers_cache_of_its_settings_is_no_state_of_the_step():
    def changes_after_reading_settings():
        snapshot = Snapshot({})
        torch._dynamo.config.get_hash()
        SETTING.set(1)
        return snapshot.changes()

    assert Context().run(changes_after_reading_settings) == {"setting": 1}
