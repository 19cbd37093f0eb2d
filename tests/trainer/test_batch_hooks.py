"""Checks which of their arguments the user's batch hooks are taken to read."""

from types import SimpleNamespace

import pytest
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import LambdaCallback, TQDMProgressBar
from lightning.pytorch.utilities import rank_zero_only

from isobatch.adapters.lightning.batch_hooks import arguments_read


class Averaging(Callback):
    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.latest = batch_idx


class Renaming(Callback):
    @rank_zero_only
    def on_train_batch_end(self, trainer, model, result, data, index):
        self.read = lambda: result


class Packing(Callback):
    def on_train_batch_start(self, *args):
        self.latest = args


@pytest.mark.parametrize(
    ("callback", "expected"),
    [
        (TQDMProgressBar(), set()),
        (Averaging(), set()),
        (Renaming(), {"outputs"}),
        (Packing(), {"batch"}),
        (LambdaCallback(on_train_batch_end=lambda *args: None), {"batch", "outputs"}),
    ],
)
def test_only_the_arguments_that_a_hook_may_read_count(callback, expected):
    trainer = SimpleNamespace(training=True, lightning_module=LightningModule(), callbacks=[callback])
    assert arguments_read(trainer) == expected
