"""Tests that the passes which are not part of training leave nothing in the module."""

from collections import defaultdict

from torch.utils.data import DataLoader

from support.modules import Logging
from support.training import fitted, ours, table


def test_what_a_step_collects_in_a_dict_holds_each_row_once():
    class Collecting(Logging):
        def on_fit_start(self):
            self.seen = defaultdict(list)

        def training_step(self, batch, batch_idx):
            self.seen["labels"] += batch[1].tolist()
            return super().training_step(batch, batch_idx)

    assert ours().probe(Collecting(), DataLoader(table(), 40)).micro_batch == 40
    module = fitted(ours(max_epochs=1), Collecting, DataLoader(table(), 40))
    assert module.seen["labels"] == table().tensors[1].tolist()
