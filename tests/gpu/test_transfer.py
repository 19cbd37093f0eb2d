"""Hooks see tensors on the device, and an update seldom makes the host wait for it."""

from collections import Counter

import lightning
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from transformers import BatchEncoding

from isobatch.recipes import hubert
from support.memory import Deep
from support.training import CUDA, Classifier, CountingTagger, Tagger, fitted, gap, ours, plain, sentences, table


class WithOutputs(Classifier):
    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        return {
            "loss": functional.cross_entropy(logits, batch[1]),
            "logits": logits,
            "on_host": torch.ones(len(logits)),
        }


class WithHooks(WithOutputs):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.seen = []

    def on_train_batch_start(self, batch, batch_idx):
        batch[0].mul_(self.net[0].weight.detach().mean())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert outputs["on_host"].is_cpu
        self.accuracy.update(outputs["logits"], batch[1])

    def validation_step(self, batch, batch_idx):
        return self.net(batch[0])

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.accuracy.update(outputs, batch[1])
        self.seen.append(float((self.net(batch[0]) - outputs).abs().max()))


@pytest.mark.gpu
@pytest.mark.parametrize("max_micro_batch", [None, 7])
def test_hooks_get_batches_and_outputs_on_the_device_as_in_lightning(max_micro_batch):
    loaders = DataLoader(table(), 40), DataLoader(table(seed=1), 40)
    split = fitted(ours(max_micro_batch=max_micro_batch, **CUDA), WithHooks, *loaders)
    whole = fitted(plain(**CUDA), WithHooks, *loaders)
    assert gap(split, whole) < 1e-5 and max(split.seen) < 1e-5
    assert split.accuracy.compute() == whole.accuracy.compute()


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(("rows", "columns", "device"), [(800, 256, "cuda"), (8000, 256, "cpu"), (8000, 1, "cpu")])
def test_a_batch_and_outputs_stay_on_the_host_only_if_they_do_not_fit(card, rows, columns, device):
    class Images(Classifier):
        def training_step(self, batch, batch_idx):
            loss = super().training_step((batch[0][:, :6], batch[1]), batch_idx)
            return {"loss": loss, "image": batch[0][:, :columns] + 1}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert torch.equal(outputs["image"], batch[0][:, :columns] + 1)
            devices.add((batch[0].device.type, outputs["image"].device.type))

    devices = set()
    card.set_room(7 * 2**20)
    data = TensorDataset(torch.randn(rows, 256), torch.randint(3, (rows,)))
    fitted(ours(max_micro_batch=200, **CUDA), Images, DataLoader(data, rows))
    assert devices == {(device, device)}


@pytest.mark.gpu
def test_a_batch_on_the_device_survives_a_step_that_changes_it():
    class InPlace(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0].mul_(0.5), batch[1]), batch_idx)

    def loader():
        return DataLoader([tuple(tensor.cuda() for tensor in table(16).tensors)], None)

    trainer = ours(max_micro_batch=5, max_epochs=1, **CUDA)
    assert gap(fitted(trainer, InPlace, loader()), fitted(plain(max_epochs=1, **CUDA), InPlace, loader())) < 1e-6
    assert trainer.split_invariant and trainer.batch_plan.mode == "step"


class Logging(Tagger):
    """Has dropout, two terms that count the same tokens, and logged values."""

    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.Dropout(0.1))

    def training_step(self, batch, batch_idx):
        tokens = batch["tokens"] if isinstance(batch, BatchEncoding) else batch
        logits = self.net(tokens[:, :-1])
        is_real = tokens[:, 1:] != 0
        penalty = (logits.square().mean(-1) * is_real).sum() / is_real.sum()
        loss = functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], ignore_index=0) + 0.1 * penalty
        self.log("loss", loss, on_epoch=True)
        self.log("penalty", penalty)
        return loss


class WithMetric(WithOutputs):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError()

    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        self.error.update(output["logits"][:, 0], batch[0][:, 0])
        return output


class Regressor(Classifier):
    def training_step(self, batch, batch_idx):
        return functional.mse_loss(self.net(batch[0]), batch[0][:, :3])


