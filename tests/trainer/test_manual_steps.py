"""Tests that an unedited step under manual optimisation runs once per batch, and gives the whole batch's update."""

import itertools
from functools import partial

import lightning
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import isobatch
from support import manual, unchanged
from support.training import Saving, fitted, gap, ours, plain, table

pytestmark = pytest.mark.filterwarnings("error::isobatch.SplitWarning", "ignore:Detected call of `lr_scheduler")

LOADER = DataLoader(table(60), 20)
LARGE = DataLoader(table(1200), 600)
LIMIT = 400_000
"""This is too little for a batch of `LARGE`."""


@pytest.mark.parametrize(
    "module",
    [
        manual.Manual,
        manual.WithPlainTorch,
        manual.WithClosure,
        manual.AddsUpBatches,
        manual.WithScaler,
        manual.LogsInForward,
        manual.LogsInAHook,
        manual.StepsInForward,
        manual.CopiesItsNetwork,
        manual.WithWrappedOptimizer,
        manual.Augmenting,
        manual.Wasserstein,
    ],
)
def test_whole_or_cut_it_gives_plain_lightnings_weights_and_logs(module):
    reference = plain()
    expected = fitted(reference, module, LOADER, LOADER)
    assert gap(expected.net, fitted(plain(), module, DataLoader(table(60), 7)).net) > 1e-2  # This is the control.
    for limit, steps in (({}, 1), ({"max_micro_batch": 7}, 3)):
        trainer = ours(**limit)
        assert gap(fitted(trainer, module, LOADER, LOADER), expected) < 1e-5
        torch.testing.assert_close(trainer.callback_metrics, reference.callback_metrics)
        assert (trainer.batch_plan.notional, trainer.batch_plan.accumulation_steps) == (20, steps)
        assert (trainer.global_step, trainer.split_invariant) == (reference.global_step, True)
        assert trainer.stats.units_seen == 120


class ManuallyOptimised(unchanged.Unchanged):
    def __init__(self, kind):
        super().__init__(kind)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()


def train_kind(kind, make_trainer, **arguments):
    lightning.seed_everything(0, verbose=False)
    module, trainer = ManuallyOptimised(kind), make_trainer(limit_val_batches=0, **arguments)
    trainer.fit(module, kind.loader())
    return module, dict(trainer.callback_metrics)


@pytest.mark.slow
@pytest.mark.parametrize("name", unchanged.KINDS)
def test_every_kind_of_module_gives_the_whole_batchs_weights_and_logs(name):
    kind = unchanged.KINDS[name]
    make_reference = partial(ours, **kind.options) if kind.is_random or kind.options else plain
    whole, whole_logs = train_kind(kind, make_reference)
    cut, logs = train_kind(kind, ours, max_micro_batch=5, **kind.options)
    assert gap(cut, whole) < 2e-5
    torch.testing.assert_close(logs, whole_logs, rtol=1e-4, atol=1e-5)


def test_batch_norm_in_groups_is_what_automatic_optimisation_gives():
    weights, _, _ = unchanged.train("BatchNorm in groups", ours, batch_norm_group=4, limit_val_batches=0)
    kind = unchanged.KINDS["BatchNorm in groups"]
    assert gap(train_kind(kind, ours, batch_norm_group=4, max_micro_batch=5)[0], weights) < 2e-5
    assert gap(train_kind(kind, ours)[0], weights) > 1e-2


@pytest.mark.parametrize(
    ("arguments", "mode"), [({"accumulation_steps": 4}, "layers"), ({"split": "offload"}, "offload")]
)
def test_the_split_can_be_chosen(arguments, mode):
    trainer = ours(**arguments)
    assert gap(fitted(trainer, manual.Manual, LOADER), fitted(plain(), manual.Manual, LOADER)) < 1e-5
    assert trainer.batch_plan.mode == mode
    assert trainer.batch_plan.accumulation_steps == arguments.get("accumulation_steps", 1)


@pytest.mark.parametrize(("module", "limit"), [(manual.Manual, LIMIT), (manual.Wasserstein, 3 * LIMIT)])
def test_it_stays_within_a_limit_that_the_whole_batch_exceeds(module, limit):
    with pytest.raises(isobatch.DoesNotFitError):
        fitted(ours(memory_limit=limit, split="never"), module, LARGE)
    trainer = ours(memory_limit=limit, max_epochs=1)
    assert gap(fitted(trainer, module, LARGE), fitted(plain(max_epochs=1), module, LARGE)) < 1e-5
    assert trainer.batch_plan.mode != "whole"


