"""Compares a split batch with plain Lightning on the unsplit one, and tests what the Trainer adds to Lightning's."""

import random
from collections import namedtuple
from dataclasses import dataclass

import lightning
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch.nn import functional
from torch.utils.data import DataLoader, default_collate
from transformers import BatchEncoding

import isobatch
from support.training import (
    QUIET,
    Classifier,
    CountingTagger,
    Tagger,
    TrimmingTagger,
    fitted,
    gap,
    ours,
    plain,
    sentences,
    table,
)

Pair = namedtuple("Pair", "x y")


@dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor
    note: str = "shared by all rows"


SHAPES = {
    "list": (lambda x, y: [x, y], lambda batch: batch),
    "tensor": (lambda x, y: torch.cat([x, y[:, None]], 1), lambda batch: (batch[:, :6], batch[:, 6].long())),
    "nested": (lambda x, y: {"in": {"x": x}, "y": y, "scale": 2.0}, lambda batch: (batch["in"]["x"], batch["y"])),
    "namedtuple": (Pair, lambda batch: (batch.x, batch.y)),
    "dataclass": (Record, lambda batch: (batch.x, batch.y)),
    "encoding": (lambda x, y: BatchEncoding({"x": x, "y": y}), lambda batch: (batch.x, batch.y)),
    "names": (
        lambda x, y: (x, [f"{label}.wav" for label in y.tolist()]),
        lambda batch: (batch[0], torch.tensor([int(name[0]) for name in batch[1]])),
    ),
}


@pytest.mark.parametrize("seed", range(42))
def test_any_batch_and_limit_gives_the_unsplit_weights(seed):
    rng = random.Random(seed)
    pack, unpack = list(SHAPES.values())[seed % len(SHAPES)]
    batch_size, rows = rng.choice([5, 13, 31, 32, 53, 97]), rng.randint(60, 131)
    limit = rng.choice(
        [
            {"max_micro_batch": rng.randint(1, batch_size)},
            {"max_micro_batch": rng.randint(2, batch_size), "equal_micro_batches": True},
            {"accumulation_steps": rng.randint(2, 9)},
            {"memory_limit": rng.randint(5200, 9000)},
        ]
    )

    class Shaped(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(unpack(batch), batch_idx)

    loader = DataLoader(
        table(rows, seed), batch_size, shuffle=True, collate_fn=lambda rows: pack(*default_collate(rows))
    )
    reference, trainer = plain(gradient_clip_val=0.3), ours(gradient_clip_val=0.3, **limit)
    assert gap(fitted(trainer, Shaped, loader, seed=seed), fitted(reference, Shaped, loader, seed=seed)) < 1e-5
    assert trainer.global_step == reference.global_step
    assert trainer.optimizers[0].param_groups[0]["lr"] == reference.optimizers[0].param_groups[0]["lr"]


def test_control_lightnings_own_accumulation_does_not():
    whole = fitted(plain(), Classifier, DataLoader(table(97), 97))
    accumulated = fitted(plain(accumulate_grad_batches=4), Classifier, DataLoader(table(97), 32))
    assert gap(whole, accumulated) > 1e-3


@pytest.mark.parametrize(("module", "most"), [(CountingTagger, 5), (TrimmingTagger, 60), (TrimmingTagger, 3)])
def test_token_means_are_weighted_by_count_targets(module, most):
    assert gap(fitted(ours(max_micro_batch=most), module, sentences(23)), fitted(plain(), module, sentences(23))) < 1e-5


def test_control_a_wrong_count_targets_wins_over_what_is_inferred_in_the_step_mode():
    class CountingRows(Tagger):
        def count_targets(self, batch):
            return len(batch)

    expected = fitted(plain(), Tagger, sentences(23))
    assert gap(fitted(ours(max_micro_batch=5, split="step"), CountingRows, sentences(23)), expected) > 1e-3
    assert gap(fitted(ours(max_micro_batch=5), CountingRows, sentences(23)), expected) < 1e-5


class TwoTerms(Classifier):
    """Only the first rows of the table have labels, so most micro-batches have a NaN supervised term."""

    def count_targets(self, batch):
        return {"supervised": (batch[1] >= 0).sum(), "entropy": len(batch[1])}

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        terms = {"supervised": functional.cross_entropy(logits, batch[1]), "entropy": 0.1 * logits.logsumexp(1).mean()}
        loss = sum(terms.values())
        self.log_dict({"total": loss, **terms})
        return {"loss": loss, **terms}


def few_labels():
    data = table(40)
    data.tensors[1][7:] = -100
    return DataLoader(data, 40)


def test_a_micro_batch_without_targets_adds_zero():
    trainer, reference = ours(max_micro_batch=5), plain()
    assert gap(fitted(trainer, TwoTerms, few_labels()), fitted(reference, TwoTerms, few_labels())) < 1e-5
    torch.testing.assert_close(trainer.callback_metrics, reference.callback_metrics)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda output: output["loss"], "counts the term 'supervised'"),
        (lambda output: output | {"loss": output["loss"] + 1}, "sum to"),
    ],
)
def test_terms_must_match_their_counts(change, message):
    class Wrong(TwoTerms):
        def training_step(self, batch, batch_idx):
            return change(super().training_step(batch, batch_idx))

    with pytest.raises(isobatch.UsageError, match=message):
        fitted(ours(max_micro_batch=5), Wrong, few_labels())


