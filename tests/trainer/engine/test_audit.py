"""Tests when a cut batch is computed a second way, and what happens when the two differ."""

from collections import Counter
from functools import partial
from itertools import pairwise

import lightning
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import isobatch
from isobatch.engine.comparison import Comparison, Outcome
from support.composed import FusedLoss
from support.training import Classifier, fitted, gap, ours, plain, table

pytestmark = pytest.mark.filterwarnings("error::isobatch.SplitWarning")
LOADER = DataLoader(table(48), 24)


def recording(passes, base=Classifier):
    """Return a module class that adds (update, rows) to `passes` for each call of its step."""

    class Recording(base):
        def training_step(self, batch, batch_idx):
            passes.append((self.global_step, len(batch[0])))
            return super().training_step(batch, batch_idx)

    return Recording


def audited_updates(passes):
    rows = Counter()
    for update, row_count in passes:
        rows[update] += row_count
    return [update for update, total in rows.items() if total > 24]


@pytest.mark.parametrize("options", [{}, {"memory_limit": "1GiB"}, {"max_micro_batch": 24}])
def test_a_batch_that_fits_runs_once(options):
    passes = []
    fitted(ours(**options), recording(passes), LOADER)
    assert passes == [(update, 24) for update in range(4)]


def test_audits_grow_rarer_down_to_one_in_a_hundred_and_keep_to_the_micro_batch():
    passes = []
    trainer = ours(max_micro_batch=12, max_epochs=-1, max_steps=330)
    fitted(trainer, recording(passes), LOADER)
    *scheduled, last = audited_updates(passes)
    gaps = [later - earlier for earlier, later in pairwise(scheduled)]
    assert (scheduled[0], gaps, last) == (0, [1, 10, 100, 100, 100], 329)
    assert (max(rows for _, rows in passes), trainer.stats.audited_updates) == (12, 330)


def test_a_new_plan_is_audited():
    def lower_limit(trainer, *rest):
        trainer.memory_limit = 6000 if trainer.global_step >= 7 else None

    passes = []
    callback = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=lower_limit)
    fitted(ours(max_micro_batch=12, max_epochs=6, callbacks=[callback]), recording(passes), LOADER)
    assert audited_updates(passes) == [0, 1, 7, 8]


class Branching(Classifier):
    """Has a term that only the whole batch gets, which no comparison of two cuts can show."""

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (2 if len(batch[0]) > 20 else 1)


@pytest.mark.parametrize("options", [{"accumulation_steps": 3}, {"memory_limit": 60_000}])
def test_the_second_way_is_the_whole_batch_where_that_can_be_had(options):
    def deep():
        module = Branching(width=64)
        module.net = nn.Sequential(module.net[0], *(nn.Tanh() for _ in range(12)), module.net[2])
        return module

    trainer = ours(**options)
    assert gap(fitted(trainer, deep, LOADER), fitted(plain(), deep, LOADER)) < 1e-6
    assert trainer.batch_plan.mode == "layers"
    assert gap(fitted(ours(split="step", **options), deep, LOADER), fitted(plain(), deep, LOADER)) > 1e-3


class OutOfSight(Classifier):
    """From `start` on, it scales one weight's gradient by the size of the pass, in a way that no guard sees."""

    def __init__(self, start=0, strength=0.1):
        super().__init__()
        self.start, self.strength = start, strength
        self.gain = nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        factor = 1 + self.strength * len(batch[0]) * (self.global_step >= self.start)
        gain = self.gain.detach() + factor * (self.gain - self.gain.detach())
        return functional.cross_entropy(self.net(batch[0]) * gain, batch[1])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed", "bf16-true"])
@pytest.mark.parametrize(("strength", "mode"), [(0, "step"), (0.002, "layers")])
def test_16_bit_rounding_neither_hides_nor_fakes_a_difference_in_one_tensor(precision, strength, mode):
    trainer = ours(max_micro_batch=12, precision=precision, max_steps=1)
    module = fitted(trainer, partial(OutOfSight, strength=strength), LOADER)
    assert (trainer.batch_plan.mode, trainer.split_invariant) == (mode, True)
    assert module.gain.dtype == (torch.bfloat16 if precision == "bf16-true" else torch.float32)


def test_a_failure_after_unaudited_updates_is_refused_and_its_remedy_is_exact():
    make = partial(OutOfSight, start=7)
    message = 'Update 12 failed its audit, and those from 3 on had none.*gain.*split="layers"'
    with pytest.raises(isobatch.LateAuditError, match=message):
        fitted(ours(max_micro_batch=12, max_epochs=7), make, LOADER)
    expected = fitted(plain(max_epochs=7), make, LOADER)
    assert gap(fitted(ours(max_micro_batch=12, max_epochs=7, split="layers"), make, LOADER), expected) < 1e-6


