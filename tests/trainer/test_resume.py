"""Compares a resumed run with an undisturbed one, with Lightning's own resume as the control."""

import random
import signal
from collections import deque
from contextlib import nullcontext
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BackboneFinetuning, LambdaCallback
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

import isobatch
from isobatch import ExactResume
from support.modules import Gan
from support.training import Classifier, fitted, gap, ours, plain, table


class Augmented:
    def __init__(self, rows=50):
        self.data = table(rows)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x * random.uniform(0.5, 1.5) + float(np.random.normal()) * torch.randn(6), y


class Streamed(IterableDataset):
    def __iter__(self):
        return (Augmented()[index] for index in np.random.permutation(50))


class Batched(Augmented):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return tuple(field[torch.randperm(50)[:10]] for field in self.data.tensors)


def mixed(rows):
    x, y = torch.utils.data.default_collate(rows)
    return x + 0.1 * x[torch.randperm(len(x))], y


LOADERS = {
    "shuffled": lambda workers: DataLoader(Augmented(), 13, shuffle=True, num_workers=workers),
    "own generator": lambda workers: DataLoader(
        Augmented(), 13, True, generator=torch.Generator(), num_workers=workers, persistent_workers=workers > 0
    ),
    "random collate": lambda workers: DataLoader(table(50), 13, shuffle=True, collate_fn=mixed, num_workers=workers),
    "whole batches": lambda workers: DataLoader(Batched(), None, shuffle=True, num_workers=workers),
    "iterable": lambda workers: DataLoader(Streamed(), 13),
    "combined": lambda workers: [DataLoader(Augmented(rows), 13, True, num_workers=workers) for rows in (52, 26)],
}


class Stateful(Classifier):
    """Its training depends on everything that a checkpoint could forget."""

    def __init__(self):
        super().__init__(middle=nn.Dropout)
        isobatch.keyed_dropout(self, 0)
        self.accuracy, self.noise = torchmetrics.Accuracy("multiclass", num_classes=3), torch.Generator()
        self.register_buffer("temperature", torch.ones(()))
        self.recent, self.epochs = deque(maxlen=3), []

    def on_train_epoch_start(self):
        self.temperature *= 0.9
        self.shift = random.random()

    def on_train_batch_start(self, batch, batch_idx):
        self.recent.append(np.float64(batch_idx + torch.rand((), generator=self.noise) + torch.rand(())))
        if self.global_step == 1:
            self.net[0].bias.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        x, y = batch if isinstance(batch[0], torch.Tensor) else batch[batch_idx % 2]
        logits = self.net(x + self.shift) / self.temperature
        loss = functional.cross_entropy(logits, y) * sum(self.recent) / 10
        self.accuracy.update(logits, y)
        self.log("accuracy", self.accuracy, on_epoch=True, on_step=False)
        self.log("loss", loss, on_epoch=True, on_step=False, batch_size=len(y))
        return loss

    def on_train_epoch_end(self):
        self.epochs.append({name: float(value) for name, value in self.trainer.callback_metrics.items()})

    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = (self.recent, self.epochs, np.arange(3), Path("data"))

    def on_load_checkpoint(self, checkpoint):
        self.recent, self.epochs = checkpoint["own"][0].copy(), list(checkpoint["own"][1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        by_update = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: np.cos(update / 20))
        by_epoch = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
        return [optimizer], [{"scheduler": by_update, "interval": "step"}, by_epoch]


class Saving(lightning.Callback):
    def __init__(self, resume, folder):
        self.resume, self.folder = resume, folder

    def on_train_batch_start(self, trainer, *rest):
        self.resume.save(trainer, self.folder / f"{trainer.fit_loop.total_batch_idx}.ckpt")


def run(module, loader, folder=None, start=None, seed=0, **arguments):
    resume = ExactResume(seed, start)
    callbacks = [resume, *([Saving(resume, folder)] if folder else [])]
    return fitted(ours(callbacks=callbacks, max_epochs=3, **arguments), module, loader, seed=bool(start))


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.slow
def test_any_update_resumes_exactly_with_other_workers_and_another_split(tmp_path, kind):
    whole = run(Stateful, LOADERS[kind](0), tmp_path)
    for update, workers in ((2, 0), (4, 0), (7, 2), (9, 0), (11, 1)):
        resumed = run(Stateful, LOADERS[kind](workers), start=tmp_path / f"{update}.ckpt", max_micro_batch=4)
        assert gap(resumed, whole) < 1e-5
        assert resumed.epochs == [pytest.approx(epoch, abs=1e-5) for epoch in whole.epochs]
    assert gap(run(Stateful, LOADERS[kind](0), seed=1), whole) > 1e-3


@pytest.mark.parametrize("update", range(1, 9))
def test_a_run_of_max_steps_resumes_exactly_also_between_a_validation_and_an_epochs_last_batch(tmp_path, update):
    class Validated(Classifier):
        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch, 0))

    def train(resume):
        def save(trainer, *_):
            if trainer.global_step == update:
                resume.save(trainer, tmp_path / "saved.ckpt")

        validated = []
        hooks = LambdaCallback(
            on_train_batch_start=save, on_validation_end=lambda trainer, _: validated.append(trainer.global_step)
        )
        schedule = {"val_check_interval": 3, "check_val_every_n_epoch": None, "num_sanity_val_steps": 0}
        trainer = ours(max_steps=10, max_epochs=None, callbacks=[resume, hooks], **schedule)
        return fitted(trainer, Validated, LOADERS["shuffled"](0), DataLoader(table(), 40)), validated

    undisturbed, all_validations = train(ExactResume(0))
    resumed, validations = train(ExactResume(checkpoint=tmp_path / "saved.ckpt"))
    assert gap(resumed, undisturbed) < 1e-6
    assert validations == [step for step in all_validations if step > update]


