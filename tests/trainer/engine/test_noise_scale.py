"""Tests the estimate of the gradient noise scale, on a problem where it is known."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import isobatch
from isobatch.engine import noise_scale

WIDTH = 50
BATCH = 96
UPDATES = 300


class Mean(lightning.LightningModule):
    """For x ~ N(0, sigma^2 I), an example's gradient is w - x, so the noise scale is WIDTH sigma^2 / |w|^2."""

    def __init__(self, lr=0.0):
        super().__init__()
        self.w = torch.nn.Parameter(torch.full([WIDTH], WIDTH**-0.5))
        self.lr = lr

    def training_step(self, batch):
        return (self.w - batch[0]).square().sum(1).mean() / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def trained(module, sigma=1.0, updates=UPDATES, **options):
    """Train the module on noise with that standard deviation, and return the trainer."""
    x = sigma * torch.randn(BATCH * updates, WIDTH, generator=torch.Generator().manual_seed(0))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = isobatch.Trainer(accelerator="cpu", max_epochs=1, **quiet, **options)
    trainer.fit(module, DataLoader(TensorDataset(x), BATCH))
    return trainer


@pytest.fixture(autouse=True)
def measure_every_update(monkeypatch):
    """Measure every update, since otherwise the clock decides which ones are measured."""
    monkeypatch.setattr(noise_scale, "_MAX_TIME_SHARE", float("inf"))


@pytest.mark.parametrize(
    ("sigma", "options"),
    [
        (0.5, {"max_micro_batch": 48}),
        (1.0, {"max_micro_batch": 20}),
        (3.0, {"max_micro_batch": 32}),
        (1.0, {"max_micro_batch": 32, "precision": "16-mixed"}),
    ],
)
def test_the_estimate_is_within_a_quarter_of_the_closed_form(sigma, options):
    found = trained(Mean(), sigma, **options).noise_scale
    known = WIDTH * sigma**2
    assert found == pytest.approx(known, rel=0.25)
    assert found != pytest.approx(2 * known, rel=0.25)


def test_a_signal_that_is_lost_in_the_noise_gives_no_estimate():
    assert trained(Mean(), sigma=100, updates=40, max_micro_batch=48).noise_scale is None


def test_measuring_changes_no_weight_and_an_unsplit_batch_gives_no_estimate(monkeypatch):
    measured = Mean(0.01)
    unmeasured = Mean(0.01)
    assert trained(measured, updates=20, max_micro_batch=32).noise_scale > 0
    assert trained(Mean(), updates=20, max_micro_batch=BATCH).noise_scale is None
    monkeypatch.setattr(noise_scale, "_MAX_TARGET_SHARE", 0)
    assert trained(unmeasured, updates=20, max_micro_batch=32).noise_scale is None
    assert torch.equal(measured.w, unmeasured.w)
