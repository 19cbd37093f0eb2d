"""What a run depends on that Lightning's checkpoint leaves out."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torchmetrics import Metric

from isobatch.batches import tree
from isobatch.step.ranks import Ranks


def module_state(module: LightningModule, ranks: Ranks) -> dict[str, Any]:
    """All ranks must call it, since each has seen its own rows."""
    metrics = {
        name: (layer._update_count, tree.mapped(layer.metric_state, lambda tensor: tensor.detach().cpu()))
        for name, layer in module.named_modules()
        if isinstance(layer, Metric) and layer.update_called
    }
    return {
        "frozen": [name for name, parameter in module.named_parameters() if not parameter.requires_grad],
        "evaluating": [name for name, layer in module.named_modules() if not layer.training],
        "generators": {name: item.get_state() for name, item in vars(module).items() if type(item) is torch.Generator},
        "metrics": ranks.gather(metrics),
    }


def restore_module(module: LightningModule, ranks: Ranks, saved: dict[str, Any]) -> None:
    frozen, evaluating = set(saved["frozen"]), set(saved["evaluating"])
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in frozen)
    for name, state in saved["generators"].items():
        if (generator := getattr(module, name, None)) is not None and len(generator.get_state()) == len(state):
            generator.set_state(state)
    for name, layer in module.named_modules():
        layer.training = name not in evaluating
        if isinstance(layer, Metric):
            shares = saved["metrics"][ranks.rank :: ranks.size]  # the number of ranks may have changed
            _restore_metric(layer, [share[name] for share in shares if name in share])


def _restore_metric(metric: Metric, shares: list[tuple[int, dict[str, Any]]]) -> None:
    Metric.reset(metric)
    for number, (updates, saved) in enumerate(shares):
        state = tree.mapped(saved, lambda tensor: tensor.to(metric.device, copy=True))
        if number:
            metric._reduce_states(state)
        else:
            vars(metric).update(state, _update_count=updates)


def epoch_totals(trainer: Any) -> dict[str, tuple[torch.Tensor, torch.Tensor | None]]:
    """The running sums behind `self.log(..., on_epoch=True)` in training."""
    return {
        key: (item.value, getattr(item, "cumulated_batch_size", None))
        for key, item in trainer.fit_loop.epoch_loop._results.items()
        if item.is_tensor and item.meta.on_epoch and not item.has_reset
    }


def add_epoch_totals(trainer: Any, saved: dict[str, Any]) -> None:
    """Lightning makes a running sum when it is first logged to. Those that now exist are taken out of `saved`."""
    results = trainer.fit_loop.epoch_loop._results
    for key in saved.keys() & results.keys():
        item, (value, weight) = results[key], saved.pop(key)
        value = value.to(item.value.device)
        if item.meta.is_mean_reduction:
            item.value = item.value + value
            item.cumulated_batch_size = item.cumulated_batch_size + weight.to(value.device)
        elif not item.meta.is_sum_reduction:
            item.value = item.meta.reduce_fx(item.value, value)
        elif trainer.is_global_zero:
            item.value = item.value + value
