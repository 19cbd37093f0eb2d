"""Compares the forward pass with torchaudio's, and tests that it does not depend on the micro-batch."""

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torchaudio.models.wav2vec2 import components

from isobatch.recipes.hubert.network import dropout
from isobatch.recipes.hubert.network.layer import _compiled_after_attention
from support.hubert import build_hubert
from support.stock_hubert import stock_model

NO_DROPOUT = {"dropout": 0, "attention_dropout": 0, "layer_drop": 0}
pytestmark = pytest.mark.filterwarnings("ignore:You are trying to `self.log")


def gradient(module, loss):
    parameters = list(module.parameters())
    found = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
    return torch.cat([values.flatten() for values in found])


def relative_error(left, right):
    return float((left - right).norm() / right.norm())


def stock_copy(module):
    stock = stock_model(module.config.model, 50)
    stock.load_state_dict(module.model.state_dict())
    return stock


def stock_loss(stock, batch, monkeypatch, unmasked_weight=0.0):
    """torchaudio's forward pass, given the batch's masks, under the loss of its own recipe."""
    monkeypatch.setattr(components, "_compute_mask_indices", lambda *arguments, **options: batch.masked)
    masked, unmasked, penalty = stock(batch.waveforms, batch.labels, (batch.frames - 1) * 320 + 400)
    first, second = (cross_entropy(x, torch.zeros(len(x)).long(), reduction="sum") for x in (masked, unmasked))
    return (first + unmasked_weight * second) / len(masked) + 10 * penalty


def row_by_row(module, batch, loss_of):
    parts = [module.split_batch(batch, [row]) for row in range(len(batch.frames))]
    return sum(gradient(module, loss_of(part)) * module.count_targets(part) for part in parts) / batch.masked.sum()


def ragged_batch(data):
    batch = next(iter(data.train_dataloader()))
    frames = batch.frames // torch.arange(1, len(batch.frames) + 1)
    return batch._replace(frames=frames, masked=batch.masked & (torch.arange(batch.masked.size(1)) < frames[:, None]))


@pytest.mark.parametrize(
    ("model", "unmasked_weight"),
    [({}, 0.0), ({}, 0.5), ({"size": "base"}, 0.0), ({"size": "large", "layers": 2}, 0.0)],
    ids=["small", "unmasked", "base", "large"],
)
def test_an_unpadded_batch_gives_torchaudios_loss_and_gradient(model, unmasked_weight, monkeypatch):
    module, data = build_hubert(model=NO_DROPOUT | model, loss={"unmasked_weight": unmasked_weight})
    batch = next(iter(data.train_dataloader()))
    stock = stock_copy(module)
    batch = batch._replace(frames=torch.full_like(batch.frames, 40)).select_rows([0, 1])
    batch = batch._replace(masked=torch.stack([(torch.arange(40) < 22).roll(shift) for shift in (3, 15)]))
    loss = module.training_step(batch, 0)
    expected = stock_loss(stock, batch, monkeypatch, unmasked_weight)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    stock_gradient = gradient(stock, expected)
    assert relative_error(gradient(module, loss), stock_gradient) < 1e-5
    other = batch._replace(masked=batch.masked.roll(1, 1))
    assert relative_error(gradient(module, module.training_step(other, 0)), stock_gradient) > 1e-2


