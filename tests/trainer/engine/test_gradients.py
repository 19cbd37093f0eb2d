"""Tests mixed precision, and updates whose loss or gradient is not finite."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import isobatch
from support.modules import Poisoned, Skipping
from support.training import Classifier, fitted, gap, ours, plain, table

LOADER = DataLoader(table(), 40)


def fp16(scale):
    """Return a trainer's plugins for fp16 on the CPU, starting at that loss scale."""
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision_clips_unscaled_gradients(precision):
    trainer = ours(max_micro_batch=7, precision=precision, gradient_clip_val=0.1)
    split = fitted(trainer, Classifier, LOADER)
    full = fitted(plain(gradient_clip_val=0.1), Classifier, LOADER)
    assert trainer.precision == precision
    assert 0 < gap(split, full) < 2e-3
    assert gap(full, fitted(plain(gradient_clip_val=0.1 / 1024), Classifier, LOADER)) > 2e-2


def test_an_fp16_overflow_lowers_the_scale_and_loses_no_update():
    trainer = ours(max_micro_batch=7, plugins=fp16(2.0**30))
    full = fitted(plain(), Classifier, LOADER)
    assert gap(fitted(trainer, Classifier, LOADER), full) < 2e-3
    assert trainer.precision_plugin.scaler.get_scale() < 2**22
    assert gap(fitted(plain(plugins=fp16(2.0**30)), Classifier, LOADER), full) > 2e-2


@pytest.mark.parametrize("scaled", [False, True])
def test_a_nan_skips_one_update_and_keeps_the_schedule(scaled):
    trainer = ours(max_micro_batch=7, plugins=fp16(1024) if scaled else None)
    reference = plain()
    expected = fitted(reference, Skipping, LOADER)
    assert gap(fitted(trainer, Poisoned, LOADER), expected) < (2e-3 if scaled else 1e-5)
    assert trainer.global_step == trainer.lr_scheduler_configs[0].scheduler.last_epoch == 6
    assert gap(fitted(plain(), Classifier, LOADER), expected) > 1e-2


def test_a_run_of_nan_ends_training_as_diverged():
    class AlwaysInfinite(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * torch.inf

    trainer = ours(max_epochs=100)
    with pytest.raises(isobatch.DivergedError, match="10 updates in a row"):
        fitted(trainer, AlwaysInfinite, LOADER)
    assert all(parameter.isfinite().all() for parameter in trainer.lightning_module.parameters())


class ZeroingSeldom(Classifier):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if batch_idx % 2 == 0:
            optimizer.zero_grad()


class Adversarial(Classifier):
    """Runs a backward pass of its own, and leaves it to Lightning to zero what that adds."""

    def training_step(self, batch, batch_idx):
        x = batch[0].clone().requires_grad_()
        super().training_step((x, batch[1]), batch_idx).backward()
        return super().training_step((batch[0] + 0.1 * x.grad.sign(), batch[1]), batch_idx)


@pytest.mark.parametrize("module", [ZeroingSeldom, Adversarial])
@pytest.mark.parametrize("options", [{}, {"max_micro_batch": 7}])
def test_gradients_are_kept_and_dropped_as_lightning_keeps_and_drops_them(module, options):
    assert gap(fitted(ours(**options), module, LOADER), fitted(plain(), module, LOADER)) < 1e-5
