"""Tests that activation checkpointing comes on when it is needed, and changes no result."""

import gc
import weakref
from contextvars import ContextVar
from functools import partial

import pytest
from torch import nn
from torch.utils.data import DataLoader

import isobatch
from support.memory import Deep
from support.training import Classifier, fitted, gap, ours, plain, table


@pytest.mark.parametrize("stack", [nn.Sequential, nn.ModuleList])
def test_checkpointing_comes_on_when_one_example_does_not_fit_and_keeps_the_arithmetic(stack):
    def keyed():
        return isobatch.keyed_dropout(Deep(stack, dropout=0.1))

    loader = DataLoader(table(12), 6)
    trainer = ours(memory_limit=330_000)
    module = fitted(trainer, keyed, loader)
    assert trainer.probe_result.recomputes
    assert gap(module, fitted(ours(), keyed, loader)) < 1e-5
    assert all("forward" not in vars(layer) for layer in module.modules())


def test_checkpointing_updates_running_statistics_once():
    module = partial(Deep, norm=nn.BatchNorm1d)
    loader = DataLoader(table(3), 1)
    trainer = ours(memory_limit=330_000)
    assert gap(fitted(trainer, module, loader), fitted(plain(), module, loader)) < 1e-5
    assert trainer.probe_result.recomputes


def test_a_recomputed_layer_whose_output_is_only_collected_leaves_no_memory_behind():
    collected = ContextVar("collected")
    storages = []

    class Collecting(Classifier):
        def training_step(self, batch, batch_idx):
            token = collected.set([])
            collected.get().append(self.net(batch[0]))
            storages.append(weakref.ref(collected.get()[0].untyped_storage()))
            collected.reset(token)
            return super().training_step(batch, batch_idx)

    fitted(ours(max_micro_batch=4, split="layers"), Collecting, DataLoader(table(12), 12))
    gc.collect()
    assert storages and [storage() for storage in storages] == [None] * len(storages)
