"""Mixed precision, non-finite updates and manual optimisation."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import isobatch
from support.modules import Gan, Poisoned, Skipping
from support.training import Classifier, fitted, gap, ours, plain, table

LOADER = DataLoader(table(), 40)


def fp16(scale):
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision_clips_unscaled_gradients(precision):
    trainer = ours(max_micro_batch=7, precision=precision, gradient_clip_val=0.1)
    split, full = fitted(trainer, Classifier, LOADER), fitted(plain(gradient_clip_val=0.1), Classifier, LOADER)
    assert trainer.precision == precision
    assert 0 < gap(split, full) < 2e-3
    assert gap(full, fitted(plain(gradient_clip_val=0.1 / 1024), Classifier, LOADER)) > 2e-2


def test_an_fp16_overflow_lowers_the_scale_and_loses_no_update():
    trainer, full = ours(max_micro_batch=7, plugins=fp16(2.0**30)), fitted(plain(), Classifier, LOADER)
    assert gap(fitted(trainer, Classifier, LOADER), full) < 2e-3
    assert trainer.precision_plugin.scaler.get_scale() < 2**22
    assert gap(fitted(plain(plugins=fp16(2.0**30)), Classifier, LOADER), full) > 2e-2


@pytest.mark.parametrize("scaled", [False, True])
def test_a_nan_skips_one_update_and_keeps_the_schedule(scaled):
    trainer, reference = ours(max_micro_batch=7, plugins=fp16(1024) if scaled else None), plain()
    expected = fitted(reference, Skipping, LOADER)
    assert gap(fitted(trainer, Poisoned, LOADER), expected) < (2e-3 if scaled else 1e-5)
    assert trainer.global_step == trainer.lr_scheduler_configs[0].scheduler.last_epoch == 6
    assert gap(fitted(plain(), Classifier, LOADER), expected) > 1e-2


def test_a_run_of_nan_ends_training_as_diverged():
    class Hopeless(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * torch.inf

    trainer = ours(max_epochs=100)
    with pytest.raises(isobatch.DivergedError, match="10 updates in a row"):
        fitted(trainer, Hopeless, LOADER)
    assert all(parameter.isfinite().all() for parameter in trainer.lightning_module.parameters())


@pytest.mark.parametrize("limit", [{"max_micro_batch": 7}, {"memory_limit": 5000}])
def test_a_gan_accumulates_with_one_call(limit):
    trainer, reference = ours(**limit), plain()
    assert gap(fitted(trainer, Gan, LOADER), fitted(reference, Gan, LOADER)) < 1e-5
    torch.testing.assert_close(trainer.callback_metrics, reference.callback_metrics)
    assert trainer.batch_plan.accumulation_steps > 1


def test_two_accumulate_calls_add_up():
    class Twice(Gan):
        def backpropagate(self, loss_fn, batch):
            return super().backpropagate(loss_fn, batch) + super().backpropagate(loss_fn, batch)

    assert gap(fitted(ours(max_micro_batch=7), Twice, LOADER), fitted(plain(), Twice, LOADER)) < 1e-5


@pytest.mark.parametrize(
    "backward", [lambda module, loss: module.manual_backward(loss), lambda _, loss: loss.backward()]
)
def test_manual_optimisation_without_the_call_is_refused(backward):
    class Unaware(Gan):
        def backpropagate(self, loss_fn, batch):
            backward(self, loss_fn(batch))
            return 0.0

    with pytest.raises(isobatch.UsageError, match=r"self\.trainer\.accumulate\(loss_fn, batch\)"):
        fitted(ours(max_micro_batch=7), Unaware, LOADER)


def test_a_scale_lowered_by_the_second_accumulate_call_applies_to_the_first():
    class Steep(Gan):
        def backpropagate(self, loss_fn, batch):
            first = super().backpropagate(loss_fn, batch)
            super().backpropagate(lambda part: 64 * loss_fn(part), batch)
            return first

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.003) for part in (self.critic, self.generator)]

    trainer = ours(max_micro_batch=7, plugins=fp16(2.0**17), max_steps=2)
    assert gap(fitted(trainer, Steep, LOADER), fitted(plain(max_steps=2), Steep, LOADER)) < 1e-4
    assert trainer.precision_plugin.scaler.get_scale() < 2**17


def test_the_split_check_works_at_a_loss_scale_that_overflows():
    trainer = ours(max_micro_batch=20, plugins=fp16(2.0**30), max_steps=1)
    fitted(trainer, Classifier, LOADER)
    assert trainer.split_invariant is True