def test_hooks_run_once_per_update_and_see_the_whole_batch():
    class Recorder(lightning.Callback):
        def __init__(self):
            self.calls = []

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            self.calls.append({"start": torch.tensor(len(batch[0]))})

        def on_before_zero_grad(self, trainer, module, optimizer):
            self.calls.append({"zero": torch.tensor(trainer.global_step)})

        def on_before_backward(self, trainer, module, loss):
            self.calls.append({"before": loss.detach()})

        def on_after_backward(self, trainer, module):
            self.calls.append({"after": module.net[0].weight.grad.clone()})

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.calls.append(outputs)

    class Returning(Classifier):
        def training_step(self, batch, batch_idx):
            return {"loss": super().training_step(batch, batch_idx), "logits": self.net(batch[0]).detach()}

    split, whole = Recorder(), Recorder()
    fitted(ours(max_micro_batch=7, callbacks=[split]), Returning, DataLoader(table(), 40))
    fitted(plain(callbacks=[whole]), Returning, DataLoader(table(), 40))
    assert len(whole.calls) == 30
    torch.testing.assert_close(split.calls, whole.calls)


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        ({"max_micro_batch": 32}, [25, 24, 24, 24]),
        ({"accumulation_steps": 5}, [20, 19, 19, 19, 19]),
        ({"max_micro_batch": 30, "equal_micro_batches": True}, [24] * 4),
    ],
)
def test_only_a_micro_batch_at_a_time_goes_to_the_device(arguments, rows):
    class Watching(Classifier):
        def __init__(self):
            super().__init__()
            self.moved = []

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            self.moved.append(len(batch[0]))
            return batch

    trainer = ours(max_epochs=1, split="step", **arguments)  # Under `auto`, its list would call for `layers`.
    assert fitted(trainer, Watching, DataLoader(table(sum(rows)), 200)).moved == rows
    assert (trainer.batch_plan.micro_batch, trainer.batch_plan.accumulation_steps) == (rows[0], len(rows))


def test_a_step_may_change_its_batch_in_place():
    class Destructive(Classifier):
        def training_step(self, batch, batch_idx):
            y = batch.pop()
            return super().training_step((batch[0].mul_(2), y), batch_idx)

    loader = DataLoader(table(), 6)
    assert gap(fitted(ours(), Destructive, loader), fitted(plain(), Destructive, loader)) < 1e-5


def test_set_epoch_reaches_a_batch_sampler():
    class Sampler:
        def __init__(self):
            self.epoch, self.used = None, []

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 1

        def __iter__(self):
            self.used.append(self.epoch)
            yield [0, 1, 2]

    sampler = Sampler()
    fitted(ours(max_epochs=3), Classifier, DataLoader(table(), batch_sampler=sampler))
    assert sampler.used == [0, 1, 2]


