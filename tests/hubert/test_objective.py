"""The recipe's loss against torchaudio's own, and its independence of the micro-batch."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torchaudio.models.wav2vec2 import components

from isobatch.recipes.hubert import build
from isobatch.recipes.hubert.data import span_mask
from isobatch.units import parse_bytes
from support.memory import largest_that_fits
from support.training import gap, ours

NO_DROPOUT = {"dropout": 0, "attention_dropout": 0, "layer_drop": 0}
pytestmark = pytest.mark.filterwarnings("ignore:You are trying to `self.log")


def recipe(**config):
    return build({"notional_batch": 16, "lr": 2e-3, "max_updates": 20, "data": {"clusters": 50}, **config})


def gradient(module, loss):
    parameters = list(module.parameters())
    found = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
    return torch.cat([values.flatten() for values in found])


def relative(left, right):
    return float((left - right).norm() / right.norm())


def stock_loss(module, batch, monkeypatch, unmasked_weight=0.0):
    """torchaudio's forward pass, given the batch's masks, under the loss of its own recipe."""
    monkeypatch.setattr(components, "_compute_mask_indices", lambda *arguments, **options: batch.masked)
    masked, unmasked, penalty = module.model(batch.waveforms, batch.labels, (batch.frames - 1) * 320 + 400)
    first, second = (cross_entropy(x, torch.zeros(len(x)).long(), reduction="sum") for x in (masked, unmasked))
    return (first + unmasked_weight * second) / len(masked) + 10 * penalty


@pytest.mark.parametrize("unmasked_weight", [0.0, 0.5])
def test_an_unpadded_batch_gives_torchaudios_loss_and_gradient(unmasked_weight, monkeypatch):
    module, data = recipe(model=NO_DROPOUT, loss={"unmasked_weight": unmasked_weight})
    batch = next(iter(data.train_dataloader()))
    batch = batch._replace(frames=torch.full_like(batch.frames, 60)).rows([0, 1, 2])
    batch = batch._replace(masked=torch.stack([batch.masked[0].roll(shift) for shift in (0, 7, 19)]))
    loss, expected = module.training_step(batch, 0), stock_loss(module, batch, monkeypatch, unmasked_weight)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert relative(gradient(module, loss), gradient(module, expected)) < 1e-5


def row_by_row(module, batch, loss_of):
    parts = [module.split_batch(batch, [row]) for row in range(len(batch.frames))]
    return sum(gradient(module, loss_of(part)) * module.count_targets(part) for part in parts) / batch.masked.sum()


def ragged(data):
    batch = next(iter(data.train_dataloader()))
    frames = batch.frames // torch.arange(1, len(batch.frames) + 1)
    return batch._replace(frames=frames, masked=batch.masked & (torch.arange(batch.masked.size(1)) < frames[:, None]))


def test_padding_and_batch_mates_change_nothing_with_every_randomness_on():
    model, mask = {"layers": 4, "layer_drop": 0.5}, {"channel_prob": 0.3}
    module, data = recipe(model=model, mask=mask, loss={"unmasked_weight": 0.5})
    batch = ragged(data)
    together = gradient(module, module.training_step(batch, 0))
    assert relative(row_by_row(module, batch, lambda part: module.training_step(part, 0)), together) < 1e-5
    assert batch.masked_channels.any()
    assert relative(gradient(module, module.training_step(batch._replace(keys=batch.keys + 1), 0)), together) > 1e-2


def test_control_the_stock_model_depends_on_its_padding(monkeypatch):
    module, data = recipe(model=NO_DROPOUT)
    batch = ragged(data)
    together = gradient(module, stock_loss(module, batch, monkeypatch))
    assert relative(row_by_row(module, batch, lambda part: stock_loss(module, part, monkeypatch)), together) > 1e-2


def test_layer_drop_is_drawn_per_update_at_its_rate():
    module, data = recipe(notional_batch=1, max_updates=60, model={"layers": 4, "layer_drop": 0.25})
    calls = []
    for layer in module.model.wav2vec2.encoder.transformer.layers:
        layer.register_forward_hook(lambda *arguments: calls.append(1))
    for batch in data.train_dataloader():
        module.training_step(batch, 0)
    assert len(calls) / (4 * 60) == pytest.approx(0.75, abs=0.09)


@pytest.mark.parametrize("frames", [4, 11, 100, 700])
def test_masks_cover_what_torchaudios_do_for_one_row(frames):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    stock = [
        components._compute_mask_indices((1, frames), None, 0.8, 10, min_masks=2).float().mean() for _ in range(200)
    ]
    assert np.mean([span_mask(rng, frames, 0.8, 10, 2).mean() for _ in range(200)]) == pytest.approx(
        np.mean(stock), abs=0.02
    )


def test_validation_is_one_mean_over_fixed_masks():
    def validated(most, **config):
        module, data = recipe(**config)
        module.load_state_dict(weights)
        return ours(max_micro_batch=most).validate(module, data, verbose=False)[0]

    module, data = recipe()
    weights, (batch,) = module.state_dict(), data.val_dataloader()
    found = validated(1000)
    assert validated(5, seed=1, notional_batch=50) == pytest.approx(found, rel=1e-5)
    counts = np.bincount(np.concatenate([data.corpus.labels[c.offset :][: c.clip.frames] for c in data.corpus.train]))
    baseline = -np.log(counts / counts.sum())[batch.labels[batch.masked]].mean()
    assert found["val_baseline_loss"] == pytest.approx(baseline, rel=1e-3)


def test_the_rate_warms_up_and_decays():
    module, _ = recipe(max_updates=100, warmup=0.1)
    found = module.configure_optimizers()
    rates = []
    for _ in range(100):
        rates.append(found["optimizer"].param_groups[0]["lr"])
        found["optimizer"].step()
        found["lr_scheduler"]["scheduler"].step()
    assert rates == pytest.approx(2e-3 * np.concatenate([np.arange(1, 11) / 10, np.arange(90, 0, -1) / 91]))


@pytest.mark.parametrize("limit", ["24MiB", "48MiB"])
def test_the_probe_finds_most_of_what_bisection_finds_and_trains_as_by_hand(limit):
    def trained(**arguments):
        (module, data), trainer = recipe(notional_batch=64, max_updates=3), ours(max_steps=3, **arguments)
        trainer.fit(module, data)
        return module, trainer

    probed, trainer = trained(memory_limit=limit)
    worst = probed.worst_case_batch()
    rows = largest_that_fits(lambda: recipe()[0], lambda rows: worst.rows([0] * rows), parse_bytes(limit), 16)
    assert trainer._measurements.passes <= 4
    assert 0.8 * rows <= trainer.batch_plan.max_micro_batch / probed.example_sizes(worst)[0] < rows + 1 < 16
    by_hand, other = trained(max_micro_batch=trainer.batch_plan.max_micro_batch)
    assert gap(probed, by_hand) == 0
    assert trainer.callback_metrics["val_loss"] == other.callback_metrics["val_loss"]