def test_a_module_that_asks_for_the_runs_length_gets_the_same_batches_and_resumes_exactly(tmp_path):
    class Asking(Classifier):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 12  # Lightning opens the loader to tell.
            return super().configure_optimizers()

    whole = run(Asking, LOADERS["shuffled"](0), tmp_path)
    assert gap(whole, run(Classifier, LOADERS["shuffled"](0))) == 0
    assert gap(run(Asking, LOADERS["shuffled"](2), start=tmp_path / "6.ckpt"), whole) == 0


def test_control_lightnings_own_resume_does_not(tmp_path):
    saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=6, save_top_k=-1)
    whole = fitted(plain(callbacks=[saving], enable_checkpointing=True), Classifier, LOADERS["shuffled"](0))
    plain().fit(resumed := Classifier(), LOADERS["shuffled"](0), ckpt_path=tmp_path / "step=6.ckpt")
    assert gap(resumed, whole) > 1e-3


@pytest.mark.parametrize(("module", "arguments"), [(Gan, {}), (Classifier, {"precision": "16-mixed"})])
def test_several_optimizers_and_the_loss_scale_resume(tmp_path, module, arguments):
    whole = run(module, LOADERS["shuffled"](0), tmp_path, **arguments)
    assert gap(run(module, LOADERS["shuffled"](0), start=tmp_path / "6.ckpt", **arguments), whole) == 0


def test_each_epoch_has_every_example_once_with_fresh_noise():
    seen = []

    class Numbered(Augmented):
        def __getitem__(self, index):
            seen.append((index, random.random()))
            return super().__getitem__(index)

    run(Classifier, DataLoader(Numbered(), 13, shuffle=True))
    epochs = [[index for index, _ in seen[-150:][start : start + 50]] for start in (0, 50, 100)]
    assert all(sorted(epoch) == list(range(50)) for epoch in epochs) and epochs[0] != epochs[1] != epochs[2]
    assert len({noise for _, noise in seen[-150:]}) == 150


def test_the_file_is_lightnings_and_loads_weights_only(tmp_path):
    class Configured(Classifier):
        def __init__(self, width=8, activation=lambda: nn.Tanh()):
            super().__init__(width, activation)
            self.save_hyperparameters()

    run(lambda: Configured(5), DataLoader(table(), 50), tmp_path)
    assert torch.load(tmp_path / "3.ckpt", weights_only=True)["hyper_parameters"] == {"width": 5}
    assert Configured.load_from_checkpoint(tmp_path / "3.ckpt").net[0].out_features == 5


def test_an_object_that_would_need_pickle_is_named_and_leaves_no_file(tmp_path):
    class Unstorable(Classifier):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["own"] = {"table": table()}

    with pytest.raises(isobatch.UsageError, match=r"own\.table is a TensorDataset"):
        run(Unstorable, DataLoader(table(), 50), tmp_path)
    assert not list(tmp_path.iterdir())


