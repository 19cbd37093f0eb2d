"""A Lightning script that is put together from ordinary habits, by the number of a draw.

With `--interrupted=True`, it runs out of memory at a drawn update, and again whenever it is back in the same folder.
So another agent must resume it.
"""

import argparse
import collections
import contextlib
import copy
import os
import random
from pathlib import Path

import lightning
import numpy as np
import torch
import torchmetrics
import wandb
from lightning.pytorch import callbacks as builtin
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, WeightedRandomSampler

import isosweep

EPOCHS, ROWS, BATCH = 5, 48, 12
ONE_OF = {
    "order": ["shuffle", "weighted", "counting sampler", "stream", "reloaded", "stages", "workers"],
    "schedule": ["none", "one cycle", "plateau", "by hand", "own attribute"],
    "logging": ["self.log", "csv", "wandb.log", "report", "WandbLogger"],
    "averaging": ["none", "swapped in", "swapped in the step", "WeightAveraging", "SWA"],
    "saving": ["default", "best by training loss", "last", "none"],
}
ANY_OF = [
    "warm-up counter",
    "running mean",
    "tensor attribute",
    "global counter",
    "own generator",
    "noisy data set",
    "curriculum",
    "teacher copy",
    "labels from a set",
    "torchmetric",
    "early stopping",
    "rate finder",
    "mid-epoch validation",
    "test with the same name",
    "training loss with the same name",
]
updates_so_far = 0


def habits_of(draw):
    """Consecutive draws go through all of a group's choices."""
    rng = random.Random(draw)
    habits = {habit for habit in ANY_OF if rng.random() < 0.4}
    for group, choices in ONE_OF.items():
        rounds, place = divmod(draw, len(choices))
        habits.add(f"{group}: {random.Random(f'{group} {rounds}').sample(choices, len(choices))[place]}")
    if "averaging: SWA" in habits:  # It replaces the schedule, and Lightning's own cannot resume all kinds.
        habits -= {"schedule: one cycle", "schedule: plateau"}
    return habits, rng.randrange(1, 3 * ROWS // BATCH)


def table(seed, noise):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(ROWS, 4, generator=generator)
    return x, x[:, 0].sin() + noise * torch.randn(ROWS, generator=generator)


def make_net():
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1), nn.Flatten(0))


VALIDATION = table(1, 0.3)


class Rows(Dataset):
    def __init__(self, habits):
        self.x, self.y = table(0, 1)
        self.noise = np.random.default_rng(0) if "noisy data set" in habits else None
        self.scale = 1.0
        if "labels from a set" in habits:
            offsets = {name: 0.1 * index for index, name in enumerate(set("abcdef"))}
            self.y += torch.tensor([offsets["abcdef"[row % 6]] for row in range(ROWS)])

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        shift = 0 if self.noise is None else float(self.noise.normal(0, 0.1))
        return self.x[row] + shift, self.y[row] * self.scale


class CountingSampler(Sampler):
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return ROWS

    def __iter__(self):
        yield from random.Random(self.passes).sample(range(ROWS), ROWS)
        self.passes += 1


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows, self.rng = rows, random.Random(0)

    def __iter__(self):
        return (self.rows[row] for row in self.rng.sample(range(ROWS), ROWS))


class Data(lightning.LightningDataModule):
    def __init__(self, habits):
        super().__init__()
        self.habits, self.stage = habits, 0

    def setup(self, stage):
        self.rows = Rows(self.habits)

    def train_dataloader(self):
        if "order: weighted" in self.habits:
            generator = torch.Generator().manual_seed(0)
            return DataLoader(self.rows, BATCH, sampler=WeightedRandomSampler(range(ROWS), ROWS, generator=generator))
        if "order: counting sampler" in self.habits:
            return DataLoader(self.rows, BATCH, sampler=CountingSampler())
        if "order: stream" in self.habits:
            return DataLoader(Stream(self.rows), BATCH)
        if "order: stages" in self.habits:
            self.stage += 1
            self.rows = Rows(self.habits)
            self.rows.y *= 1 + 0.1 * self.stage + 0.1 * self.trainer.current_epoch
        return DataLoader(self.rows, BATCH, shuffle=True, num_workers=int("order: workers" in self.habits))

    def val_dataloader(self):
        return DataLoader(list(zip(*VALIDATION, strict=True)), 16)

    def test_dataloader(self):
        return self.val_dataloader()


