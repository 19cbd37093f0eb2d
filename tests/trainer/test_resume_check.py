"""`ExactResume(verify=...)` refuses a checkpoint of another run, takes any of the same, and leaves no trace."""

import random

import lightning
import pytest
import torch
import torchmetrics
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from isobatch import ExactResume, ResumeError
from support.training import Classifier, fitted, gap, ours, table

collected = []


class Validated(Classifier):
    def __init__(self, temperature=1.0, noise=0.0, width=32):
        super().__init__(width, torch.nn.Dropout)
        self.temperature, self.noise, self.rows = temperature, noise, 0
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def validation_step(self, batch):
        logits = self.net(batch[0]) / self.temperature + self.noise * random.SystemRandom().random() * batch[0][:, :3]
        self.log("val_loss", functional.cross_entropy(logits, batch[1]))
        self.accuracy.update(logits, batch[1])
        self.rows += len(logits)
        collected.append(len(logits))


class Saving(lightning.Callback):
    def __init__(self, resume, file):
        self.resume, self.file = resume, file

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3:
            self.resume.save(trainer, self.file)


def train(resume, file=None, labels=(0, 1, 2), **arguments):
    x, y = table(20).tensors
    loader = DataLoader(TensorDataset(x, torch.tensor(labels)[y]), 10)
    trainer = ours(callbacks=[resume, *([Saving(resume, file)] if file else [])], num_sanity_val_steps=0)
    return fitted(trainer, lambda: Validated(**arguments), loader, loader)


@pytest.fixture
def saved(tmp_path):
    train(ExactResume(0, verify="refuse"), tmp_path / "saved.ckpt")
    return tmp_path / "saved.ckpt"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": (1, 0, 2)}, "its data is not what it was"),
        ({"temperature": 0.5}, r"another result than before the save \(the logged val_loss"),
        ({"width": 8}, "its checkpoint does not load"),
    ],
)
def test_another_run_is_refused(saved, change, cause):
    with pytest.raises(ResumeError, match=cause):
        train(ExactResume(0, saved, verify="refuse"), **change)


def test_or_only_noted(saved):
    train(resume := ExactResume(0, saved, verify="note"), temperature=0.5)
    assert len(resume.inexact_because) == 1


@pytest.mark.parametrize("change", [{}, {"temperature": 1.0001}, {"noise": 5.0}])
def test_neither_rounding_nor_the_scripts_own_randomness_is_another_run(saved, change):
    train(resume := ExactResume(0, saved, verify="refuse"), **change)
    assert resume.inexact_because == []


def test_the_check_leaves_no_trace(tmp_path):
    collected.clear()
    checked = train(ExactResume(0, verify="refuse"), tmp_path / "saved.ckpt")
    assert (sum(collected), checked.rows, checked.accuracy.update_count) == (40, 40, 4)
    assert gap(checked, train(ExactResume(0))) == 0


@pytest.mark.parametrize("keeps_it_open", [False, True])
def test_a_step_that_writes_its_predictions_to_a_file_writes_none_for_the_check(tmp_path, keeps_it_open):
    predictions = tmp_path / "predictions.txt"

    class Writing(Validated):
        def validation_step(self, batch):
            if keeps_it_open:
                self.file.write("row\n" * len(batch[0]))
                return
            with predictions.open("a") as file:
                file.write("row\n" * len(batch[0]))

    resume, loader, module = ExactResume(0, verify="refuse"), DataLoader(table(20), 10), Writing()
    with predictions.open("a") as file:
        module.file = file if keeps_it_open else None
        ours(callbacks=[resume, Saving(resume, tmp_path / "saved.ckpt")], num_sanity_val_steps=0).fit(
            module, loader, loader
        )
    assert len(predictions.read_text().split()) == 40