class Unfreezing(Classifier):
    """Its first layer joins the optimizer after one epoch: by hand, or through Lightning's callback."""

    def __init__(self, how):
        super().__init__()
        self.how, self.backbone = how, self.net[0]

    def configure_callbacks(self):
        return [BackboneFinetuning(1, lambda epoch: 1.5)] if self.how == "callback" else []

    def configure_optimizers(self):
        own = {*self.backbone.parameters()}
        optimizer = torch.optim.Adam([parameter for parameter in self.parameters() if parameter not in own], 0.01)
        if self.how != "with a schedule":
            return optimizer
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.8**epoch)]

    def on_train_epoch_start(self):
        if self.current_epoch == 1 and self.how != "callback":
            self.trainer.optimizers[0].add_param_group({"params": self.backbone.parameters(), "lr": 0.003})
            for config in self.trainer.lr_scheduler_configs:
                config.scheduler.base_lrs.append(0.003)
                config.scheduler.lr_lambdas.append(config.scheduler.lr_lambdas[0])


@pytest.mark.filterwarnings("ignore:.*(already exist|added in mid-run)")
@pytest.mark.parametrize("how", ["by hand", "callback", "with a schedule"])
def test_a_parameter_group_that_was_added_in_mid_run_comes_back(tmp_path, how):
    whole = run(lambda: Unfreezing(how), LOADERS["shuffled"](0), tmp_path)
    assert len(whole.trainer.optimizers[0].param_groups) == 2
    for update in (2, 4, 6, 9):  # before it is added, as it is, later in that epoch, and in the next
        resumed = run(lambda: Unfreezing(how), LOADERS["shuffled"](0), start=tmp_path / f"{update}.ckpt")
        assert gap(resumed, whole) < 1e-6


def test_without_a_seed_it_takes_torchs_and_a_resumed_run_takes_the_checkpoints(tmp_path):
    first = ExactResume(seed_offset=2)
    assert first.seed is None
    whole = fitted(ours(callbacks=[first, Saving(first, tmp_path)]), Classifier, LOADERS["shuffled"](0), seed=5)
    second = ExactResume(checkpoint=str(tmp_path / "3.ckpt"))
    resumed = fitted(ours(callbacks=[second]), Classifier, LOADERS["shuffled"](0), seed=99)
    assert (first.seed, second.seed) == (7, 7)
    assert gap(resumed, whole) == 0


def test_a_saved_callback_state_can_be_changed_before_it_is_loaded(tmp_path):
    class Folder(lightning.Callback):
        name = "old"

        def state_dict(self):
            return {"name": self.name}

        def load_state_dict(self, state_dict):
            self.name = state_dict["name"]

    first = ExactResume(0)
    assert first.saved_callback_states == {}
    fitted(ours(callbacks=[first, Saving(first, tmp_path), Folder()]), Classifier, DataLoader(table(), 50))
    second, folder = ExactResume(0, tmp_path / "1.ckpt"), Folder()
    second.saved_callback_states[folder.state_key]["name"] += " and moved"
    fitted(ours(callbacks=[second, folder]), Classifier, DataLoader(table(), 50))
    assert folder.name == "old and moved"


@pytest.fixture
def sigterms():
    """Catch SIGTERM as a program might, and return the list of those caught."""
    caught = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: caught.append(number))
    yield caught
    signal.signal(signal.SIGTERM, previous)


@pytest.mark.parametrize("handle_sigterm", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_sigterm_never_reaches_lightning_and_all_is_put_back_after_fit(sigterms, handle_sigterm, fails):
    class Signalled(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 1:
                signal.raise_signal(signal.SIGTERM)
            if self.global_step == 2 and fails:
                raise ZeroDivisionError

        def validation_step(self, batch, batch_idx):
            pass

    own_handler, loader = signal.getsignal(signal.SIGTERM), DataLoader(table(), 50)
    resume = ExactResume(0, handle_sigterm=handle_sigterm)
    trainer = ours(callbacks=[resume], max_micro_batch=25)
    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        trainer.fit(Signalled(), loader)
    assert trainer.global_step == (2 if fails else 4)
    assert not trainer.received_sigterm
    assert (resume.received_sigterm, bool(sigterms)) == (handle_sigterm, not handle_sigterm)
    assert signal.getsignal(signal.SIGTERM) is own_handler
    trainer.validate(Signalled(), loader, verbose=False)
    assert trainer.val_dataloaders is loader


def test_it_refuses_lightnings_trainer():
    with pytest.raises(isobatch.UsageError, match=r"need an isobatch\.Trainer"):
        fitted(plain(callbacks=[ExactResume(0)]), Classifier, DataLoader(table(), 50))