def test_where_inexact_results_are_allowed_the_next_mode_runs_a_failed_update_and_the_run_is_marked():
    trainer = ours(max_micro_batch=12, max_epochs=7, require_exact=False)
    with pytest.warns(isobatch.SplitWarning, match="Update 12 failed its audit, and those from 3 on had none.*gain"):
        module = fitted(trainer, partial(OutOfSight, start=11), LOADER)
    assert (trainer.batch_plan.mode, trainer.split_invariant) == ("layers", False)
    assert gap(module, fitted(plain(max_epochs=7), partial(OutOfSight, start=11), LOADER)) < 1e-6


@pytest.mark.parametrize("rows", [49, 54])
def test_the_end_of_a_run_is_audited_also_if_its_last_batch_is_not_cut(rows):
    trainer = ours(max_micro_batch=12, max_epochs=4)
    with pytest.raises(isobatch.LateAuditError, match="failed its audit"):
        fitted(trainer, partial(OutOfSight, start=5), DataLoader(table(rows), 24))


class DriftingValidation(Classifier):
    """From update 8 on, a layer's output in validation depends on how many rows it gets, which no guard sees."""

    class Drift(nn.Module):
        strength = 0

        def forward(self, x):
            return x if self.training else x * (1 + self.strength * len(x))

    def __init__(self):
        super().__init__(middle=self.Drift)

    def on_validation_start(self):
        self.net[1].strength = 0.1 if self.global_step >= 8 else 0

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


def test_a_validation_that_fails_after_unaudited_ones_is_refused_and_rules_its_mode_out_only_there():
    def validated(trainer):
        fitted(trainer, DriftingValidation, LOADER, LOADER)
        return float(trainer.callback_metrics["val_loss"])

    with pytest.raises(isobatch.LateAuditError, match="A batch of an evaluation failed its audit") as failure:
        validated(ours(max_micro_batch=12, max_epochs=8))
    assert (failure.value.audited_updates, failure.value.failed_modes) == (0, ("layers in evaluation",))

    expected = validated(plain(max_epochs=8))
    assert validated(ours(max_micro_batch=12, max_epochs=8, split="step")) != pytest.approx(expected, rel=1e-2)
    trainer = ours(max_micro_batch=12, max_epochs=8)
    trainer.enable_rollback(["layers in evaluation", "step in evaluation"])
    assert validated(trainer) == pytest.approx(expected, rel=1e-6)
    assert (trainer.batch_plan.mode, trainer.split_invariant) == ("step", True)


def test_a_layer_that_comes_to_differ_in_validation_fails_although_the_audited_batchs_accuracy_agrees():
    class Accuracy(DriftingValidation):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(6, 3), self.Drift())

        def validation_step(self, batch, batch_idx):
            self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    with pytest.raises(isobatch.LateAuditError, match="the output of net differs"):
        fitted(ours(max_micro_batch=12, max_epochs=8), Accuracy, LOADER, LOADER)
    trainer = ours(max_micro_batch=12, max_epochs=8, require_exact=False)
    with pytest.warns(isobatch.SplitWarning, match="the output of net differs"):
        fitted(trainer, Accuracy, LOADER, LOADER)
    assert set(trainer.stats.split_dependent_logs) == {"accuracy"}


class FlippedByRounding(DriftingValidation.Drift):
    """Stands for a choice, such as an argmax, that rounding makes otherwise in a part of another size."""

    def forward(self, x):
        epsilon = torch.finfo(x.dtype).eps
        return x * (1 + self.strength * (len(x) == 8 and epsilon > 1e-10))


class Quantising(DriftingValidation.Drift):
    """Mixes rows in a branch, which the guard sees."""

    def forward(self, x):
        return x / x.abs().max() if self.strength and not self.training else x


@pytest.mark.parametrize("layer", [FlippedByRounding, Quantising])
def test_neither_rounding_nor_a_branch_that_starts_in_an_audited_validation_puts_earlier_ones_in_doubt(layer):
    class StartingInAudit(DriftingValidation):
        Drift = layer

        def on_validation_start(self):
            self.net[1].strength = 0.1 if self.current_epoch else 0

        def on_validation_end(self):
            self.net[1].strength = 0

    validation = DataLoader(table(11 * 24), 24)  # The twelfth batch is audited.
    trainer, reference = ours(max_micro_batch=12, num_sanity_val_steps=0), plain(num_sanity_val_steps=0)
    for each in (trainer, reference):
        fitted(each, StartingInAudit, LOADER, validation)
    assert float(trainer.callback_metrics["val_loss"]) == pytest.approx(float(reference.callback_metrics["val_loss"]))
    assert trainer.split_invariant


