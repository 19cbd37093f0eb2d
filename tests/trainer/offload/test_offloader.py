"""Tests that offloading changes no result, and moves no more than it must."""

import math
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import isobatch
from isobatch.memory import CpuMemory
from isobatch.offload.offloader import Offloader
from support.memory import Deep
from support.training import Classifier, fitted, gap, ours, plain, table

TENSOR_BYTES = 4 * 1000


def run(step, limit, working_room=3):
    """Return the gradient of `step`, the peak of its memory and the bytes that were offloaded."""
    weight = torch.linspace(0, 1, 1000, requires_grad=True)
    memory = CpuMemory(limit)
    offloader = Offloader(memory, torch.device("cpu"), [weight], working_room)
    with memory.watch(list, measure=True), offloader.active():
        step(weight).sum().backward()
    return weight.grad, memory.peak(), offloader.stored_bytes


def chain(x):
    """Saves each of its 20 results twice, and once more as a view."""
    for _ in range(20):
        x = x.tanh()
        x = x + 0 * (x.view(10, 100).T.sin().sum() + x.cos().sum())
    return x


def test_only_what_does_not_fit_is_moved_and_each_storage_once():
    expected, whole_peak, nothing = run(chain, limit=None)
    _, _, everything = run(chain, limit=None, working_room=math.inf)
    gradient, peak, some = run(chain, limit=whole_peak * 3 // 4)
    assert torch.equal(gradient, expected) and peak <= whole_peak * 3 // 4
    assert nothing == 0 < some < everything / 2 and everything <= 21 * TENSOR_BYTES


def test_a_saved_tensor_that_is_changed_in_place_is_an_error_as_it_is_without_offloading():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(lambda x: chain(x.exp().add_(1)), limit=None, working_room=math.inf)


def test_a_full_disk_counts_as_not_fitting(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=TENSOR_BYTES))
    with pytest.raises(torch.OutOfMemoryError, match="Offloading needs more than"):
        run(chain, limit=None, working_room=math.inf)


def test_the_refusal_names_a_full_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    with pytest.raises(isobatch.DoesNotFitError, match="TMPDIR names another folder"):
        fitted(ours(memory_limit=1_000_000, split="offload"), Deep, DataLoader(table(8), 8))


def test_it_combines_with_layers_when_one_layer_is_too_wide_for_the_whole_batch():
    class WideAndDeep(Classifier):
        def __init__(self):
            super().__init__()
            self.wide = nn.Sequential(nn.Linear(6, 512), nn.Tanh(), nn.Linear(512, 3))

        def training_step(self, batch, batch_idx):
            x = self.wide(batch[0])
            for _ in range(100):
                x = (x - x.mean(0)).sin()
            return functional.cross_entropy(x, batch[1])

    loader = DataLoader(table(400), 400)
    trainer = ours(memory_limit=300_000, max_epochs=1)
    assert gap(fitted(trainer, WideAndDeep, loader), fitted(plain(max_epochs=1), WideAndDeep, loader)) < 1e-5
    assert trainer.batch_plan.mode == "offload" and trainer.batch_plan.micro_batch < 400
    with pytest.raises(isobatch.DoesNotFitError):
        fitted(ours(memory_limit=300_000, split="layers"), WideAndDeep, loader)


def test_naming_it_runs_the_step_once_on_the_whole_batch():
    make = partial(Deep, dropout=0.1, norm=nn.BatchNorm1d)
    loader = DataLoader(table(8), 8)
    trainer = ours(split="offload", memory_limit=700_000)
    assert gap(fitted(trainer, make, loader), fitted(ours(), make, loader)) == 0
    assert str(trainer.batch_plan) == "notional 8 = micro-batch 8 x 1 step x 1 device, with offload"


@pytest.mark.slow
def test_resnet_50_with_whole_batch_statistics_trains_exactly_in_a_fifth_of_its_activations_memory():
    from transformers import ResNetConfig, ResNetForImageClassification

    class ResNet50(Classifier):
        def __init__(self):
            super().__init__()
            self.net = ResNetForImageClassification(ResNetConfig(num_labels=3))

        def training_step(self, batch, batch_idx):
            return self.net(*batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    batch = torch.randn(16, 3, 96, 96), torch.arange(16) % 3
    module = ResNet50()
    for parameter in module.parameters():
        parameter.grad = torch.zeros_like(parameter)
    memory = CpuMemory(None)
    with memory.watch(list, measure=True):
        module.training_step(batch, 0).backward()
    fixed_bytes = 2 * sum(tensor.nbytes for tensor in module.state_dict().values())

    loader = DataLoader(TensorDataset(*batch), 16)
    trainer = ours(memory_limit=fixed_bytes + memory.peak() // 5)
    assert gap(fitted(trainer, ResNet50, loader), fitted(plain(), ResNet50, loader)) < 1e-6
    assert (trainer.batch_plan.mode, trainer.split_invariant) == ("offload", True)