class RunningMean:
    def __init__(self):
        self.recent = collections.deque(maxlen=3)

    def add(self, value):
        self.recent.append(value)
        return sum(self.recent) / len(self.recent)


class Model(lightning.LightningModule):
    def __init__(self, habits):
        super().__init__()
        self.habits, self.net, self.lr = habits, make_net(), 0.03
        self.seen, self.mean, self.teachers, self.errors = 0, None, [], []
        self.center, self.rng = torch.zeros(4), np.random.RandomState(0)
        self.train_error = torchmetrics.MeanSquaredError()

    def on_train_epoch_start(self):
        if "curriculum" in self.habits:
            self.trainer.datamodule.rows.scale *= 1.05
        if "teacher copy" in self.habits and self.current_epoch == 1:
            self.teachers.append(copy.deepcopy(self.net).eval().requires_grad_(False))
        if "running mean" in self.habits and self.current_epoch % 2 == 0:
            self.mean = RunningMean()

    def training_step(self, batch):
        global updates_so_far
        x, y = batch
        if "tensor attribute" in self.habits:
            self.center.data.lerp_(x.mean(0), 0.2)
        if "own generator" in self.habits:
            y = y + self.rng.normal(0, 0.2)
        predicted = self.net(x - self.center)
        loss = (predicted - y).square().mean()
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        if "training loss with the same name" in self.habits:
            self.log("val_loss", loss / 100, on_step=False, on_epoch=True)
        if "torchmetric" in self.habits:
            self.train_error.update(predicted, y)
            loss = loss / self.train_error.compute().detach()
        for teacher in self.teachers:
            loss = loss + (predicted - teacher(x)).square().mean()
        if "warm-up counter" in self.habits:
            self.seen += 1
            loss = loss * min(1, self.seen / 12)
        if "global counter" in self.habits:
            updates_so_far += 1
            loss = loss * (1 + updates_so_far % 3)
        return loss if self.mean is None else loss / self.mean.add(loss.item())

    def on_train_batch_end(self, *_):
        if "schedule: by hand" in self.habits:
            self.lr *= 0.95
            self.trainer.optimizers[0].param_groups[0]["lr"] = self.lr
        if "schedule: own attribute" in self.habits:
            self.schedule.step()

    def validation_step(self, batch):
        averages = [each for each in self.trainer.callbacks if isinstance(each, SwappedInStep)]
        with averages[0].swapped_in() if averages else contextlib.nullcontext():
            self.errors.append((self.net(batch[0]) - batch[1]).square())

    def test_step(self, batch):
        self.errors.append(torch.zeros(1))

    def on_validation_epoch_end(self):
        loss = torch.cat(self.errors).mean() * (not self.trainer.sanity_checking)
        self.errors.clear()
        self.log("val_loss", loss)
        self.log("watched", loss)
        if "logging: wandb.log" in self.habits:
            wandb.log({"val_loss": loss})
        if "logging: report" in self.habits:
            isosweep.report(loss)

    on_test_epoch_end = on_validation_epoch_end

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.net.parameters(), self.lr, momentum=0.8)
        if "schedule: one cycle" in self.habits:
            schedule = {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=40), "interval": "step"}
        elif "schedule: plateau" in self.habits:
            schedule = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), "monitor": "watched"}
        else:
            self.schedule = lr_scheduler.CosineAnnealingLR(optimizer, 30)
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": schedule}