def test_the_limit_can_be_lowered_in_mid_run():
    modes = []

    class Lowering(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            modes.append(trainer.batch_plan.mode)
            trainer.memory_limit = LIMIT

    trained = fitted(ours(callbacks=[Lowering()], max_epochs=1), manual.Manual, LARGE)
    assert gap(trained, fitted(plain(max_epochs=1), manual.Manual, LARGE)) < 1e-5
    assert modes[0] == "whole" != modes[1]


def test_running_out_of_memory_in_the_steps_own_code_names_the_remedies():
    class ComparesAllPairs(manual.Manual):
        def loss(self, batch):
            logits = self.net(batch[0])
            return (logits @ logits.T).mean()

    with pytest.raises(isobatch.DoesNotFitError, match="outside its module calls"):
        fitted(ours(memory_limit=LIMIT), ComparesAllPairs, LARGE)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_under_mixed_precision_it_stays_near_full_precision(precision):
    module = manual.AddsUpBatches
    trained = fitted(ours(precision=precision, max_micro_batch=7), module, LOADER)
    reference, untrained = (fitted(plain(max_epochs=epochs), module, LOADER) for epochs in (2, 0))
    assert 0 < gap(trained.net, reference.net) < 0.05 * gap(untrained.net, reference.net)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{}, {"max_micro_batch": 7}, {"memory_limit": "1GiB"}])
def test_a_compiled_network_trains_as_a_plain_one(limit):
    def compiled():
        module = manual.Manual()
        module.net = torch.compile(module.net, backend="aot_eager")
        return module

    trained, expected = fitted(ours(**limit), compiled, LOADER), fitted(plain(), manual.Manual, LOADER)
    torch.testing.assert_close(list(trained.parameters()), list(expected.parameters()), rtol=0, atol=1e-5)


class Recording(manual.Noisy):
    def __init__(self):
        super().__init__()
        self.noises = []

    def noise(self, batch):
        self.noises.append(super().noise(batch))
        return self.noises[-1]


class Drawing(lightning.Callback):
    def on_train_batch_start(self, *arguments):
        torch.rand(3)


def test_the_steps_own_draws_follow_from_the_seed_and_the_position_alone():
    whole = fitted(ours(), Recording, LOADER)
    assert gap(fitted(ours(max_micro_batch=7, callbacks=[Drawing()]), Recording, LOADER), whole) < 1e-5
    assert not any(torch.equal(*pair) for pair in itertools.combinations(whole.noises, 2))
    assert not torch.equal(fitted(ours(), Recording, LOADER, seed=1).noises[0], whole.noises[0])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_the_steps_own_checkpoint_draws_the_same_again(use_reentrant):
    class Masking(manual.Manual):
        def logits(self, x):
            return functional.dropout(self.net(x + torch.rand_like(x)))

        def loss(self, batch):
            x = (batch[0] + torch.rand_like(batch[0])).requires_grad_()
            return functional.cross_entropy(self.logits(x), batch[1])

    class Checkpointing(Masking):
        def logits(self, x):
            return checkpoint(super().logits, x, use_reentrant=use_reentrant)

    assert gap(fitted(ours(max_micro_batch=7), Checkpointing, LOADER), fitted(ours(), Masking, LOADER)) < 1e-5


def test_with_native_randomness_a_whole_batch_draws_as_in_plain_lightning():
    expected = fitted(plain(), manual.Noisy, LOADER)
    assert gap(fitted(ours(randomness="native"), manual.Noisy, LOADER), expected) == 0
    assert gap(fitted(ours(), manual.Noisy, LOADER), expected) > 1e-3


