"""Checks each private name that isobatch uses with Lightning, so that a failure says which one broke."""

import copy
import signal

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler

from isobatch import _compat
from isobatch.adapters.lightning import _compat as pl_compat
from support.training import Classifier, fitted, gap, plain, table


def at_each_batch(hook, function, module=Classifier, loader=None, **arguments):
    """Train for two epochs of two batches, and return what `function(trainer)` gave at each call of the hook."""
    results = []
    callback = lightning.pytorch.callbacks.LambdaCallback(
        **{hook: lambda trainer, *_: results.append(function(trainer))}
    )
    fitted(plain(callbacks=[callback], **arguments), module, loader or DataLoader(table(8), 4))
    return results


class Summing(Classifier):
    def training_step(self, batch, batch_idx):
        for reduction in ("mean", "sum", "max"):
            self.log(reduction, 1.0 + batch_idx, on_step=False, on_epoch=True, reduce_fx=reduction, batch_size=4)
        return super().training_step(batch, batch_idx)


@pytest.fixture(scope="module")
def checkpoint():
    """Return a checkpoint from the start of the second epoch's second batch."""
    return at_each_batch("on_train_batch_start", lambda trainer: copy.deepcopy(pl_compat.dump_checkpoint(trainer)))[3]


def test_epoch_length():
    loaders = [DataLoader(table(8), 4), DataLoader(table(20), 4)]
    for mode, limit, expected in (("min_size", None, 2), ("max_size_cycle", None, 5), ("max_size_cycle", 3, 3)):
        trainer = plain(limit_train_batches=limit, max_epochs=1)
        trainer.fit(OfTheFirstLoader(), CombinedLoader(loaders, mode))
        assert pl_compat.epoch_length(trainer) == trainer.global_step == expected


class OfTheFirstLoader(Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch[0], batch_idx)


def test_has_started_an_epoch():
    assert at_each_batch("on_train_epoch_start", lambda each: pl_compat.has_started_an_epoch(each)) == [False, True]


def test_will_begin_pass():
    assert at_each_batch("on_train_epoch_start", lambda each: pl_compat.will_begin_pass(each)) == [False, True]


def test_accumulation_before_averaging():
    seen = []
    note = lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_start=lambda trainer, *_: seen.append(pl_compat.accumulation_before_averaging(trainer))
    )
    averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=1)
    trainer = plain(callbacks=[averaging, note], accumulate_grad_batches=2)
    fitted(trainer, lambda: Classifier(middle=lambda: torch.nn.BatchNorm1d(32)), DataLoader(table(8), 4))
    assert seen == [None] * 4 + [2] * 2


def test_attached_trainer():
    module, trainer = Classifier(), plain()
    assert pl_compat.attached_trainer(module) is None
    module.trainer = trainer
    assert pl_compat.attached_trainer(module) is trainer


def test_clear_current_hook():
    class Failing(Classifier):
        def training_step(self, batch, batch_idx):
            raise ZeroDivisionError

    module = Failing()
    with pytest.raises(ZeroDivisionError):
        plain().fit(module, DataLoader(table(8), 4))
    assert module._current_fx_name == "training_step"
    pl_compat.clear_current_hook(module)
    assert module._current_fx_name is None


def test_run_before_batch_transfer():
    class Doubling(Classifier):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return 2 * batch

    assert pl_compat.run_before_batch_transfer(Doubling(), 3) == 6


def test_is_overridden():
    assert [pl_compat.is_overridden(hook, Classifier()) for hook in ("training_step", "test_step")] == [
        True,
        False,
    ]


def test_takes_batch_idx():
    class Steps:
        def named_otherwise(self, batch, index): ...
        def without(self, batch): ...

    assert [pl_compat.takes_batch_idx(step) for step in (Steps().named_otherwise, Steps().without)] == [
        True,
        False,
    ]


def test_takes_dataloader_iter():
    class Steps:
        def named(self, dataloader_iter): ...
        def any_arguments(self, *args): ...

    assert [pl_compat.takes_dataloader_iter(step) for step in (Steps().named, Steps().any_arguments)] == [
        True,
        False,
    ]