@pytest.mark.parametrize("cast", ["input", "output"])
def test_a_model_that_casts_to_float32_may_converge_until_its_gradient_is_rounding(cast):
    class Regression(Classifier):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(6, 1)

        def training_step(self, batch, batch_idx):
            x, target = batch[0], batch[0].sum(1, keepdim=True) + 1
            if cast == "input":
                return functional.mse_loss(self.net(x.float()), target)
            return functional.mse_loss(self.net(x).to(torch.float32), target.float())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.2)

    trainer = ours(max_micro_batch=12, max_epochs=40)
    assert gap(fitted(trainer, Regression, LOADER), fitted(plain(max_epochs=40), Regression, LOADER)) < 1e-5
    assert (trainer.batch_plan.mode, trainer.split_invariant) == ("step", True)


def test_a_branch_that_only_the_audits_64_bits_take_does_not_excuse_a_failure():
    class Casting(OutOfSight):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss if loss.dtype == torch.float32 else loss.float()

    with pytest.raises(isobatch.LateAuditError, match="Update 12 failed"):
        fitted(ours(max_micro_batch=12, max_epochs=7), partial(Casting, start=5), LOADER)


def test_a_run_that_can_go_back_does_so_even_if_something_new_may_explain_the_failure():
    class Logging(OutOfSight):
        def training_step(self, batch, batch_idx):
            if self.global_step >= 8:
                self.log("norm", self.gain.norm())
            return super().training_step(batch, batch_idx)

    trainer = ours(max_micro_batch=12, max_epochs=9)
    trainer.enable_rollback()
    with pytest.raises(isobatch.LateAuditError, match="Update 9 failed"):
        fitted(trainer, partial(Logging, start=5), LOADER)


@pytest.mark.parametrize("term", ["another denominator", "backward hook"])
def test_a_term_that_starts_between_audits_and_passes_the_check_fails_its_audit_before_it_is_applied(term):
    class LaterTerm(Classifier):
        def count_targets(self, batch):
            return len(batch[1])

        def training_step(self, batch, batch_idx):
            logits = self.net(batch[0])
            loss = functional.cross_entropy(logits, batch[1])
            if self.global_step < 5:
                return loss
            if term == "another denominator":
                return loss + functional.cross_entropy(logits, batch[1], ignore_index=0)
            logits.register_hook(lambda gradient: 0.05 * gradient / gradient.norm())
            return loss

    trainer = ours(max_micro_batch=12, max_epochs=4)
    expected = fitted(plain(max_epochs=4), LaterTerm, LOADER)
    assert gap(fitted(trainer, LaterTerm, LOADER), expected) < 1e-6
    assert (trainer.batch_plan.mode, trainer.split_invariant) == ("layers", True)
    assert gap(fitted(ours(max_micro_batch=12, max_epochs=4, split="step"), LaterTerm, LOADER), expected) > 1e-4


class LaterCall(Classifier):
    """From the third epoch on, it logs another mean under the same name, with a function that it has called before."""

    def count_targets(self, batch):
        return len(batch[1])

    def validation_step(self, batch, batch_idx):
        if self.current_epoch < 2:
            self.log("late", functional.cross_entropy(self.net(batch[0]), batch[1]))
        else:
            self.log("late", functional.cross_entropy(self.net(batch[0]), batch[1], ignore_index=0))


class LaterName(LaterCall):
    """From the third epoch on, the same line also logs another mean under a new name."""

    def validation_step(self, batch, batch_idx):
        ignored_by_name = {"early": -100} if self.current_epoch < 2 else {"early": -100, "late": 0}
        for name, ignored in ignored_by_name.items():
            self.log(name, functional.cross_entropy(self.net(batch[0]), batch[1], ignore_index=ignored))


@pytest.mark.parametrize("module", [LaterCall, LaterName])
def test_the_guard_sees_a_known_function_in_a_new_place_and_a_new_logged_name(module):
    def late_metric(trainer):
        fitted(trainer, module, LOADER, LOADER)
        return float(trainer.callback_metrics["late"])

    expected = late_metric(plain(max_epochs=3))
    assert late_metric(ours(max_micro_batch=12, max_epochs=3)) == pytest.approx(expected, rel=1e-6)
    assert late_metric(ours(max_micro_batch=12, max_epochs=3, split="step")) != pytest.approx(expected, rel=1e-4)


