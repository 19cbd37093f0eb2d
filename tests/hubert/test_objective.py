"""The recipe's loss against torchaudio's own, and its independence of the micro-batch."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torchaudio.models.wav2vec2 import components

from isobatch.recipes.hubert import build
from isobatch.recipes.hubert.data import span_mask
from isobatch.recipes.hubert.network import attention as dropout
from isobatch.recipes.hubert.network import encoder
from isobatch.recipes.hubert.network.weights import stock_model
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


def stock_twin(module):
    stock = stock_model(module.config.model, 50)
    stock.load_state_dict(module.model.state_dict())
    return stock


def stock_loss(stock, batch, monkeypatch, unmasked_weight=0.0):
    """torchaudio's forward pass, given the batch's masks, under the loss of its own recipe."""
    monkeypatch.setattr(components, "_compute_mask_indices", lambda *arguments, **options: batch.masked)
    masked, unmasked, penalty = stock(batch.waveforms, batch.labels, (batch.frames - 1) * 320 + 400)
    first, second = (cross_entropy(x, torch.zeros(len(x)).long(), reduction="sum") for x in (masked, unmasked))
    return (first + unmasked_weight * second) / len(masked) + 10 * penalty


@pytest.mark.parametrize(
    ("model", "unmasked_weight"),
    [({}, 0.0), ({}, 0.5), ({"size": "base"}, 0.0), ({"size": "large", "layers": 2}, 0.0)],
    ids=["small", "unmasked", "base", "large"],
)
def test_an_unpadded_batch_gives_torchaudios_loss_and_gradient(model, unmasked_weight, monkeypatch):
    module, data = recipe(model=NO_DROPOUT | model, loss={"unmasked_weight": unmasked_weight})
    batch, stock = next(iter(data.train_dataloader())), stock_twin(module)
    batch = batch._replace(frames=torch.full_like(batch.frames, 40)).rows([0, 1])
    batch = batch._replace(masked=torch.stack([(torch.arange(40) < 22).roll(shift) for shift in (3, 15)]))
    loss, expected = module.training_step(batch, 0), stock_loss(stock, batch, monkeypatch, unmasked_weight)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    theirs = gradient(stock, expected)
    assert relative(gradient(module, loss), theirs) < 1e-5
    other = batch._replace(masked=batch.masked.roll(1, 1))
    assert relative(gradient(module, module.training_step(other, 0)), theirs) > 1e-2


def test_with_dropout_the_gradient_is_that_of_torchaudios_model_given_our_masks(monkeypatch):
    module, data = recipe(model={"dropout": 0.2, "attention_dropout": 0.3, "layer_drop": 0})
    batch, stock = next(iter(data.train_dataloader())), stock_twin(module)
    batch = batch._replace(frames=torch.full_like(batch.frames, 60)).rows([0, 1, 2])
    batch = batch._replace(masked=torch.stack([batch.masked[0].roll(shift) for shift in (0, 7, 19)]))
    keys, sites = dropout.frame_keys(batch.keys, 60), iter([0, 1, 4, 6, 7, 8, 10, 11])

    def dropped(x, p, lines, site):
        noise = dropout.noise(lines, dropout.column_keys(site, x.size(-1), x.device))
        return x * ~(noise <= dropout.threshold(p)) / (1 - p)

    def attention(q, k, v, attn_mask, dropout_p, is_causal):
        lines = keys[:, None] * dropout.column_keys(site := next(sites), q.size(1), q.device)[:, None]
        return dropped((q @ k.mT / q.size(-1) ** 0.5).softmax(-1), dropout_p, lines, site + 1) @ v

    found = gradient(module, module.training_step(batch, 0))
    monkeypatch.setattr(functional, "dropout", lambda x, p, *rest: dropped(x, p, keys, next(sites)) if p else x)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", attention)
    assert relative(found, gradient(stock, stock_loss(stock, batch, monkeypatch))) < 1e-5
    assert relative(gradient(module, module.training_step(batch._replace(keys=batch.keys + 1), 0)), found) > 1e-2


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_dropout_has_its_rate_and_no_pattern(p):
    keys, ones = dropout.frame_keys(torch.arange(4), 500).flatten(), torch.ones(2000, 256)
    first, second = (
        dropout.zeroed(ones, dropout.noise(keys, dropout.column_keys(site, 256, ones.device)), dropout.threshold(p))
        for site in (0, 1)
    )
    assert float(1 - first.mean()) == pytest.approx(p, abs=0.003)
    for one, other in (
        (first, second),
        (first[1:], first[:-1]),
        (first[:, 1:], first[:, :-1]),
        (first[500:], first[:-500]),
    ):
        assert abs(torch.corrcoef(torch.stack([one.flatten(), other.flatten()]))[0, 1]) < 0.01


def test_a_step_reads_nothing_back_from_the_device():
    """A meta tensor has no values, so whatever would wait for a GPU raises."""
    module, data = recipe(mask={"channel_prob": 0.3}, loss={"unmasked_weight": 0.5})
    module.to("meta").training_step(ragged(data), 0).backward()
    assert module.model.logit_generator.label_embeddings.grad.is_meta


@pytest.mark.parametrize(
    "precision", ["64-true", "bf16-mixed", "bf16-true", pytest.param("16-mixed", marks=pytest.mark.slow)]
)
def test_each_precision_trains_alike(precision):
    def loss(precision):
        trainer = ours(max_steps=3, max_micro_batch=4, precision=precision, limit_val_batches=0)
        trainer.fit(*recipe(notional_batch=8, max_updates=3))
        return float(trainer.callback_metrics["train_loss"])

    assert loss(precision) == pytest.approx(loss("32-true"), rel=1e-5 if precision == "64-true" else 0.03)


@pytest.mark.slow
def test_compiling_changes_no_gradient():
    (plain, data), (compiled, _) = recipe(), recipe(model={"compile": True})
    found = [gradient(module, module.training_step(ragged(data), 0)) for module in (plain, compiled)]
    assert relative(*found) < 1e-5 and encoder._compiled.cache_info().currsize


def test_accuracy_and_codebook_use_are_the_whole_updates():
    module, data = recipe(max_updates=1)
    with torch.no_grad():
        scores, labels, _ = module.predict(next(iter(data.train_dataloader())))
    trainer = ours(max_steps=1, max_micro_batch=1, limit_val_batches=0)
    trainer.fit(module, data)
    logged, predicted = trainer.callback_metrics, scores.argmax(-1).tolist()
    assert float(logged["train_accuracy"]) == pytest.approx(np.mean(np.equal(predicted, labels.tolist())))
    assert float(logged["train_codebook_use"]) == pytest.approx(len(set(predicted)) / 50)
    assert len(set(predicted[: len(predicted) // 5])) < len(set(predicted))


def row_by_row(module, batch, loss_of):
    parts = [module.split_batch(batch, [row]) for row in range(len(batch.frames))]
    return sum(gradient(module, loss_of(part)) * module.count_targets(part) for part in parts) / batch.masked.sum()


def ragged(data):
    batch = next(iter(data.train_dataloader()))
    frames = batch.frames // torch.arange(1, len(batch.frames) + 1)
    return batch._replace(frames=frames, masked=batch.masked & (torch.arange(batch.masked.size(1)) < frames[:, None]))


@pytest.mark.parametrize("size", ["small", "base", "large"])
def test_padding_and_batch_mates_change_nothing_with_every_randomness_on(size):
    rates = {"layer_drop": 0.5, "dropout": 0.1, "attention_dropout": 0.1}
    model, mask = {"size": size, "layers": 4, "width": 64, "heads": 2, **rates}, {"channel_prob": 0.3}
    module, data = recipe(notional_batch=8, model=model, mask=mask, loss={"unmasked_weight": 0.5})
    batch = ragged(data)
    together = gradient(module, module.training_step(batch, 0))
    assert relative(row_by_row(module, batch, lambda part: module.training_step(part, 0)), together) < 1e-5
    assert batch.masked_channels.any()
    assert relative(gradient(module, module.training_step(batch._replace(keys=batch.keys + 1), 0)), together) > 1e-2


def test_control_the_stock_model_depends_on_its_padding(monkeypatch):
    module, data = recipe(model=NO_DROPOUT)
    batch = ragged(data)
    module.model = stock = stock_twin(module)
    together = gradient(module, stock_loss(stock, batch, monkeypatch))
    assert relative(row_by_row(module, batch, lambda part: stock_loss(stock, part, monkeypatch)), together) > 1e-2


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
    counts = np.bincount(np.concatenate([*map(data.corpus.train.labels, range(len(data.corpus.train.rows)))]))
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


@pytest.mark.gpu
@pytest.mark.parametrize("size", ["small", "base"])
def test_a_gpu_gives_the_cpus_gradient_with_dropout_on(size, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    module, data = recipe(notional_batch=8, model={"size": size, "layers": 2})
    batch = ragged(data)
    on_cpu = gradient(module, module.training_step(batch, 0))
    assert relative(gradient(module.cuda(), module.training_step(batch, 0)).cpu(), on_cpu) < 1e-4
