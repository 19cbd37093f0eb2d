"""Tests that an unchanged module gets one result at any split, and that a user is told when it cannot."""

import itertools
from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import isobatch
from support.training import Classifier, Tagger, fitted, gap, ours, plain, sentences, table
from support.unchanged import KINDS, train

pytestmark = pytest.mark.filterwarnings("error::isobatch.SplitWarning")


@pytest.mark.parametrize("name", KINDS)
def test_a_split_batch_gives_the_whole_batchs_weights_and_logs(name):
    kind = KINDS[name]
    whole_weights, whole_logs, whole = train(name, ours, **kind.options)
    weights, logs, trainer = train(name, ours, max_micro_batch=5, **kind.options)
    assert (whole.batch_plan.mode, trainer.batch_plan.mode, trainer.split_invariant) == ("whole", kind.mode, True)
    assert gap(weights, whole_weights) < 2e-5
    torch.testing.assert_close(logs, whole_logs, rtol=1e-4, atol=1e-5)
    if not kind.is_random and not kind.options:
        plain_weights, plain_logs, _ = train(name, plain)
        assert gap(weights, plain_weights) < 2e-5
        torch.testing.assert_close(logs, plain_logs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["in-batch negatives", "BatchNorm", "a mean teacher", "NumPy's draws"])
def test_control_naming_the_step_mode_skips_the_check_and_changes_these_results(name):
    weights, _, trainer = train(name, ours, max_micro_batch=5, split="step")
    assert (trainer.batch_plan.mode, trainer.split_invariant) == ("step", None)
    assert gap(weights, train(name, ours)[0]) > 1e-3


@pytest.mark.parametrize("split", ["step", "layers", "offload", "never"])
@pytest.mark.parametrize("name", ["a sum over len", "attention dropout"])
def test_every_named_mode_is_exact_where_it_can_be(name, split):
    weights, _, trainer = train(name, ours, max_micro_batch=5, split=split)
    assert trainer.batch_plan.mode == split.replace("never", "whole")
    assert gap(weights, train(name, ours)[0]) < 2e-5


@pytest.mark.parametrize("name", ["class weights", "in-batch negatives", "attention dropout"])
def test_one_row_at_a_time_is_exact(name):
    assert gap(train(name, ours, max_micro_batch=1)[0], train(name, ours)[0]) < 2e-5


def test_counting_memory_changes_no_kind_of_draw():
    weights, _, trainer = train("every kind of draw", ours, max_micro_batch=5, memory_limit="1GiB")
    assert trainer.batch_plan.mode == "step" and gap(weights, train("every kind of draw", ours)[0]) < 2e-5


class Deep(Classifier):
    """Has activations that are much larger than its weights, and records the most rows that one layer saw."""

    def __init__(self, middle=nn.Tanh, mixes=True):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(6, 64), middle(), nn.Linear(64, 6)) for _ in range(4)]
        self.net = nn.Sequential(*blocks)
        self.mixes = mixes
        self.rows_seen = rows_seen = []
        blocks[1][0].register_forward_pre_hook(lambda layer, inputs: rows_seen.append(len(inputs[0])))

    def training_step(self, batch, batch_idx):
        z = self.net(batch[0])
        return functional.cross_entropy(z[:, :3], batch[1]) + (z.std(0).mean() if self.mixes else 0)


class HooksLater(Deep):
    def training_step(self, batch, batch_idx):
        if batch_idx != 4:
            return super().training_step(batch, batch_idx)
        kept = {}
        with self.net[0].register_forward_hook(lambda layer, inputs, output: kept.update(features=output)):
            return super().training_step(batch, batch_idx) + kept["features"].square().mean()


def test_a_hook_that_is_added_between_two_audits_sees_the_whole_batch():
    loader = DataLoader(table(96), 12)
    assert gap(fitted(ours(max_micro_batch=5), HooksLater, loader), fitted(plain(), HooksLater, loader)) < 2e-5


LARGE = DataLoader(table(1200), 600)
WITH_BATCH_NORM = partial(Deep, partial(nn.BatchNorm1d, 64), mixes=False)