def test_resumes_from_a_lightning_checkpoint_under_another_limit(tmp_path):
    loader, first = DataLoader(table(), 40), ours(max_epochs=1, max_micro_batch=7)
    fitted(first, Classifier, loader)
    first.save_checkpoint(tmp_path / "saved.ckpt")
    resumed = Classifier()
    ours(memory_limit=7000).fit(resumed, loader, ckpt_path=tmp_path / "saved.ckpt")
    assert gap(resumed, fitted(plain(), Classifier, loader)) < 1e-5


def test_works_as_the_trainer_class_of_lightning_cli(monkeypatch):
    class Model(Classifier):
        def __init__(self):
            super().__init__()

        def train_dataloader(self):
            return DataLoader(table(), 97)

    monkeypatch.setattr("sys.argv", ["train.py"])
    flags = ["fit", "--trainer.max_micro_batch=32", "--trainer.max_epochs=3", "--trainer.memory_limit=1GiB"]
    cli = LightningCLI(
        Model, trainer_class=isobatch.Trainer, trainer_defaults=QUIET, save_config_callback=None, args=flags
    )
    assert (cli.trainer.global_step, cli.trainer.batch_plan.accumulation_steps) == (3, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_micro_batch": 0}, "max_micro_batch must be"),
        ({"memory_limit": "big"}, "such as 2GiB"),
    ],
)
def test_refusals_say_what_to_write(arguments, message):
    with pytest.raises(ValueError, match=message):
        ours(**arguments)


def test_tighten_limits_keeps_the_stricter_of_each_limit():
    loader = DataLoader(table(96), 96)
    trainer = ours(max_micro_batch=30, memory_limit="1GiB")
    trainer.tighten_limits(max_micro_batch=50, memory_limit="2GiB")
    assert (trainer.probe(Classifier(), loader).max_micro_batch, trainer.memory_limit) == (30, 2**30)

    trainer.tighten_limits(max_micro_batch=23, memory_limit="1MiB")
    assert (trainer.probe(Classifier(), loader).micro_batch, trainer.memory_limit) == (20, 2**20)

    trainer.tighten_limits(equal_micro_batches=True)
    trainer.tighten_limits()
    assert (trainer.probe(Classifier(), loader).micro_batch, trainer.memory_limit) == (16, 2**20)


def test_tighten_limits_sets_a_limit_that_the_trainer_lacked_and_refuses_a_bad_one():
    trainer = ours()
    trainer.tighten_limits(max_micro_batch=7, memory_limit=10**6)
    assert (trainer.probe(Classifier(), DataLoader(table(), 40)).micro_batch, trainer.memory_limit) == (7, 10**6)
    with pytest.raises(isobatch.UsageError, match="max_micro_batch must be"):
        trainer.tighten_limits(max_micro_batch=0)


@pytest.mark.parametrize(("arguments", "is_measured"), [({}, True), ({"max_micro_batch": 7}, False)])
def test_probe_result_is_there_once_the_probe_has_measured(arguments, is_measured):
    trainer = ours(**arguments)
    assert trainer.probe_result is None
    trainer.probe(Classifier(), DataLoader(table(), 40))
    assert (trainer.probe_result is not None) == is_measured


def test_only_the_trainer_of_probe_and_verify_is_a_dry_run():
    seen = []

    class Watching(Classifier):
        def on_fit_start(self):
            seen.append(self.trainer.is_dry_run)

    trainer = ours(max_micro_batch=7)
    for run in (trainer.probe, trainer.verify, trainer.fit):
        run(Watching(), DataLoader(table(), 40))
    assert seen == [True, True, False]


def test_all_gather_object_on_one_device():
    trainer = ours(max_micro_batch=7)
    with pytest.raises(isobatch.UsageError, match="only while the trainer is running"):
        trainer.all_gather_object("item")
    fitted(trainer, Classifier, DataLoader(table(), 40))
    assert trainer.all_gather_object("item") == ["item"]