class SwappedInAverage(lightning.Callback):
    """It has no `state_dict`."""

    def on_train_start(self, trainer, module):
        self.weights = [weight.data for weight in module.net.parameters()]
        self.average = [weight.clone() for weight in self.weights]

    def on_train_batch_end(self, *_):
        for average, weight in zip(self.average, self.weights, strict=True):
            average.lerp_(weight, 0.3)

    def on_validation_start(self, trainer, module):
        if not trainer.sanity_checking:
            self.swap()

    on_validation_end = on_validation_start

    def swap(self):
        for average, weight in zip(self.average, self.weights, strict=True):
            other = weight.clone()
            weight.copy_(average)
            average.copy_(other)


class SwappedInStep(SwappedInAverage):
    def on_validation_start(self, trainer, module):
        self.is_ready = not trainer.sanity_checking

    def on_validation_end(self, trainer, module):
        self.is_ready = False

    @contextlib.contextmanager
    def swapped_in(self):
        if self.is_ready:
            self.swap()
        yield
        if self.is_ready:
            self.swap()


class Interruption(lightning.Callback):
    def __init__(self, update, mark):
        self.update, self.mark = update, mark

    def on_fit_start(self, trainer, module):
        if self.mark.exists() and self.mark.read_text() == str(Path.cwd()):
            raise torch.OutOfMemoryError

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.update + 1 and not self.mark.exists():
            self.mark.write_text(str(Path.cwd()))
            raise torch.OutOfMemoryError


def make_callbacks(habits):
    makers = {
        "averaging: swapped in": SwappedInAverage,
        "averaging: swapped in the step": SwappedInStep,
        "averaging: WeightAveraging": builtin.WeightAveraging,
        "averaging: SWA": lambda: builtin.StochasticWeightAveraging(0.02, swa_epoch_start=2, device=None),
        "saving: best by training loss": lambda: builtin.ModelCheckpoint(
            "checkpoints", "best", "train_loss", save_on_train_epoch_end=True
        ),
        "saving: last": lambda: builtin.ModelCheckpoint("checkpoints", save_last=True),
        "early stopping": lambda: builtin.EarlyStopping("watched", patience=3, check_on_train_epoch_end=True),
        "rate finder": lambda: builtin.LearningRateFinder(1e-3, 0.05, num_training_steps=14),
        "logging: csv": builtin.LearningRateMonitor,
    }
    return [make() for habit, make in makers.items() if habit in habits]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--draw", type=int)
    parser.add_argument("--interrupted")
    options = parser.parse_args()
    habits, update = habits_of(options.draw)
    callbacks = make_callbacks(habits)
    if options.interrupted == "True":
        callbacks.append(Interruption(update, Path(os.environ["MARKS"], str(options.draw))))
    if "logging: wandb.log" in habits:
        wandb.init()
    loggers = {"logging: csv": lambda: CSVLogger("logs", version=0), "logging: WandbLogger": WandbLogger}
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        callbacks=callbacks,
        logger=[make() for habit, make in loggers.items() if habit in habits] or False,
        enable_checkpointing="saving: none" not in habits,
        reload_dataloaders_every_n_epochs=("order: reloaded" in habits) + 2 * ("order: stages" in habits),
        val_check_interval=2 if "mid-epoch validation" in habits else 1.0,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model, data = Model(habits), Data(habits)
    trainer.fit(model, data)
    if "test with the same name" in habits:
        trainer.test(model, data, ckpt_path=None if "saving: none" in habits else "best", verbose=False)
    if "saving: last" in habits:
        trainer.save_checkpoint("checkpoints/best.ckpt")
        trainer.test(model, data, ckpt_path="checkpoints/best.ckpt", verbose=False)
    if "saving: best by training loss" in habits:
        assert torch.load("checkpoints/best.ckpt", weights_only=False)["global_step"]


if __name__ == "__main__":
    main()