def test_with_dropout_the_gradient_is_that_of_torchaudios_model_given_our_masks(monkeypatch):
    module, data = build_hubert(model={"dropout": 0.2, "attention_dropout": 0.3, "layer_drop": 0})
    batch = next(iter(data.train_dataloader()))
    stock = stock_copy(module)
    batch = batch._replace(frames=torch.full_like(batch.frames, 60)).select_rows([0, 1, 2])
    batch = batch._replace(masked=torch.stack([batch.masked[0].roll(shift) for shift in (0, 7, 19)]))
    keys = dropout.frame_keys(batch.keys, 60)
    sites = iter([0, 1, 4, 6, 7, 8, 10, 11])

    def dropped(x, p, row_keys, site):
        noise = dropout.noise(row_keys, dropout.column_keys(site, x.size(-1), x.device))
        return x * ~(noise <= dropout.threshold(p)) / (1 - p)

    def attention(q, k, v, attn_mask, dropout_p, is_causal):
        site = next(sites)
        row_keys = keys[:, None] * dropout.column_keys(site, q.size(1), q.device)[:, None]
        return dropped((q @ k.mT / q.size(-1) ** 0.5).softmax(-1), dropout_p, row_keys, site + 1) @ v

    found = gradient(module, module.training_step(batch, 0))
    monkeypatch.setattr(functional, "dropout", lambda x, p, *rest: dropped(x, p, keys, next(sites)) if p else x)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", attention)
    assert relative_error(found, gradient(stock, stock_loss(stock, batch, monkeypatch))) < 1e-5
    assert relative_error(gradient(module, module.training_step(batch._replace(keys=batch.keys + 1), 0)), found) > 1e-2


def test_a_step_reads_nothing_back_from_the_device():
    """A meta tensor has no values, so whatever would wait for a GPU raises."""
    module, data = build_hubert(mask={"channel_prob": 0.3}, loss={"unmasked_weight": 0.5})
    # torch 2.8 cannot run the backward pass of weight norm on meta tensors.
    module.model.wav2vec2.encoder.transformer.pos_conv_embed.conv.parametrizations.requires_grad_(False)
    module.to("meta").training_step(ragged_batch(data), 0).backward()
    assert module.model.logit_generator.label_embeddings.grad.is_meta


@pytest.mark.long
def test_compiling_changes_no_gradient():
    plain, data = build_hubert()
    compiled, _ = build_hubert(model={"compile": True})
    found = [gradient(module, module.training_step(ragged_batch(data), 0)) for module in (plain, compiled)]
    assert relative_error(*found) < 1e-5 and _compiled_after_attention.cache_info().currsize


@pytest.mark.parametrize("size", ["small", "base", "large"])
def test_padding_and_other_rows_change_nothing_with_every_randomness_on(size):
    rates = {"layer_drop": 0.5, "dropout": 0.1, "attention_dropout": 0.1}
    model = {"size": size, "layers": 4, "width": 64, "heads": 2, **rates}
    mask = {"channel_prob": 0.3}
    module, data = build_hubert(notional_batch=8, model=model, mask=mask, loss={"unmasked_weight": 0.5})
    batch = ragged_batch(data)
    together = gradient(module, module.training_step(batch, 0))
    assert relative_error(row_by_row(module, batch, lambda part: module.training_step(part, 0)), together) < 1e-5
    assert batch.masked_channels.any()
    assert (
        relative_error(gradient(module, module.training_step(batch._replace(keys=batch.keys + 1), 0)), together) > 1e-2
    )


def test_control_the_stock_model_depends_on_its_padding(monkeypatch):
    module, data = build_hubert(model=NO_DROPOUT)
    batch = ragged_batch(data)
    module.model = stock = stock_copy(module)
    together = gradient(module, stock_loss(stock, batch, monkeypatch))
    assert relative_error(row_by_row(module, batch, lambda part: stock_loss(stock, part, monkeypatch)), together) > 1e-2


def test_layer_drop_is_drawn_per_update_at_its_rate():
    module, data = build_hubert(notional_batch=1, max_updates=60, model={"layers": 4, "layer_drop": 0.25})
    calls = []
    for layer in module.model.wav2vec2.encoder.transformer.layers:
        layer.register_forward_hook(lambda *arguments: calls.append(1))
    for batch in data.train_dataloader():
        module.training_step(batch, 0)
    assert len(calls) / (4 * 60) == pytest.approx(0.75, abs=0.09)


@pytest.mark.gpu
@pytest.mark.parametrize("size", ["small", "base"])
def test_a_gpu_gives_the_cpus_gradient_with_dropout_on(size, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    module, data = build_hubert(notional_batch=8, model={"size": size, "layers": 2})
    batch = ragged_batch(data)
    on_cpu = gradient(module, module.training_step(batch, 0))
    assert relative_error(gradient(module.cuda(), module.training_step(batch, 0)).cpu(), on_cpu) < 1e-4