def test_a_run_that_is_taken_back_after_a_late_failure_ends_as_the_whole_batchs(tmp_path):
    def run(failed_modes=(), checkpoint=None, **options):
        resume = isobatch.ExactResume(seed=0, checkpoint=checkpoint)

        def save(trainer, *rest):
            resume.save(trainer, tmp_path / f"{trainer.global_step}.ckpt")

        saver = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_start=save)
        trainer = ours(max_epochs=8, callbacks=[resume, saver], **options)
        trainer.enable_rollback(failed_modes)
        return fitted(trainer, partial(OutOfSight, start=7), LOADER)

    expected = run()
    with pytest.raises(isobatch.LateAuditError) as first:
        run(max_micro_batch=12)
    with pytest.raises(isobatch.LateAuditError) as resumed:
        run(checkpoint=tmp_path / "9.ckpt", max_micro_batch=12)
    with pytest.raises(isobatch.LateAuditError) as resumed_whole:
        run(checkpoint=tmp_path / "9.ckpt")
    for failure in (first.value, resumed.value, resumed_whole.value):
        assert (failure.audited_updates, failure.failed_modes) == (2, ("step",))
    assert gap(run(checkpoint=tmp_path / "3.ckpt"), expected) < 1e-6
    assert gap(run(("step",), tmp_path / "2.ckpt", max_micro_batch=12), expected) < 1e-6


def test_a_layer_that_starts_to_log_between_audits_sees_the_whole_batch():
    class Logging(Classifier):
        def __init__(self):
            super().__init__()
            self.net.register_forward_hook(self.log_rows)

        def log_rows(self, layer, inputs, output):
            if self.global_step == 5:
                self.log("rows", float(len(output)), on_step=False, on_epoch=True, reduce_fx="max")

    trainer = ours(max_micro_batch=12, split="layers", max_epochs=3)
    assert gap(fitted(trainer, Logging, LOADER), fitted(plain(max_epochs=3), Logging, LOADER)) < 1e-6
    assert float(trainer.callback_metrics["rows"]) == 24


def test_layers_that_fail_their_audit_give_way_to_offload():
    class Crowded(nn.Module):
        def forward(self, x):
            return x.tanh() * (2 if len(x) > 20 else 1)

    make = partial(Classifier, middle=Crowded)
    trainer = ours(accumulation_steps=3)
    assert gap(fitted(trainer, make, LOADER), fitted(plain(), make, LOADER)) < 1e-6
    assert (trainer.batch_plan.mode, trainer.split_invariant) == ("offload", True)
    with pytest.raises(isobatch.InexactSplitError, match='Leave out split="layers"'):
        fitted(ours(accumulation_steps=3, split="layers"), make, LOADER)


def test_a_fused_mean_over_tokens_is_cut_by_step_also_if_padding_first_comes_between_audits():
    class Fused(Classifier):
        def training_step(self, batch, batch_idx):
            return FusedLoss.apply(self.net(batch["x"]), batch["labels"] != -100)

    generator = torch.Generator().manual_seed(0)
    batches = []
    for padding in (0, 0, 0, 0, 0, 0, 0.5, 0.5, 0):
        labels = torch.where(torch.rand(12, 5, generator=generator) < padding, -100, 1)
        batches.append({"x": torch.randn(12, 5, 6, generator=generator), "labels": labels})
    loader = DataLoader(batches, None)
    trainer = ours(max_micro_batch=4, max_epochs=1)
    assert gap(fitted(trainer, Fused, loader), fitted(plain(max_epochs=1), Fused, loader)) < 1e-6
    assert (trainer.batch_plan.mode, trainer.split_invariant) == ("step", True)


def test_a_small_tensor_that_is_wrong_shows_although_the_norm_hides_it_and_one_that_is_truly_zero_does_not():
    def outcome(small):
        return Outcome({("gradient", "large"): torch.ones(100), ("gradient", "small"): torch.tensor([small])})

    wrong = Comparison.of(outcome(1e-4), outcome(2e-4))
    assert wrong.gradient_error < 2e-5 and wrong.differing(2e-4) == [("gradient", "small")]
    assert Comparison.of(outcome(1e-7), outcome(-1e-7)).differing(2e-4) == []
    assert Comparison.of(outcome(1), outcome(torch.nan)).differing(2e-4)[0] == ("gradient", "small")
