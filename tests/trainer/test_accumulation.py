"""Compares `accumulate_grad_batches` with plain Lightning on the whole notional batch.

The loss is a mean over tokens, so Lightning's own accumulation is the control: it gives other weights.
"""

import random
from itertools import pairwise

import pytest
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

import isobatch
from support.modules import Gan
from support.training import QUIET, Classifier, Tagger, fitted, gap, ours, padded, plain, sentences, table

ROWS = sentences(1).dataset  # 61 of them


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class SizedStream(Stream):
    def __len__(self):
        return len(ROWS)


def loader(data=ROWS, size=4, **options):
    return DataLoader(data, size, collate_fn=padded, **options)


def in_batches(*bounds):
    return DataLoader(ROWS, batch_sampler=[list(range(*pair)) for pair in pairwise(bounds)], collate_fn=padded)


CASES = {  # The script's loader and arguments, and a loader of the whole batches that three of its batches make.
    "shuffled": (lambda: loader(shuffle=True), {}, lambda: loader(size=12, shuffle=True)),
    "drop_last": (lambda: loader(size=7, drop_last=True), {}, lambda: in_batches(0, 21, 42, 56)),
    "batch sampler": (lambda: in_batches(0, 2, 9, 10, 30, 33), {}, lambda: in_batches(0, 10, 33)),
    "one row": (lambda: loader(ROWS[:10], 1), {}, lambda: loader(ROWS[:10], 3)),
    "limit": (loader, {"limit_train_batches": 7}, lambda: in_batches(0, 12, 24, 28)),
    "share": (loader, {"limit_train_batches": 0.5}, lambda: in_batches(0, 12, 24, 32)),
    "overfit": (lambda: loader(shuffle=True), {"overfit_batches": 4}, lambda: in_batches(0, 12, 16)),
    "stream": (lambda: loader(Stream()), {}, lambda: loader(size=12)),
    "sized stream": (lambda: loader(SizedStream(), 7, drop_last=True), {}, lambda: in_batches(0, 21, 42, 56)),
    "stream, drop_last": (lambda: loader(Stream(), drop_last=True), {}, lambda: loader(ROWS[:60], 12)),
    "stream, limit": (lambda: loader(Stream()), {"limit_train_batches": 4}, lambda: in_batches(0, 12, 16)),
}


@pytest.mark.parametrize("case", CASES)
def test_an_update_is_that_of_the_whole_batch(case):
    scripts, arguments, whole = CASES[case]
    reference, control = plain(), plain(accumulate_grad_batches=3, **arguments)
    expected = fitted(reference, Tagger, whole())
    trainer = ours(accumulate_grad_batches=3, max_micro_batch=5, **arguments)
    assert gap(fitted(trainer, Tagger, scripts()), expected) < 1e-5
    assert gap(fitted(control, Tagger, scripts()), expected) > 1e-4
    assert trainer.global_step == reference.global_step == control.global_step
    assert trainer.estimated_stepping_batches == control.estimated_stepping_batches


class SharedStream(IterableDataset):
    def __iter__(self):
        return iter(ROWS[torch.utils.data.get_worker_info().id :: 2])


@pytest.mark.slow
@pytest.mark.parametrize(("data", "shuffle"), [(ROWS, True), (SharedStream(), None)], ids=["indices", "stream"])
def test_workers_load_whole_groups(data, shuffle):
    options = {"shuffle": shuffle, "num_workers": 2, "persistent_workers": True}
    expected = fitted(plain(), Tagger, loader(data, 12, **options))
    assert gap(fitted(ours(accumulate_grad_batches=3), Tagger, loader(data, **options)), expected) < 1e-5


def test_a_data_set_that_takes_a_list_of_indices_gets_the_whole_groups():
    rows = table(50)
    by_lists = DataLoader(rows, None, sampler=BatchSampler(SequentialSampler(rows), 4, drop_last=False))
    expected = fitted(plain(), Classifier, DataLoader(rows, 12))
    assert gap(fitted(ours(accumulate_grad_batches=3), Classifier, by_lists), expected) < 1e-6


class TwoTasks(Tagger):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch["long"], 0) + super().training_step(batch["short"], 0)


@pytest.mark.parametrize("mode", ["max_size_cycle", "min_size"])
def test_each_of_several_loaders_is_grouped(mode):
    def both(size, long=ROWS):
        return CombinedLoader({"long": loader(long, size), "short": loader(ROWS[:20], size)}, mode)

    expected = fitted(plain(), TwoTasks, both(12, ROWS[:20] if mode == "min_size" else ROWS))
    assert gap(fitted(ours(accumulate_grad_batches=3), TwoTasks, both(4)), expected) < 1e-5
    assert gap(fitted(plain(accumulate_grad_batches=3), TwoTasks, both(4)), expected) > 1e-4


