"""Tests `Trainer.accumulate`, which splits the batch for a module that optimises manually."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import isobatch
from support.modules import Gan
from support.training import fitted, gap, ours, plain, table

LOADER = DataLoader(table(), 40)


@pytest.mark.parametrize("limit", [{"max_micro_batch": 7}, {"memory_limit": 5000}])
def test_a_gan_accumulates_with_one_call(limit):
    trainer = ours(**limit)
    reference = plain()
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
    class CallsBackward(Gan):
        def backpropagate(self, loss_fn, batch):
            backward(self, loss_fn(batch))
            return 0.0

    with pytest.raises(isobatch.UsageError, match=r"self\.trainer\.accumulate\(loss_fn, batch\)"):
        fitted(ours(max_micro_batch=7), CallsBackward, LOADER)


def test_a_scale_lowered_by_the_second_accumulate_call_applies_to_the_first():
    class LargeSecondLoss(Gan):
        def backpropagate(self, loss_fn, batch):
            first = super().backpropagate(loss_fn, batch)
            super().backpropagate(lambda part: 64 * loss_fn(part), batch)
            return first

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.003) for part in (self.critic, self.generator)]

    fp16 = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**17))
    trainer = ours(max_micro_batch=7, plugins=[fp16], max_steps=2)
    assert gap(fitted(trainer, LargeSecondLoss, LOADER), fitted(plain(max_steps=2), LargeSecondLoss, LOADER)) < 1e-4
    assert trainer.precision_plugin.scaler.get_scale() < 2**17


@pytest.mark.parametrize("limit", [{}, {"max_micro_batch": 8}, {"max_micro_batch": 8, "split": "layers"}])
def test_under_autocast_a_later_loss_sees_the_weights_that_the_optimizer_has_stepped(limit):
    """Lightning 2.5.0 leaves on autocast's cache of converted weights, which a step of the optimizer does not clear."""

    class StepsThreeTimes(Gan):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()[0]
            for _ in range(3):
                optimizer.zero_grad()
                self.backpropagate(self.critic_loss, batch)
                optimizer.step()

    trained = fitted(ours(precision="bf16-mixed", max_steps=3, **limit), StepsThreeTimes, LOADER)
    reference = fitted(plain(max_steps=3), StepsThreeTimes, LOADER)
    untrained = fitted(plain(max_steps=0), StepsThreeTimes, LOADER)
    assert gap(trained, reference) < 0.03 * gap(untrained, reference)
