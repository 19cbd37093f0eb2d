"""Tests the check that says whether, and why, a module's result depends on the split."""

import warnings
from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import isobatch
from support.modules import Logging
from support.training import Classifier, CountingTagger, Tagger, fitted, ours, sentences, table


def with_loss(loss):
    """Return a class of classifier whose loss is `loss(logits, labels)`."""

    class Custom(Classifier):
        def training_step(self, batch, batch_idx):
            return loss(self.net(batch[0]), batch[1])

    return Custom


CASES = {
    "BatchNorm": (partial(Classifier, middle=lambda: nn.BatchNorm1d(32)), "net.1 (BatchNorm1d)"),
    "dropout": (partial(Classifier, middle=nn.Dropout), "net.1 (Dropout)"),
    "mixes rows": (partial(Classifier, middle=lambda: nn.Softmax(dim=0)), "net.1 (Softmax)"),
    "in-batch negatives": (
        with_loss(lambda z, y: functional.cross_entropy(z @ z.roll(1, 1).T, torch.arange(len(y)))),
        None,
    ),
    "row positions": (with_loss(lambda z, y: functional.cross_entropy(z[: len(y) // 2], y[: len(y) // 2])), None),
    "a sum": (with_loss(partial(functional.cross_entropy, reduction="sum")), None),
    "random numbers": (with_loss(lambda z, y: functional.cross_entropy(z + torch.randn_like(z), y)), None),
    "count_targets": (Tagger, None),
}


@pytest.mark.parametrize("cause", CASES)
def test_verify_names_the_layer_and_the_cause(cause):
    module, layer = CASES[cause]
    result = ours().verify(module(), sentences(24) if module is Tagger else DataLoader(table(), 24))
    assert (result.split_invariant, result.layer) == (False, layer)
    assert cause in result.cause
    assert result.fix in str(result)


def test_keyed_dropout_hides_no_other_cause():
    module = CASES["row positions"][0](middle=nn.Dropout)
    assert "row positions" in ours().verify(isobatch.keyed_dropout(module), DataLoader(table(), 24)).cause


def test_training_checks_by_itself_and_warns_once():
    trainer = ours()
    with pytest.warns(isobatch.SplitWarning, match="BatchNorm") as caught:
        fitted(trainer, CASES["BatchNorm"][0], DataLoader(table(80), 40))
    assert [warning.category for warning in caught].count(isobatch.SplitWarning) == 1
    assert trainer.split_invariant is False


def test_an_invariant_module_passes_in_silence():
    trainer = ours(max_micro_batch=9)
    with warnings.catch_warnings():
        warnings.simplefilter("error", isobatch.SplitWarning)
        fitted(trainer, CountingTagger, sentences(23))
    assert trainer.split_invariant is True


def test_logged_values_that_are_no_means_are_named_once(caplog):
    class LogsNonMeans(Logging):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.log_dict({"perplexity": functional.cross_entropy(self.net(batch[0]), batch[1]).exp()})
            self.log("seen", float(len(batch[1])))
            return loss

    loader = DataLoader(table(), 40)
    assert ours().verify(Logging(), loader).logged == ()
    result = ours().verify(LogsNonMeans(), loader)
    assert (result.split_invariant, result.logged) == (True, ("perplexity", "seen"))
    fitted(ours(), LogsNonMeans, loader)
    assert caplog.text.count("logged as perplexity, seen depends") == 1


def test_the_split_check_works_at_a_loss_scale_that_overflows():
    fp16 = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**30))
    trainer = ours(max_micro_batch=20, plugins=[fp16], max_steps=1)
    fitted(trainer, Classifier, DataLoader(table(), 40))
    assert trainer.split_invariant is True
