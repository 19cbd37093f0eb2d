"""Tests finding and taking the rows of batches of any shape."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import BertTokenizer

from isobatch import UsageError
from isobatch.batches.layout import Layout
from support.training import Classifier, fitted, gap, ours, plain, table


def take_rows(batch, rows, layout=None):
    """Return those rows of the batch. As in training, the layout first counts the rows."""
    layout = layout or Layout()
    layout.count_rows(batch)
    return layout.take(batch, rows)


def test_rows_stay_together_and_scalars_are_shared():
    batch = {"x": np.arange(4), "names": ("a", "b", "c", "d"), "ragged": [torch.ones(n) for n in range(1, 5)]}
    part = take_rows(batch | {"rate": 8000, "scale": torch.tensor(2.0), "none": None, "empty": []}, [1, 3])
    assert (part["x"].tolist(), part["names"], [len(row) for row in part["ragged"]]) == ([1, 3], ("b", "d"), [2, 4])
    assert (part["rate"], part["scale"], part["none"], part["empty"]) == (8000, 2.0, None, [])


def test_a_tokenizers_encoding_keeps_its_methods():
    tokenizer = BertTokenizer(vocab={word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b"])})
    batch = tokenizer(["a", "a b", "b b a"], padding=True, return_tensors="pt")
    part = take_rows(batch, [2])
    assert type(part) is type(batch)
    assert part.input_ids.tolist() == [[2, 5, 5, 4, 3]]
    assert part.word_ids(0) == [None, 0, 1, 2, None]
    assert len(batch.input_ids) == 3


def test_an_earlier_batch_resolves_an_ambiguous_short_one():
    def views(rows):
        return [[torch.zeros(rows, 3), torch.ones(rows, 3)], torch.arange(rows)]

    with pytest.raises(UsageError, match=r"batch\[0\] could be 2 examples"):
        take_rows(views(2), [0])
    layout = Layout()
    layout.count_rows(views(8))
    assert [view.shape for view in take_rows(views(2), [0], layout)[0]] == [(1, 3), (1, 3)]


@pytest.mark.parametrize(
    ("batch", "field"),
    [
        ({"x": torch.ones(8, 2), "class_weights": torch.ones(3)}, r"batch\['class_weights'\] has 3"),
        ({"x": torch.ones(8, 2), "names": ["a", "b", "c"]}, r"batch\['names'\] has 3"),
        ({"x": torch.ones(8, 2), "graph": object()}, r"batch\['graph'\], which is a object"),
        ({"a": [torch.ones(8, 2)] * 2, "b": [torch.ones(4, 2)] * 2}, r"batch\['a'\] could be"),
    ],
)
def test_an_ambiguous_batch_names_its_field(batch, field):
    with pytest.raises(UsageError, match=f"{field}.*split_batch"):
        Layout().count_rows(batch)


def test_split_batch_handles_what_the_default_cannot():
    class TimeFirst(Classifier):
        def split_batch(self, batch, rows):
            return batch[0][:, rows], batch[1][rows]

        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0].T, batch[1]), batch_idx)

    class Counted(TimeFirst):
        def example_sizes(self, batch):
            return [1] * len(batch[1])

    x, y = table(40).tensors
    loader = DataLoader([(x.T, y)], batch_size=None)
    assert gap(fitted(ours(max_micro_batch=7), Counted, loader), fitted(plain(), Counted, loader)) < 1e-5
    with pytest.raises(UsageError, match="add example_sizes"):
        fitted(ours(max_micro_batch=2), TimeFirst, loader)


def test_an_object_that_cannot_be_cut_counts_its_rows_and_is_split_by_layers():
    class Pair:
        def __init__(self, rows):
            self.fields = torch.utils.data.default_collate(rows)

    class OfPairs(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch.fields, batch_idx)

    loader = DataLoader(table(32), 32, collate_fn=Pair)
    trainer = ours(max_micro_batch=8)
    assert gap(fitted(trainer, OfPairs, loader), fitted(plain(), OfPairs, loader)) < 1e-6
    assert str(trainer.batch_plan) == "notional 32 = micro-batch 8 x 4 steps x 1 device, split by layers"
