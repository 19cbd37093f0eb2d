import copy

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import isobatch
from support.toy import Toy
from support.training import Classifier, fitted, ours, plain, table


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
        callbacks=[isobatch.StatsMonitor(rows.append, lambda *plan: None)],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(module, DataLoader(TensorDataset(x, x.sum(1)), 24))
    (row,) = rows
    assert row["trainer/grad_norm"] == pytest.approx(norm(24), rel=tolerance)
    assert row["trainer/grad_norm"] != pytest.approx(norm(5), rel=tolerance)
    assert row["trainer/lr"] == pytest.approx(0.01 / 4) != trainer.optimizers[0].param_groups[0]["lr"]


class Validating(Classifier):
    def validation_step(self, batch, batch_idx):
        loss = self.training_step(batch, batch_idx)
        self.log_dict({"val_loss": loss, "val_perplexity": (5 * loss).exp()})


def test_stats_describe_the_latest_fit_also_after_a_validation():
    trainer = ours(max_micro_batch=7)
    before = trainer.stats
    module = fitted(trainer, Validating, DataLoader(table(97), 40))
    trainer.validate(module, DataLoader(table(), 40), verbose=False)
    assert (before.units_seen, before.micro_batches, before.noise_scale) == (0, 0, None)
    assert (trainer.stats.units_seen, trainer.stats.micro_batches) == (2 * 97, 3)
    assert trainer.stats.gradient_norm > 0


def test_a_logged_value_with_no_exact_way_is_refused_unless_another_is_the_objective():
    class LogsAMedian(Validating):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("val_median", self.net(batch[0]).repeat(1, 100).median())

    def validate(objective, **options):
        trainer = ours(**options)
        if objective is not None:
            trainer.check_logged_value(objective)
        trainer.validate(LogsAMedian(), DataLoader(table(), 97), verbose=False)
        return trainer.stats.split_dependent_logs

    assert validate(None) == set()
    for objective in (None, "val_median"):
        with pytest.raises(isobatch.InexactSplitError, match="val_median"):
            validate(objective, memory_limit=40_000)
    with pytest.warns(isobatch.SplitWarning, match="val_median"):
        assert validate("val_loss", memory_limit=40_000) == {"val_median"}
        assert validate(None, memory_limit=40_000, require_exact=False) == {"val_median"}


def test_the_monitor_reports_the_plan_once_and_stats_at_the_trainers_interval():
    rows, plans = [], []
    monitor = isobatch.StatsMonitor(on_stats=rows.append, on_plan=lambda text, fields: plans.append((text, fields)))
    fitted(ours(callbacks=[monitor], log_every_n_steps=2), Classifier, DataLoader(table(80), 40))
    ((text, fields),) = plans
    assert text == "notional 40 = micro-batch 40 x 1 step x 1 device, whole"
    assert fields["probe.passes"] > 0
    assert [(row["trainer/global_step"], row["trainer/data_seen"]) for row in rows] == [(1, 40), (2, 80), (4, 160)]


def test_the_monitor_refuses_lightnings_trainer():
    with pytest.raises(isobatch.UsageError, match=r"isobatch\.Trainer"):
        fitted(plain(callbacks=[isobatch.StatsMonitor(print, print)]), Classifier, DataLoader(table(), 40))
