"""Tests how the outputs of micro-batches are merged into the whole batch's."""

import pytest
import torch

from isobatch.step.outputs import merge_outputs
from isobatch.step.runner import MicroBatchResult


def result(rows, output, targets=None):
    """Return the result of a micro-batch of those rows, in which each row is one target by default."""
    return MicroBatchResult(rows, targets or {"loss": len(rows)}, output, None, [], 0)


def test_rows_return_to_the_batchs_order():
    first = result([0, 2], {"ids": torch.tensor([10, 12]), "names": ["a", "c"]})
    second = result([1], {"ids": torch.tensor([11]), "names": ["b"]})
    merged = merge_outputs([first, second])
    assert merged["ids"].tolist() == [10, 11, 12]
    assert merged["names"] == ["a", "b", "c"]


def test_real_scalars_are_averaged_and_integers_are_summed():
    first = result([0, 1, 2], {"error": 1.0, "correct": 2})
    second = result([3], {"error": 5.0, "correct": 1})
    assert merge_outputs([first, second]) == {"error": 2.0, "correct": 3}


def test_each_term_of_a_loss_is_averaged_over_its_own_targets():
    first = result([0], {"words": 1.0, "tags": 1.0}, {"words": 1, "tags": 9})
    second = result([1], {"words": 3.0, "tags": 11.0}, {"words": 1, "tags": 1})
    assert merge_outputs([first, second]) == pytest.approx({"words": 2.0, "tags": 2.0})


def test_tensors_whose_padding_differs_come_back_as_a_list():
    merged = merge_outputs([result([0, 1], torch.ones(2, 5)), result([2], torch.ones(1, 3))])
    assert [tensor.shape for tensor in merged] == [(2, 5), (1, 3)]