class Counting(Tagger):
    """Reads what scripts compute their rates and schedules from, and notes when its hooks are called."""

    def __init__(self):
        super().__init__()
        self.starts, self.ends, self.validated = [], [], []

    def configure_optimizers(self):
        trainer = self.trainer
        self.read = [trainer.estimated_stepping_batches, trainer.accumulate_grad_batches, trainer.num_training_batches]
        self.read += [len(trainer.train_dataloader), trainer.train_dataloader.batch_size]
        return super().configure_optimizers()

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.starts.append(batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0 or self.trainer.is_last_batch:
            self.ends.append((batch_idx, self.global_step))

    def validation_step(self, batch):
        self.validated.append(self.global_step)


@pytest.mark.parametrize(
    ("arguments", "validated"),
    [
        ({}, [6, 12]),
        ({"val_check_interval": 6}, [2, 4, 8, 10]),
        ({"val_check_interval": 0.5}, [3, 6, 9, 12]),  # The first falls due in the third update's batches.
        ({"val_check_interval": 10, "check_val_every_n_epoch": None}, [4, 8, 11]),
    ],
)
def test_what_is_counted_in_batches_keeps_its_meaning(arguments, validated):
    own = loader()
    arguments = {"accumulate_grad_batches": 3, "num_sanity_val_steps": 0, **arguments}
    module = fitted(ours(**arguments), Counting, own, loader(size=61))
    expected = fitted(plain(**arguments), Counting, loader(), loader(size=61))
    assert (module.read, module.starts, module.ends) == (expected.read, expected.starts, expected.ends)
    assert module.validated == validated and len(expected.validated) == len(validated)
    assert (len(own), own.batch_size, len(next(iter(own)))) == (16, 4, 4)


class Growing(Tagger):
    """Gives plain Lightning the whole batches of a schedule."""

    def train_dataloader(self):
        return loader(size=4 * [2, 2, 3, 1][self.current_epoch])


def set_by_a_hook(trainer, module):
    if trainer.current_epoch != 1:
        trainer.accumulate_grad_batches = {0: 2, 2: 3, 3: 1}[trainer.current_epoch]


SCHEDULES = {
    "scheduler": lambda: GradientAccumulationScheduler({0: 2, 2: 3, 3: 1}),
    "hook": lambda: LambdaCallback(on_train_epoch_start=set_by_a_hook),
}


@pytest.mark.parametrize("data", [ROWS, Stream()], ids=["indices", "stream"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_it_may_change_as_an_epoch_starts(schedule, data):
    expected = fitted(plain(max_epochs=4, reload_dataloaders_every_n_epochs=1), Growing)
    assert gap(fitted(ours(max_epochs=4, callbacks=[SCHEDULES[schedule]()]), Tagger, loader(data)), expected) < 1e-5


def test_it_may_be_set_after_construction_and_the_probe_sees_it():
    trainer = ours(max_micro_batch=5)
    trainer.accumulate_grad_batches = 3
    assert trainer.probe(Tagger(), loader()).notional == 12
    assert trainer.probe(Tagger(), loader(Stream())).notional == 12
    assert gap(fitted(trainer, Tagger, loader()), fitted(plain(), Tagger, loader(size=12))) < 1e-5
    assert ours(callbacks=[SCHEDULES["scheduler"]()]).probe(Tagger(), loader()).notional == 8


def test_lightning_cli_sets_it(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    flags = ["fit", "--trainer.accumulate_grad_batches=3", "--seed_everything=false"]
    cli = LightningCLI(
        Growing, trainer_class=isobatch.Trainer, trainer_defaults=QUIET, save_config_callback=None, args=flags
    )
    assert (cli.trainer.global_step, cli.trainer.batch_plan.notional) == (6, 24)


def test_weight_averaging_takes_its_statistics_from_the_whole_batches():
    def train(make, size, **arguments):
        trainer = make(callbacks=[StochasticWeightAveraging(0.05, swa_epoch_start=1)], **arguments)
        module = fitted(trainer, lambda: Classifier(middle=lambda: nn.BatchNorm1d(32)), DataLoader(table(56), size))
        return module, trainer.global_step

    (module, updates), (expected, expected_updates) = train(ours, 4, accumulate_grad_batches=3), train(plain, 12)
    assert gap(dict(module.named_buffers()), dict(expected.named_buffers())) < 1e-5 and updates == expected_updates


def test_lightnings_own_checkpoint_continues_the_run(tmp_path):
    saving = ModelCheckpoint(tmp_path, save_last=True)
    fitted(ours(accumulate_grad_batches=3, callbacks=[saving], enable_checkpointing=True), Tagger, loader())
    module = Tagger()
    ours(accumulate_grad_batches=3, max_epochs=3).fit(module, loader(), ckpt_path=saving.last_model_path)
    assert gap(module, fitted(plain(max_epochs=3), Tagger, loader(size=12))) < 1e-5


# Exact resume


class Noisy:
    def __len__(self):
        return 38

    def __getitem__(self, index):
        return ROWS[index][: random.randint(2, 9)]


class Dropping(TwoTasks):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.Dropout(0.2))

    def on_train_batch_start(self, batch, batch_idx):
        self.scale = 1 + random.random()

    def training_step(self, batch, batch_idx):
        step = TwoTasks.training_step if isinstance(batch, dict) else Tagger.training_step
        return self.scale * step(self, batch, batch_idx)


class Cropping:
    """Collates with a random generator of its own."""

    def __init__(self):
        self.generator = random.Random(0)

    def __call__(self, rows):
        return padded([row[: self.generator.randint(2, 9)] for row in rows])


RESUMED = {
    "own generator": lambda size: DataLoader(ROWS, size, collate_fn=Cropping()),
    "shuffled": lambda size: loader(Noisy(), size, shuffle=True),
    "stream": lambda size: loader(Stream(), 2 * size),
    "cycled": lambda size: {
        "long": loader(Noisy(), size, shuffle=True),
        "short": loader(ROWS[:14], size, shuffle=True),
    },
}


def resumable(data, folder, start=None, callbacks=(), **arguments):
    resume = isobatch.ExactResume(0, start and folder / f"{start}.ckpt")
    saving = LambdaCallback(
        on_train_batch_start=lambda trainer, *_: start or resume.save(trainer, folder / f"{trainer.global_step}.ckpt")
    )
    return fitted(ours(callbacks=[resume, saving, *callbacks], **arguments), Dropping, data, seed=bool(start))


@pytest.mark.parametrize("kind", RESUMED)
def test_a_resumed_run_is_that_of_the_larger_batch_size(tmp_path, kind):
    expected = resumable(RESUMED[kind](12), tmp_path)
    assert gap(resumable(RESUMED[kind](4), tmp_path, accumulate_grad_batches=3), expected) == 0
    for update in (2, 3, 4):
        assert gap(resumable(RESUMED[kind](4), tmp_path, update, accumulate_grad_batches=3), expected) == 0
    assert gap(resumable(RESUMED[kind](4), tmp_path), expected) > 1e-3


@pytest.mark.parametrize("kind", ["shuffled", "stream"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_resumes(tmp_path, schedule, kind):
    def train(start=None):
        return resumable(RESUMED[kind](4), tmp_path, start, [SCHEDULES[schedule]()], max_epochs=3)

    whole = train()
    assert [gap(train(update), whole) for update in (1, 6, 10)] == [0, 0, 0]


# Refusals


class WaitsForTheLast(Tagger):
    def training_step(self, batch, batch_idx):
        if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:
            self.net[0].weight.data *= 0.99
        return super().training_step(batch, batch_idx)


class ChangesInMidEpoch(Tagger):
    def on_train_batch_end(self, *step):
        self.trainer.accumulate_grad_batches = 2


@pytest.mark.parametrize(
    ("module", "data", "message"),
    [
        (
            Tagger,
            iter(list(loader())),
            "a list_iterator, makes its batches in a way of its own. Make its batches 3 times as large",
        ),
        (Tagger, DataLoader(list(loader()), None), "batch_size=None"),
        (Tagger, DataLoader(ROWS, 1), "equal size.*collate_fn that pads"),
        (Tagger, DataLoader(ROWS, 1, collate_fn=lambda rows: rows[0][None]), "uses only one example"),
        (Tagger, loader(Stream(), num_workers=2), "Make limit_train_batches a multiple of 3"),
        (WaitsForTheLast, loader(), r"training_step tests `\(batch_idx \+ 1\) %.*Remove the test"),
        (ChangesInMidEpoch, loader(), "from 3 to 2 in mid-epoch"),
    ],
)
def test_what_cannot_be_grouped_is_refused_with_the_remedy(module, data, message):
    with pytest.raises(isobatch.UsageError, match=message):
        fitted(ours(accumulate_grad_batches=3, limit_train_batches=7), module, data)


def test_manual_optimisation_is_rejected_as_in_lightning():
    with pytest.raises(MisconfigurationException, match="manual optimization"):
        fitted(ours(accumulate_grad_batches=3), Gan, DataLoader(table(), 4))
