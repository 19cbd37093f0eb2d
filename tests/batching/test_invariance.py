"""Keyed dropout, and the check that says when and why a module depends on its split."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import isobatch
from isobatch import keyed
from support.training import Classifier, CountingTagger, Tagger, TrimmingTagger, fitted, gap, ours, sentences, table


def with_loss(loss):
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
    verdict = ours().verify(module(), sentences(24) if module is Tagger else DataLoader(table(), 24))
    assert (verdict.split_invariant, verdict.layer) == (False, layer)
    assert cause in verdict.cause
    assert verdict.fix in str(verdict)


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


class Attentive(TrimmingTagger):
    """Dropout as a module, as a function, in attention, and in a loop whose length depends on the padding."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)
        self.weighing = nn.MultiheadAttention(16, 2, dropout=0.2, batch_first=True)
        self.each_step = nn.Dropout(0.2)

    def training_step(self, batch, batch_idx):
        x, padding = self.net[0](batch[:, :-1]), batch[:, :-1] == 0
        x = torch.stack([self.each_step(step) for step in x.unbind(1)], 1)
        x = self.layer(functional.dropout(x, 0.2), src_key_padding_mask=batch[:, 1:] == 0)
        x = x + self.weighing(x, x, x, key_padding_mask=padding | (batch[:, 1:] == 0))[0]
        return functional.cross_entropy(self.net[3](x).transpose(1, 2), batch[:, 1:], ignore_index=0)


@pytest.mark.filterwarnings("ignore::isobatch.SplitWarning")
@pytest.mark.parametrize("is_keyed", [True, False])
def test_keyed_dropout_depends_on_neither_split_nor_padding(is_keyed):
    def module():
        return isobatch.keyed_dropout(Attentive()) if is_keyed else Attentive()

    loader = DataLoader(sentences(23).dataset, 23, shuffle=True, collate_fn=sentences(23).collate_fn)
    difference = gap(*(fitted(ours(max_micro_batch=most), module, loader) for most in (50, 10_000)))
    assert difference < 1e-5 if is_keyed else difference > 1e-2
    assert functional.dropout is keyed._plain_dropout


def test_keyed_masks_look_independent():
    keys = keyed.mix(7, torch.arange(64))
    mask = keyed.keep_mask(keys, torch.Size([64, 128, 256]), 0.3).float()
    assert float(mask.mean()) == pytest.approx(0.7, abs=2e-3)
    for axis in range(3):
        lines = mask.movedim(axis, 0).flatten(1)
        correlations = torch.corrcoef(lines).fill_diagonal_(0) * lines.size(1) ** 0.5  # in standard errors
        assert float(correlations.std()) == pytest.approx(1, abs=0.1)
        assert float(correlations.abs().max()) < 6


def test_keyed_dropout_keeps_the_mean_and_changes_with_each_call_and_update():
    class Recording(Classifier):
        def __init__(self):
            super().__init__()
            self.dropout, self.masks = nn.Dropout(0.25), []

        def training_step(self, batch, batch_idx):
            self.masks += [self.dropout(torch.ones(len(batch[0]), 500)) for _ in range(2)]
            return super().training_step(batch, batch_idx)

    masks = fitted(ours(), lambda: isobatch.keyed_dropout(Recording()), DataLoader(table(), 97)).masks
    assert [float(mask.mean()) for mask in masks] == pytest.approx([1] * 4, abs=0.02)
    assert len({tuple(mask[0].tolist()) for mask in masks}) == 4


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"attn_mask": torch.eye(5).flip(0).triu().bool()}, {"scale": 0.1}]
)
def test_written_out_attention_equals_the_kernel(options):
    query, key, value = torch.randn(3, 2, 4, 5, 8)
    with keyed.examples(torch.arange(2)):
        written_out = functional.scaled_dot_product_attention(query, key, value, dropout_p=1e-12, **options)
    torch.testing.assert_close(written_out, functional.scaled_dot_product_attention(query, key, value, **options))
