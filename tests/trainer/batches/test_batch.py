"""Tests finding and taking the rows of batches of any shape."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate
from transformers import BertTokenizer

from isobatch import UsageError
from isobatch.batches.batch import Batch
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


class Field(nn.Module):
    def __init__(self, tensor):
        super().__init__()
        self.register_buffer("tensor", tensor)


class ModuleBatch(nn.Module):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = Field(x), Field(y)


class SlottedBatch:
    __slots__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = SimpleNamespace(tensor=x), Field(y)


@pytest.mark.parametrize("batch_class", [ModuleBatch, SlottedBatch])
def test_rows_are_found_inside_any_object(batch_class):
    rows_seen = []

    class OfObjects(Classifier):
        def training_step(self, batch, batch_idx):
            rows_seen.append(len(batch.x.tensor))
            return super().training_step((batch.x.tensor, batch.y.tensor), batch_idx)

    loader = DataLoader(table(32), 32, collate_fn=lambda rows: batch_class(*default_collate(rows)))
    trainer = ours(max_micro_batch=8)
    trained = fitted(trainer, OfObjects, loader)
    assert (str(trainer.batch_plan), max(rows_seen)) == (
        "notional 32 = micro-batch 8 x 4 steps x 1 device, split by step",
        8,
    )
    assert gap(trained, fitted(plain(), OfObjects, loader)) < 1e-6


def test_taking_rows_leaves_the_object_as_it_was_and_one_that_refers_to_itself_is_not_opened():
    batch = ModuleBatch(torch.arange(4), torch.arange(4))
    assert take_rows(batch, [1, 3]).x.tensor.tolist() == [1, 3]
    assert batch.x.tensor.tolist() == [0, 1, 2, 3]
    looped = SimpleNamespace(x=torch.ones(4))
    looped.owner = looped
    with pytest.raises(UsageError, match="which is a SimpleNamespace"):
        Layout().count_rows(looped)


@pytest.mark.parametrize(
    ("batch", "loader_sizes", "rows"),
    [
        ((torch.ones(16, 3), torch.ones(37, 5)), [], 16),
        ({"boxes": torch.ones(37, 4), "classes": torch.ones(37), "images": torch.ones(16, 3)}, [16], 16),
        ({"patches": torch.ones(640, 9), "ids": torch.ones(16, 7), "mask": torch.ones(16, 7)}, [], 16),
        ({"input_ids": torch.ones(1, 6), "position_ids": torch.tensor([[0, 1, 0, 1, 2, 0]])}, [], 3),
    ],
)
def test_examples_are_counted_in_a_batch_whose_fields_differ_in_length(batch, loader_sizes, rows):
    layout = Layout()
    layout.observe(batch, loader_sizes, is_batch_first=False)
    assert len(Batch(batch, module=None, layout=layout)) == rows


def test_a_field_of_its_own_length_is_shared_until_that_length_changes():
    layout = Layout()
    first = Batch((torch.arange(8), torch.arange(3)), None, layout)
    assert [field.tolist() for field in first.take([4, 5])] == [[4, 5], [0, 1, 2]]
    by_chance = Batch((torch.arange(8), torch.arange(8)), None, layout)
    assert by_chance.why_unsplittable and by_chance.longest_shared_field is None


@pytest.mark.parametrize("first_shape", [(32, 31), (32, 32)])
def test_time_is_not_taken_for_rows_in_a_short_batch_that_is_as_long_as_a_full_one_is_large(first_shape):
    layout = Layout()
    for shape in (first_shape, (20, 32)):
        batch = (torch.ones(shape), torch.ones(shape))
        layout.observe(batch, [32, 20], is_batch_first=False)
        assert layout.count_rows(batch) == shape[0]
