"""Tests `Trainer.accumulate`, which splits the batch for a module that optimises manually."""

import operator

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


class Augmented(Gan):
    """Has a transfer hook, and notes whether the step's batch has been through it."""

    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.has_moved_batch = not torch.equal(batch[0], table()[:40][0])
        super().training_step(batch, batch_idx)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch[0], batch[1]


def backpropagate_elsewhere(module, loss_fn, batch):
    return Gan.backpropagate(module, loss_fn, batch)


class ThroughAFunction(Augmented):
    def backpropagate(self, loss_fn, batch):
        return backpropagate_elsewhere(self, loss_fn, batch)


class ThroughSuper(Augmented):
    def backpropagate(self, loss_fn, batch):
        return super().backpropagate(loss_fn, batch)


class ByName(Augmented):
    """Calls `accumulate` in a way that its code does not show."""

    def backpropagate(self, loss_fn, batch):
        return operator.methodcaller("accumulate", loss_fn, batch)(self.trainer)


class Unedited(Augmented):
    accumulate = 1

    def backpropagate(self, loss_fn, batch):
        self.manual_backward(loss := loss_fn(batch) / self.accumulate)
        return loss


class Mixed(Augmented):
    def backpropagate(self, loss_fn, batch):
        if loss_fn == self.critic_loss:
            return self.trainer.accumulate(loss_fn, batch)
        self.manual_backward(loss := loss_fn(self.moved(batch)))
        return loss

    def moved(self, batch):
        return self.trainer.strategy.batch_to_device(batch)


@pytest.mark.parametrize(
    ("module", "moves_whole_batch"),
    [
        (Augmented, False),
        (ThroughAFunction, False),
        (ThroughSuper, False),
        (ByName, True),
        (Unedited, True),
        (Mixed, False),
    ],
)
def test_the_batch_goes_through_the_transfer_hooks_once_and_whole_only_if_it_must(module, moves_whole_batch):
    trained = fitted(ours(max_micro_batch=7), module, LOADER)
    assert gap(trained, fitted(plain(), Augmented, LOADER)) < 1e-5 < gap(trained, fitted(plain(), Gan, LOADER))
    assert trained.has_moved_batch == moves_whole_batch


def test_a_backward_pass_on_a_batch_that_has_missed_the_transfer_hooks_is_refused():
    class Forgetful(Mixed):
        def moved(self, batch):
            return batch

    with pytest.raises(isobatch.UsageError, match=r"strategy\.batch_to_device\(batch\)"):
        fitted(ours(), Forgetful, LOADER)


def test_draws_outside_loss_fn_are_those_of_plain_lightning():
    class Noisy(Gan):
        def backpropagate(self, loss_fn, batch):
            return super().backpropagate(loss_fn, (batch[0] + torch.randn_like(batch[0]), batch[1]))

    assert gap(fitted(ours(max_micro_batch=7), Noisy, LOADER), fitted(plain(), Noisy, LOADER)) < 1e-5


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
