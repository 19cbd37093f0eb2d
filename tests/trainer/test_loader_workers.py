"""Tests that a wrapped loader's persistent workers end with the fit, as they do in plain Lightning."""

import multiprocessing

import pytest
from torch.utils.data import DataLoader, IterableDataset

from isobatch import ExactResume
from support.training import Classifier, fitted, gap, ours, plain, table


class Stream(IterableDataset):
    def __iter__(self):
        return iter(table(24))


@pytest.mark.parametrize("data", [table(24), Stream()], ids=["indices", "stream"])
@pytest.mark.parametrize(("resumable", "group"), [(True, 1), (True, 2), (False, 2)])
@pytest.mark.parametrize("was_read_before", [False, True])
def test_workers_end_with_the_fit_and_the_loader_can_be_read_again(data, resumable, group, was_read_before):
    expected = fitted(plain(), Classifier, DataLoader(data, 4 * group))
    loader = DataLoader(data, 4, num_workers=1, persistent_workers=True)
    other_processes = set(multiprocessing.active_children())
    if was_read_before:
        next(iter(loader))

    for _ in range(2):
        trainer = ours(accumulate_grad_batches=group, callbacks=[ExactResume(0)] if resumable else [])
        assert gap(fitted(trainer, Classifier, loader), expected) < 1e-6
        assert set(multiprocessing.active_children()) <= other_processes