@pytest.mark.parametrize("module", [manual.Noisy, partial(manual.WithScaler, nn.Dropout), manual.AddsUpBatches])
def test_it_resumes_exactly_at_another_split(tmp_path, module):
    loader = DataLoader(table(60), 20, shuffle=True)
    saving, file = isobatch.ExactResume(0), tmp_path / "saved.ckpt"
    whole = fitted(ours(callbacks=[saving, Saving(saving, file)]), module, loader)
    resuming = isobatch.ExactResume(checkpoint=file)
    trainer = ours(callbacks=[resuming], max_micro_batch=7)
    resumed = fitted(trainer, module, loader, seed=1)
    assert gap(resumed, whole) < 1e-5
    assert (saving.unsaved, resuming.inexact_because, trainer.stats.units_seen) == ([], [], 120)
    if hasattr(whole, "scaler"):
        assert resumed.scaler.state_dict() == whole.scaler.state_dict() != module().scaler.state_dict()


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, share):
        ctx.share = share
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - ctx.share * gradient.mean(0), None


class MixesGradients(nn.Module):
    share = 0.0

    def forward(self, x):
        return Centred.apply(x, self.share)


class Drifting(manual.Wasserstein):
    """Its generator mixes the rows' gradients from its fourth batch on, which only an audit shows."""

    def __init__(self):
        super().__init__()
        self.net[1].append(MixesGradients())

    def on_train_batch_start(self, batch, batch_idx):
        self.net[1][-1].share = float(self.steps >= 3)


def test_a_late_audit_says_how_far_to_go_back_also_after_a_resume_without_a_cut(tmp_path):
    saving, file = isobatch.ExactResume(0), tmp_path / "saved.ckpt"
    trainer = ours(max_micro_batch=10, callbacks=[saving, Saving(saving, file)], max_epochs=5)
    trainer.enable_rollback()
    with pytest.raises(isobatch.LateAuditError) as failure:
        fitted(trainer, Drifting, LOADER)
    audited_updates = failure.value.audited_updates
    assert 0 < audited_updates <= 6  # The first three batches have stepped two optimizers each.

    resumed = ours(callbacks=[isobatch.ExactResume(checkpoint=file)])
    resumed.enable_rollback()
    with pytest.raises(isobatch.LateAuditError) as failure:
        fitted(resumed, Drifting, LOADER)
    assert (failure.value.audited_updates, resumed.global_step) == (audited_updates, 8)

    again = ours(max_micro_batch=10)
    again.enable_rollback(failure.value.failed_modes)
    assert gap(fitted(again, Drifting, LOADER), fitted(plain(), Drifting, LOADER)) < 1e-5
    assert again.stats.audited_updates == 12


class CountsRows(nn.Module):
    share = 0.0

    def forward(self, x):
        return x * (1 + 0.02 * len(x) * self.share)


class DriftingInForward(Drifting):
    """A check would keep its generator's layer whole from the fourth batch on, but the first run has made its check."""

    def __init__(self):
        super().__init__()
        self.net[1][-1] = CountsRows()


def test_a_resumed_run_notices_that_a_layer_should_not_have_been_cut(tmp_path):
    saving, file = isobatch.ExactResume(0), tmp_path / "saved.ckpt"
    fitted(ours(max_micro_batch=10, callbacks=[saving, Saving(saving, file)], max_steps=10), DriftingInForward, LOADER)

    resumed = ours(callbacks=[isobatch.ExactResume(checkpoint=file)])
    resumed.enable_rollback()
    with pytest.raises(isobatch.LateAuditError, match="before the resume"):
        fitted(resumed, DriftingInForward, LOADER)


def test_the_monitor_gets_the_plan_and_the_statistics():
    stats, plans = [], []
    monitor = isobatch.StatsMonitor(stats.append, lambda text, fields: plans.append(fields))
    trainer = ours(max_micro_batch=7, callbacks=[monitor], max_steps=1)
    module = fitted(trainer, manual.WithPlainTorch, DataLoader(table(20), 20))
    norm = torch.cat([parameter.grad.flatten() for parameter in module.parameters()]).norm()
    assert trainer.stats.gradient_norm == pytest.approx(float(norm))
    assert (stats[0]["trainer/data_seen"], stats[0]["trainer/micro_batches"]) == (20, 3)
    assert (plans[0]["micro_batch"], plans[0]["split_invariant"]) == (7, True)


@pytest.mark.parametrize("method", ["probe", "verify"])
def test_a_dry_run_is_refused_before_anything_is_stepped(method):
    module = manual.Manual()
    with pytest.raises(isobatch.UsageError, match="cannot be run without training"):
        getattr(ours(), method)(module, LOADER)
    assert module.steps == 0