def test_set_sampler_epoch():
    sampler = DistributedSampler(table(), num_replicas=1, rank=0)
    pl_compat.set_sampler_epoch(DataLoader(table(), sampler=sampler), 3)
    assert sampler.epoch == 3


@pytest.mark.parametrize(("mode", "cycles"), [("max_size_cycle", True), ("min_size", False)])
def test_cycles_shorter_loaders(mode, cycles):
    loader = CombinedLoader(DataLoader(table(8), 4), mode)
    iter(loader)
    found = at_each_batch("on_train_start", lambda trainer: pl_compat.cycles_shorter_loaders(trainer), loader=loader)
    assert found == [cycles]


def test_loader_wrapper():
    loader = DataLoader(table(8), 4, num_workers=1, persistent_workers=True)

    class Wrapper(pl_compat.LoaderWrapper):
        def wrapped_loaders(self):
            return [loader]

    first = iter(loader)
    assert iter(loader) is first
    CombinedLoader(Wrapper()).reset()
    assert first._shutdown and loader._iterator is None


def test_change_strategy_class():
    steps = []

    class Counting(SingleDeviceStrategy):
        def training_step(self, *args):
            steps.append(args)
            return super().training_step(*args)

    trainer = plain(max_steps=1)
    pl_compat.change_strategy_class(trainer.strategy, Counting)
    fitted(trainer, Classifier, DataLoader(table(8), 4))
    assert len(steps) == 1


def test_disable_distributed_sampler():
    trainer = plain(use_distributed_sampler=True)
    assert trainer._accelerator_connector.use_distributed_sampler
    pl_compat.disable_distributed_sampler(trainer)
    as_if_given = plain(use_distributed_sampler=False)._accelerator_connector.use_distributed_sampler
    assert trainer._accelerator_connector.use_distributed_sampler is as_if_given is False


def test_disable_signal_handlers():
    def handler_in_training(trainer):
        handlers = []
        watch = lambda *_: handlers.append(signal.getsignal(signal.SIGTERM))  # noqa: E731
        trainer.callbacks.append(lightning.pytorch.callbacks.LambdaCallback(on_train_start=watch))
        fitted(trainer, Classifier, DataLoader(table(8), 4))
        return handlers[0]

    trainer = plain()
    pl_compat.disable_signal_handlers(trainer)
    assert handler_in_training(trainer) == signal.getsignal(signal.SIGTERM) != handler_in_training(plain())


def test_batches_processed():
    assert at_each_batch("on_train_batch_end", lambda trainer: pl_compat.batches_processed(trainer)) == [
        1,
        2,
        3,
        4,
    ]


def test_batches_completed():
    assert at_each_batch("on_train_batch_start", lambda trainer: pl_compat.batches_completed(trainer)) == [
        0,
        1,
        2,
        3,
    ]


def test_batches_completed_in_epoch():
    counts = at_each_batch("on_train_batch_start", lambda trainer: pl_compat.batches_completed_in_epoch(trainer))
    assert counts == [0, 1, 0, 1]


def test_dump_checkpoint(checkpoint):
    assert checkpoint["global_step"] == 3
    assert {"state_dict", "optimizer_states", "lr_schedulers", "callbacks", "loops"} <= checkpoint.keys()


def test_restore_module_and_callbacks(checkpoint):
    def restore(trainer):
        pl_compat.restore_module_and_callbacks(trainer, checkpoint)
        return gap(trainer.lightning_module, checkpoint["state_dict"])

    assert at_each_batch("on_fit_start", restore) == [0]


def test_restore_optimizers_and_schedulers(checkpoint):
    def restore(trainer):
        pl_compat.restore_optimizers_and_schedulers(trainer, copy.deepcopy(checkpoint))
        return len(trainer.optimizers[0].state), trainer.lr_scheduler_configs[0].scheduler.last_epoch

    assert at_each_batch("on_fit_start", restore) == [(4, 3)]


def test_restore_callback_metrics():
    trainer = plain()
    pl_compat.restore_callback_metrics(trainer, {"loss": torch.tensor(2.0)})
    assert trainer.callback_metrics == {"loss": 2}