def encodings():
    return DataLoader(list(sentences(24, rows=240)), None, collate_fn=lambda tokens: BatchEncoding({"tokens": tokens}))


class OneUpdate(lightning.Callback):
    """Records the device's events from the start of the fourth update to the start of the fifth."""

    def __init__(self, card):
        self.recording = card.recording()

    def on_before_zero_grad(self, trainer, module, optimizer):
        if trainer.global_step == 3:
            self.events = self.recording.__enter__()
        elif trainer.global_step == 4:
            self.recording.__exit__(None, None, None)

    def of_kind(self, kind):
        return [event for event in self.events if event.kind == kind]


CASES = {
    "whole": (Logging, lambda: sentences(24, rows=240), {}),
    "inferred counts": (Logging, lambda: sentences(24, rows=240), {"accumulation_steps": 8}),
    "given counts": (CountingTagger, lambda: sentences(24, rows=240), {"accumulation_steps": 8}),
    "outputs": (WithMetric, lambda: DataLoader(table(240), 24), {"accumulation_steps": 8}),
    "a plain mean": (Regressor, lambda: DataLoader(table(240), 24), {"accumulation_steps": 8, "precision": "16-mixed"}),
    "layers": (Logging, lambda: sentences(24, rows=240), {"accumulation_steps": 8, "split": "layers"}),
    "encodings": (Logging, encodings, {"accumulation_steps": 8}),
    "fp16": (Logging, lambda: sentences(24, rows=240), {"accumulation_steps": 8, "precision": "16-mixed"}),
}


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("case", CASES)
def test_an_update_waits_for_the_device_at_most_twice_and_copies_from_pinned_memory(card, case):
    make_module, make_loader, options = CASES[case]
    update = OneUpdate(card)
    trainer = ours(max_steps=5, callbacks=[update], **options, **CUDA)
    fitted(trainer, make_module, make_loader())
    assert 1 <= len(update.of_kind("wait")) <= 2, update.of_kind("wait")
    copies = [event.detail for event in update.of_kind("copy")]
    assert not any("pageable" in copy for copy in copies if "to device" in copy)
    tensors_per_part = 2 if case in ("outputs", "a plain mean") else 1
    parts = 1 if case == "layers" else trainer.stats.micro_batches
    assert copies.count("to device, pinned, own stream") == tensors_per_part * parts


@pytest.mark.simulated_gpu
def test_offloading_copies_through_pinned_memory_on_its_own_stream_and_never_waits(card):
    update = OneUpdate(card)
    trainer = ours(max_steps=5, max_epochs=-1, callbacks=[update], split="offload", memory_limit=2**20, **CUDA)
    fitted(trainer, Deep, DataLoader(table(8), 8))
    copies = Counter(event.detail for event in update.of_kind("copy"))
    assert copies["to host, pinned, own stream"] > 10 and copies["to device, pinned, own stream"] > 10
    assert not any("pageable" in copy for copy in copies) and len(update.of_kind("wait")) <= 2


@pytest.mark.simulated_gpu
def test_an_update_of_hubert_waits_at_most_twice(card):
    update = OneUpdate(card)
    module, data = hubert.build({"notional_batch": 12, "max_updates": 5, "data": {"clusters": 20, "max_seconds": 3}})
    trainer = ours(max_steps=5, max_micro_batch=3, limit_val_batches=0, callbacks=[update], **CUDA)
    trainer.fit(module, data)
    assert trainer.stats.micro_batches > 2
    assert 1 <= len(update.of_kind("wait")) <= 2, update.of_kind("wait")


@pytest.mark.gpu
def test_a_micro_batch_with_nothing_to_average_does_not_spoil_the_update():
    class SomeLabels(Classifier):
        def training_step(self, batch, batch_idx):
            errors = self.net(batch[0])[:, 0].square()
            return (errors + torch.where(batch[1] > 0, 0, torch.nan)).nanmean()

    x, y = table(32).tensors
    loader = DataLoader(TensorDataset(x, y * (torch.arange(32) < 20)), 32)
    trainer = ours(max_micro_batch=8, **CUDA)
    assert gap(fitted(trainer, SomeLabels, loader), fitted(plain(), SomeLabels, loader)) < 1e-5
    assert trainer.batch_plan.mode == "step"
