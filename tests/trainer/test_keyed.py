"""Tests keyed dropout, whose masks depend on the example and not on its micro-batch."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import isobatch
from isobatch import keyed
from support.training import Classifier, TrimmingTagger, fitted, gap, ours, sentences, table


class ManyDropouts(TrimmingTagger):
    """Uses dropout as a module, as a function, in attention, and in a loop whose length depends on the padding."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)
        self.weighing = nn.MultiheadAttention(16, 2, dropout=0.2, batch_first=True)
        self.each_step = nn.Dropout(0.2)

    def training_step(self, batch, batch_idx):
        x = self.net[0](batch[:, :-1])
        padding = batch[:, :-1] == 0
        x = torch.stack([self.each_step(step) for step in x.unbind(1)], 1)
        x = self.layer(functional.dropout(x, 0.2), src_key_padding_mask=batch[:, 1:] == 0)
        x = x + self.weighing(x, x, x, key_padding_mask=padding | (batch[:, 1:] == 0))[0]
        return functional.cross_entropy(self.net[3](x).transpose(1, 2), batch[:, 1:], ignore_index=0)


@pytest.mark.filterwarnings("ignore::isobatch.SplitWarning")
@pytest.mark.parametrize("is_keyed", [True, False])
def test_keyed_dropout_depends_on_neither_split_nor_padding(is_keyed):
    def module():
        return isobatch.keyed_dropout(ManyDropouts()) if is_keyed else ManyDropouts()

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
            self.dropout = nn.Dropout(0.25)
            self.masks = []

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
