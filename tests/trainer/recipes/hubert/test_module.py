"""Tests the module in a Trainer: its precisions, metrics, schedule and probe."""

import numpy as np
import pytest
import torch

from isobatch.units import parse_bytes
from support.hubert import build_hubert
from support.memory import largest_that_fits
from support.training import gap, ours


@pytest.mark.parametrize(
    "precision", ["64-true", "bf16-mixed", "bf16-true", pytest.param("16-mixed", marks=pytest.mark.slow)]
)
def test_each_precision_trains_alike(precision):
    def loss(precision):
        trainer = ours(max_steps=3, max_micro_batch=4, precision=precision, limit_val_batches=0)
        trainer.fit(*build_hubert(notional_batch=8, max_updates=3))
        return float(trainer.callback_metrics["train_loss"])

    assert loss(precision) == pytest.approx(loss("32-true"), rel=1e-5 if precision == "64-true" else 0.03)


def test_accuracy_and_codebook_use_are_the_whole_updates():
    module, data = build_hubert(max_updates=1)
    with torch.no_grad():
        scores, labels, _ = module.predict(next(iter(data.train_dataloader())))
    trainer = ours(max_steps=1, max_micro_batch=1, limit_val_batches=0)
    trainer.fit(module, data)
    logged = trainer.callback_metrics
    predicted = scores.argmax(-1).tolist()
    assert float(logged["train_accuracy"]) == pytest.approx(np.mean(np.equal(predicted, labels.tolist())))
    assert float(logged["train_codebook_use"]) == pytest.approx(len(set(predicted)) / 50)
    assert len(set(predicted[: len(predicted) // 5])) < len(set(predicted))


def test_validation_is_one_mean_over_fixed_masks():
    def validated(max_micro_batch, **config):
        module, data = build_hubert(**config)
        module.load_state_dict(weights)
        return ours(max_micro_batch=max_micro_batch).validate(module, data, verbose=False)[0]

    module, data = build_hubert()
    weights = module.state_dict()
    (batch,) = data.val_dataloader()
    found = validated(1000)
    assert validated(5, seed=1, notional_batch=50) == pytest.approx(found, rel=1e-5)
    counts = np.bincount(np.concatenate([*map(data.corpus.train.labels, range(len(data.corpus.train.rows)))]))
    baseline = -np.log(counts / counts.sum())[batch.labels[batch.masked]].mean()
    assert found["val_baseline_loss"] == pytest.approx(baseline, rel=1e-3)


def test_the_rate_warms_up_and_decays():
    module, _ = build_hubert(max_updates=100, warmup=0.1)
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
        module, data = build_hubert(notional_batch=64, max_updates=3)
        trainer = ours(max_steps=3, **arguments)
        trainer.fit(module, data)
        return module, trainer

    probed, trainer = trained(memory_limit=limit)
    worst = probed.worst_case_batch()
    rows = largest_that_fits(
        lambda: build_hubert()[0], lambda rows: worst.select_rows([0] * rows), parse_bytes(limit), 16
    )
    assert trainer.probe_result.passes <= 4
    assert 0.8 * rows <= trainer.batch_plan.max_micro_batch / probed.example_sizes(worst)[0] < rows + 1 < 16
    by_hand, other = trained(max_micro_batch=trainer.batch_plan.max_micro_batch)
    assert gap(probed, by_hand) == 0
    # Validation is cut only as far as its own memory needs, so it agrees to rounding.
    assert float(trainer.callback_metrics["val_loss"]) == pytest.approx(float(other.callback_metrics["val_loss"]), 1e-6)
