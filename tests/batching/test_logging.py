from collections import defaultdict

import pytest
import torch
import torchmetrics
from torch.nn import functional
from torch.utils.data import DataLoader

from support.modules import Logging
from support.training import CountingTagger, fitted, ours, plain, sentences, table


def test_logged_values_are_the_whole_batches():
    loaders = DataLoader(table(), 40), DataLoader(table(53, seed=1), 31)
    trainer, reference = ours(max_micro_batch=7), plain()
    split, whole = fitted(trainer, Logging, *loaders), fitted(reference, Logging, *loaders)
    assert len(whole.history) == 6
    torch.testing.assert_close(split.history, whole.history)
    torch.testing.assert_close(trainer.callback_metrics, reference.callback_metrics)
    assert trainer.test(split, loaders[1], verbose=False)[0] == pytest.approx(
        reference.test(whole, loaders[1], verbose=False)[0]
    )
    assert trainer.batch_plan.accumulation_steps == 6


@pytest.mark.parametrize("batch_size", [lambda batch: None, len])
def test_a_validation_mean_is_over_all_targets(batch_size):
    class Validated(CountingTagger):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.training_step(batch, batch_idx), batch_size=batch_size(batch))

    module, loader = Validated(), sentences(61 if batch_size is len else 23)
    tokens = [(row[:-1], row[1:]) for row in loader.dataset]
    losses = [functional.cross_entropy(module.net(x), y, reduction="none").detach() for x, y in tokens]
    found = ours(max_micro_batch=4).validate(module, loader, verbose=False)[0]["val_loss"]
    assert found == pytest.approx(float(torch.cat(losses).mean()), rel=1e-6)
    assert found != pytest.approx(float(torch.stack([row.mean() for row in losses]).mean()), rel=1e-4)


def test_metrics_fed_losses_or_called_twice_are_the_whole_batches():
    class Regressing(Logging):
        def __init__(self):
            super().__init__()
            self.mean, self.error = torchmetrics.MeanMetric(), torchmetrics.MeanSquaredError()

        def training_step(self, batch, batch_idx):
            logits, y = self.net(batch[0]), batch[1]
            self.mean(loss := functional.cross_entropy(logits, y))
            self.log("mean", self.mean, on_epoch=True)
            self.log("first", self.error(logits[:, 0], y.float()))
            self.log("second", self.error(logits[:, 1], y.float()))
            return loss

    loader, reference = DataLoader(table(), 40), plain()
    whole = fitted(reference, Regressing, loader)
    for trainer in (ours(max_micro_batch=13), ours()):
        torch.testing.assert_close(fitted(trainer, Regressing, loader).history, whole.history)
        torch.testing.assert_close(trainer.callback_metrics, reference.callback_metrics)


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


def test_logged_values_that_are_no_means_are_named_once(caplog):
    class Careless(Logging):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.log_dict({"perplexity": functional.cross_entropy(self.net(batch[0]), batch[1]).exp()})
            self.log("seen", float(len(batch[1])))
            return loss

    loader = DataLoader(table(), 40)
    assert ours().verify(Logging(), loader).logged == ()
    verdict = ours().verify(Careless(), loader)
    assert (verdict.split_invariant, verdict.logged) == (True, ("perplexity", "seen"))
    fitted(ours(), Careless, loader)
    assert caplog.text.count("logged as perplexity, seen depends") == 1
