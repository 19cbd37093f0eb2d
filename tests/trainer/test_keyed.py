"""Tests keyed dropout, whose masks depend on the example and not on its micro-batch."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import isobatch
from support.training import Classifier, TrimmingTagger, fitted, gap, ours, plain, sentences, table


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


@pytest.mark.parametrize("how", ["by default", "keyed_dropout", "native"])
def test_dropout_depends_on_neither_split_nor_padding_unless_it_is_native(how):
    def module():
        return isobatch.keyed_dropout(ManyDropouts()) if how == "keyed_dropout" else ManyDropouts()

    loader = DataLoader(sentences(23).dataset, 23, shuffle=True, collate_fn=sentences(23).collate_fn)
    randomness = "keyed" if how == "by default" else "native"
    split, whole = (ours(max_micro_batch=most, randomness=randomness) for most in (50, 10_000))
    difference = gap(fitted(split, module, loader), fitted(whole, module, loader))
    assert difference > 1e-2 if how == "native" else difference < 1e-5
    assert (split.batch_plan.mode, split.split_invariant) == ("step", how != "native")


def test_native_randomness_on_a_whole_batch_is_plain_lightnings():
    make = partial(Classifier, middle=nn.Dropout)
    expected = fitted(plain(), make, DataLoader(table(), 40, shuffle=True))
    assert gap(fitted(ours(randomness="native"), make, DataLoader(table(), 40, shuffle=True)), expected) < 1e-6
    assert gap(fitted(ours(), make, DataLoader(table(), 40, shuffle=True)), expected) > 1e-2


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


def test_counting_memory_changes_no_draw():
    make = partial(Classifier, middle=nn.Dropout)
    loader = DataLoader(table(), 97)
    assert gap(fitted(ours(memory_limit=16_000), make, loader), fitted(ours(), make, loader)) < 1e-5
