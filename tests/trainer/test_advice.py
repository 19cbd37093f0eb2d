"""One refusal, as a script of each framework meets it: it names only what that framework has."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import isobatch
from isobatch.options import SplitOptions
from support.training import Classifier, fitted, ours, table

LIMIT = 2**22
LIGHTNINGS_WORDS = ("training_step", "on_train_batch", "self.log", "Lightning", "hook")


class Averaging(nn.Module):
    """Moves a buffer on each call, and needs more than the limit for a whole batch even if nothing is saved."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(6, 3))
        self.register_buffer("center", torch.zeros(6))

    def forward(self, x, labels):
        self.center.lerp_(x.mean(0), 0.1)
        scale = x.repeat(1, 10_000).abs().mean(1, keepdim=True)
        return {"loss": functional.cross_entropy((x / scale) @ self.weight, labels)}


class AveragingModule(Classifier):
    def __init__(self):
        super().__init__()
        self.net = Averaging()

    def training_step(self, batch, batch_idx):
        return self.net(*batch)


def test_a_lightning_script_is_told_of_a_hook():
    with pytest.raises(isobatch.InexactSplitError, match=r"changes .*center.* a hook such as on_train_batch_end\."):
        fitted(ours(memory_limit=LIMIT), AveragingModule, DataLoader(table(64), 64))


def test_a_hugging_face_script_is_told_of_a_callback(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from isobatch.adapters.huggingface.steps import adapt

    args = transformers.TrainingArguments(tmp_path, use_cpu=True, per_device_train_batch_size=64, disable_tqdm=True)
    trainer = transformers.Trainer(Averaging(), args, train_dataset=[{"x": x, "labels": y} for x, y in table(64)])
    adapt(trainer, SplitOptions(memory_limit=LIMIT))
    with pytest.raises(isobatch.InexactSplitError, match=r"changes .*center.* of a TrainerCallback\.") as caught:
        trainer.train()
    assert [word for word in LIGHTNINGS_WORDS if word in str(caught.value)] == []
