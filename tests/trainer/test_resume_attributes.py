"""A run whose hooks change more than its weights resumes exactly, or names what its checkpoint could not hold."""

import copy
import queue
import random

import pandas
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader

from isobatch import ExactResume
from support.training import Classifier, Saving, fitted, gap, ours, table

noise = random.Random()


class ListInTheClass(Classifier):
    losses = []  # noqa: RUF012

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1 + len(self.losses))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(float(outputs["loss"]))


class GlobalGenerator(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        self.scale = noise.random()

    def training_step(self, batch, batch_idx):
        return super().training_step((batch[0] * self.scale, batch[1]), batch_idx)


class AddsUpGradients(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.trainer.accumulate(lambda rows: Classifier.training_step(self, rows, batch_idx), batch)
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class GrowsABuffer(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", None)

    def on_train_batch_start(self, batch, batch_idx):
        self.bank = batch[0][:1] if self.bank is None else torch.cat([self.bank, batch[0][:1]])

    def training_step(self, batch, batch_idx):
        return super().training_step((batch[0] + self.bank.mean(0), batch[1]), batch_idx)


class MakesATeacher(Classifier):
    def on_train_start(self):
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_batch_end(self, *step):
        for taught, trained in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            taught.lerp_(trained.detach(), 0.5)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + (self.net(batch[0]) - self.teacher(batch[0])).square().mean()


class HasAScriptedLayer(Classifier):
    def __init__(self):
        super().__init__()
        self.net[0] = torch.jit.script(self.net[0])
        self.column = torch.ones(1, 3)[:, 0]


def train(module, file, resumes=False):
    """Train as a new process would, and return the module and its `ExactResume`."""
    ListInTheClass.losses = []
    noise.seed(0)
    resume = ExactResume(0, file if resumes else None, verify="refuse")
    trainer = ours(callbacks=[resume, *([] if resumes else [Saving(resume, file)])], max_epochs=3)
    return fitted(trainer, module, DataLoader(table(40), 10)), resume


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "module", [ListInTheClass, GlobalGenerator, AddsUpGradients, GrowsABuffer, MakesATeacher, HasAScriptedLayer]
)
def test_it_resumes_exactly(tmp_path, module):
    if module is HasAScriptedLayer and not hasattr(torch.jit, "script"):
        pytest.skip("torch 2.16 has no TorchScript")
    whole, saving = train(module, tmp_path / "saved.ckpt")
    resumed, resuming = train(module, tmp_path / "saved.ckpt", resumes=True)
    assert (gap(resumed, whole), saving.unsaved, resuming.inexact_because) == (0, [], [])


def replace_optimizer(module):
    module.trainer.optimizers = [torch.optim.Adagrad(module.parameters())]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda module: module.pending.put(1), ".pending"),
        (lambda module: module.frame.replace(0, 1, inplace=True), ".frame"),
        (lambda module: module.net[0].weight.register_hook(torch.sign), "the hooks of"),
        (lambda module: prune.l1_unstructured(module.net[0], "weight", 0.5), "the hooks of"),
        (lambda module: module.net.append(nn.Linear(3, 3)) and replace_optimizer(module), "optimizer"),
    ],
    ids=["queue", "table", "gradient hook", "pruning", "optimizer"],
)
def test_what_cannot_be_saved_is_named_and_the_run_still_resumes(tmp_path, change, named):
    class Changing(Classifier):
        def __init__(self):
            super().__init__()
            self.pending, self.frame = queue.Queue(), pandas.DataFrame({"seen": [0, 0]})

        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                change(self)

    _, saving = train(Changing, tmp_path / "saved.ckpt")
    resumed, resuming = train(Changing, tmp_path / "saved.ckpt", resumes=True)
    assert any(named in name for name in saving.unsaved) and named in resuming.inexact_because[0]
    assert resumed.global_step == 12