def test_layers_stay_within_a_memory_limit_that_the_whole_batch_exceeds():
    with pytest.raises(isobatch.DoesNotFitError, match='split="never"'):
        fitted(ours(memory_limit="300KiB", split="never"), Deep, LARGE)
    trainer = ours(memory_limit="300KiB")
    module = fitted(trainer, Deep, LARGE)
    assert trainer.batch_plan.mode == "layers" and max(module.rows_seen) < 300
    assert gap(module, fitted(plain(), Deep, LARGE)) < 1e-5


def test_whole_batch_statistics_save_memory_by_recomputing_blocks():
    trainer = ours(memory_limit="900KiB")
    module = fitted(trainer, WITH_BATCH_NORM, LARGE)
    assert (trainer.batch_plan.mode, trainer.split_invariant) == ("layers", True)
    assert gap(module, fitted(plain(), WITH_BATCH_NORM, LARGE)) < 1e-4


def test_when_no_exact_mode_fits_it_is_refused_unless_that_is_allowed_and_groups_are_a_remedy():
    with pytest.raises(isobatch.DoesNotFitError, match=r"net\.0\.1.*batch_norm_group.*require_exact=False"):
        fitted(ours(memory_limit="250KiB"), WITH_BATCH_NORM, LARGE)

    trainer = ours(memory_limit="250KiB", require_exact=False)
    with pytest.warns(isobatch.SplitWarning, match=r"net\.0\.1.*batch_norm_group") as caught:
        fitted(trainer, WITH_BATCH_NORM, LARGE)
    assert [warning.category for warning in caught].count(isobatch.SplitWarning) == 1
    assert (trainer.batch_plan.mode, trainer.split_invariant) == ("step", False)

    grouped = ours(memory_limit="250KiB", batch_norm_group=20)
    module = fitted(grouped, WITH_BATCH_NORM, LARGE)
    assert grouped.split_invariant and gap(module, fitted(ours(batch_norm_group=20), WITH_BATCH_NORM, LARGE)) < 1e-4


class GhostBatchNorm(nn.BatchNorm1d):
    """Is the reference for groups: it normalises each run of eight rows, and averages their statistics."""

    def forward(self, x):
        groups = x.unflatten(0, (-1, 8))
        with torch.no_grad():
            self.running_mean.lerp_(groups.mean(1).mean(0), self.momentum)
            self.running_var.lerp_(groups.var(1).mean(0), self.momentum)
            self.num_batches_tracked += 1
        normalised = (groups - groups.mean(1, True)) / (groups.var(1, correction=0, keepdim=True) + self.eps).sqrt()
        return normalised.flatten(0, 1) * self.weight + self.bias


def test_groups_equal_batch_norm_written_out_for_each_group():
    loader = DataLoader(table(96), 32)
    expected = fitted(plain(), partial(Classifier, middle=partial(GhostBatchNorm, 32)), loader)
    make = partial(Classifier, middle=partial(nn.BatchNorm1d, 32))
    trainer = ours(max_micro_batch=20, batch_norm_group=8)
    assert gap(fitted(trainer, make, loader), expected) < 1e-5
    assert str(trainer.batch_plan) == "notional 32 = micro-batch 16 x 2 steps x 1 device, split by step"
    assert gap(fitted(ours(max_micro_batch=20), make, loader), expected) > 1e-2


def test_evaluation_runs_its_step_once_for_each_batch():
    calls = []

    class Evaluated(Tagger):
        def test_step(self, batch, batch_idx):
            calls.append(len(batch))
            self.log("loss", self.training_step(batch, batch_idx))

    module = Evaluated()
    expected = plain().test(module, sentences(23), verbose=False)
    for options in ({}, {"max_micro_batch": 4}, {"accumulation_steps": 3}):
        calls.clear()
        assert ours(**options).test(module, sentences(23), verbose=False)[0] == pytest.approx(expected[0])
        assert calls == [23, 23, 15]


def test_evaluation_whose_outputs_do_not_fit_is_weighted_by_its_tokens():
    class WideOutput(Tagger):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 500))

        def validation_step(self, batch, batch_idx):
            self.log("perplexity", self.training_step(batch, batch_idx).exp())

    module = WideOutput()
    trainer = ours(memory_limit="1MiB")
    expected = plain().validate(module, sentences(61), verbose=False)
    assert trainer.validate(module, sentences(61), verbose=False)[0] == pytest.approx(expected[0], rel=1e-5)
    assert not trainer.stats.split_dependent_logs