def test_forget_training_loader():
    unwrapped = []

    class Asking(Classifier):
        requests = 0

        def train_dataloader(self):
            self.requests += 1
            return DataLoader(table(8), 4)

        def on_fit_start(self):
            assert self.trainer.estimated_stepping_batches == 2
            pl_compat.forget_training_loader(self.trainer, lambda loader: unwrapped.append(loader) or loader)

    plain(max_epochs=1).fit(module := Asking())
    assert (module.requests, len(unwrapped)) == (2, 1)


def test_restore_fit_progress_and_start_epoch_at(checkpoint):
    events = []

    class Resuming(Classifier):
        def on_fit_start(self):
            pl_compat.restore_fit_progress(self.trainer, checkpoint["loops"]["fit_loop"])
            pl_compat.start_epoch_at(self.trainer, 1, lambda: events.append("loading"))

        def on_train_epoch_start(self):
            events.append(f"epoch {self.current_epoch}")

        def on_train_batch_start(self, batch, batch_idx):
            events.append(f"batch {batch_idx}, update {self.global_step}")

    class Loader(DataLoader):
        def __iter__(self):
            events.append("pass")
            return super().__iter__()

    fitted(plain(max_epochs=3), Resuming, Loader(table(8), 4))
    resumed_epoch = ["epoch 1", "loading", "pass", "batch 1, update 3"]
    assert events == ["pass", *resumed_epoch, "epoch 2", "pass", "batch 0, update 4", "batch 1, update 5"]


def test_loader_requests():
    requests, loader = [], DataLoader(table(8), 4)

    def request(training, proceed):
        requests.append((trainer.current_epoch, training))
        proceed()

    class Reloading(Classifier):
        def validation_step(self, batch):
            pass

        def on_train_end(self):
            pl_compat.request_loaders(trainer, training=False)
            assert pl_compat.current_loaders(trainer, training=False) == [loader] and trainer.training
            undo()
            pl_compat.request_loaders(trainer, training=True)

    trainer = plain(max_epochs=3, reload_dataloaders_every_n_epochs=2, num_sanity_val_steps=0)
    undo = pl_compat.intercept_loader_requests(trainer, request)
    trainer.fit(Reloading(), DataLoader(table(8), 4), loader)
    assert requests == [(0, True), (0, False), (2, True), (2, False), (3, False)]


def test_persistent_buffers_and_hyperparameters():
    module = Classifier()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("left out", torch.ones(1), persistent=False)
    assert _compat.persistent_buffers(module).keys() == {"kept"} <= module.state_dict().keys()
    assert module.hparams is vars(module)[_compat.HYPERPARAMETERS_ATTRIBUTE]


def test_epoch_totals():
    totals = at_each_batch(
        "on_train_batch_end", lambda trainer: copy.deepcopy(pl_compat.epoch_totals(trainer)), Summing
    )
    assert totals[1] == {
        "training_step.mean": (12, 8),
        "training_step.sum": (3, None),
        "training_step.max": (2, None),
    }


def test_add_epoch_totals():
    saved = {f"training_step.{name}": (torch.tensor(20.0), torch.tensor(8)) for name in ("mean", "sum", "max", "later")}

    class Adding(Summing):
        def on_train_batch_end(self, *args):
            pl_compat.add_epoch_totals(self.trainer, saved)

    trainer = plain(max_epochs=1)
    fitted(trainer, Adding, DataLoader(table(8), 4))
    assert trainer.callback_metrics == {"mean": 2, "sum": 23, "max": 20}
    assert list(saved) == ["training_step.later"]


def test_set_forward_result():
    class Replacing(Classifier):
        def __init__(self):
            super().__init__()
            self.total = torchmetrics.SumMetric()

        def training_step(self, batch, batch_idx):
            self.total(1.0)
            _compat.set_forward_result(self.total, torch.tensor(7.0))
            self.log("total", self.total)
            return super().training_step(batch, batch_idx)

    assert at_each_batch("on_train_batch_end", lambda trainer: trainer.callback_metrics["total"], Replacing)[0] == 7
