import copy

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import isobatch
from isobatch.stats import StatsMonitor
from support.toy import Toy


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("16-mixed", 1e-2)])
def test_the_gradient_norm_is_the_whole_batchs_before_clipping_and_the_rate_is_the_one_applied(
    precision, tolerance, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    x, module = torch.randn(24, 4), Toy({"lr": 0.01, "schedule": "one_cycle", "max_updates": 9})
    reference, rows = copy.deepcopy(module), []

    def norm(count):
        reference.zero_grad()
        reference.loss((x[:count], x[:count].sum(1))).backward()
        return float(torch.cat([parameter.grad.flatten() for parameter in reference.parameters()]).norm())

    trainer = isobatch.Trainer(
        max_micro_batch=5,
        max_steps=1,
        accelerator="cpu",
        precision=precision,
        gradient_clip_val=0.01,
        callbacks=[StatsMonitor(rows.append, lambda *plan: None)],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(module, DataLoader(TensorDataset(x, x.sum(1)), 24))
    (row,) = rows
    assert row["trainer/grad_norm"] == pytest.approx(norm(24), rel=tolerance)
    assert row["trainer/grad_norm"] != pytest.approx(norm(5), rel=tolerance)
    assert row["trainer/lr"] == pytest.approx(0.01 / 4) != trainer.optimizers[0].param_groups[0]["lr"]