@pytest.mark.parametrize("options", [{}, {"max_micro_batch": 7}])
def test_no_check_or_audit_advances_an_iterator_or_minds_a_step_that_refuses_small_batches(options):
    class Particular(Classifier):
        def __init__(self, has_iterator):
            super().__init__()
            self.weights = itertools.count(1) if has_iterator else None

        def training_step(self, batch, batch_idx):
            assert len(batch[0]) >= 17
            return super().training_step(batch, batch_idx) / (next(self.weights) if self.weights else 1)

    for make in (partial(Particular, True), partial(Particular, False)):
        loader = DataLoader(table(), 40)
        assert gap(fitted(ours(**options), make, loader), fitted(plain(), make, loader)) < 1e-5


def test_the_check_works_at_a_loss_scale_that_overflows():
    fp16 = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**30))
    trainer = ours(max_micro_batch=20, plugins=[fp16], max_steps=1)
    fitted(trainer, Classifier, DataLoader(table(), 40))
    assert (trainer.batch_plan.mode, trainer.split_invariant) == ("step", True)


def test_layers_train_every_weight_under_autocast():
    whole, split = (
        train("in-batch negatives", ours, precision="bf16-mixed", max_micro_batch=most)[0] for most in (18, 5)
    )
    untrained = train("in-batch negatives", ours, max_steps=0)[0]
    assert gap(split, whole) < 0.1 * gap(untrained, whole)


def test_verify_passes_an_unchanged_module_and_names_what_a_named_mode_gets_wrong():
    loader = DataLoader(table(), 24)
    make = partial(Classifier, middle=partial(nn.BatchNorm1d, 32))
    result = ours().verify(make(), loader)
    assert (result.split_invariant, result.mode, result.splits) == (True, "layers", ([24], [12, 12]))
    result = ours(split="step").verify(make(), loader)
    assert (result.split_invariant, result.layer) == (False, "net.1")
    assert "BatchNorm" in result.cause and result.fix in str(result)


def test_a_module_of_pytorch_lightning_is_told_what_to_import():
    import pytorch_lightning

    with pytest.raises(isobatch.UsageError, match=r"import lightning\.pytorch as pl"):
        ours().fit(pytorch_lightning.LightningModule(), DataLoader(table(), 24))


@pytest.mark.parametrize("options", [{"split": "rows"}, {"randomness": True}, {"batch_norm_group": 1.5}])
def test_a_bad_option_is_named(options):
    with pytest.raises(isobatch.UsageError, match=f"{next(iter(options))} must be"):
        ours(**options)


class TwoDropouts(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 16), nn.Dropout(), nn.Linear(16, 16), nn.Dropout(), nn.Linear(16, 6))

    def forward(self, x):
        return self.net(x)


def compiled_in_place(network):
    network.compile(backend="aot_eager")
    return network


def with_compiled_forward(network):
    network.forward = torch.compile(network.forward, backend="aot_eager")
    return network


COMPILED = {
    "wrapped": lambda network: torch.compile(network, backend="aot_eager"),
    "torch's own class": lambda network: torch.compile(network.net, backend="aot_eager"),
    "in place": compiled_in_place,
    "forward": with_compiled_forward,
}


@pytest.mark.slow
@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize("how", COMPILED)
def test_a_compiled_network_with_dropout_gets_one_result_also_where_torch_stops_compiling(how, mixes):
    def train(seed=0, **limits):
        def make():
            module = Deep(nn.Dropout, mixes)
            module.net = COMPILED[how](TwoDropouts())
            torch.manual_seed(seed)
            return module

        torch.compiler.reset()
        return fitted(ours(**limits), make, DataLoader(table(40), 20))

    whole = train()
    assert gap(train(max_micro_batch=7), whole) < 1e-5
    assert gap(train(memory_limit="1GiB"), whole) < 1e-5
    with torch.compiler.set_stance("force_eager"):
        assert gap(train(max_micro_batch=7), whole) < 1e-5 < 1e-3 < gap(train(seed=1), whole)
