"""Saves and restores the state of a module and its optimizers that Lightning's checkpoint leaves out."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from isobatch import _compat, rng
from isobatch.adapters.lightning._compat import is_overridden
from isobatch.batches import containers
from isobatch.distributed import Ranks


def module_state(module: LightningModule, ranks: Ranks) -> dict[str, Any]:
    """Return the module's frozen parameters, its layers in eval mode, its generators and its torchmetrics.

    All ranks must call it, because each one's metrics have seen only its own rows.
    """
    metrics = {}
    for name, layer in module.named_modules():
        if isinstance(layer, Metric) and layer.update_called:
            state = containers.map_tensors(layer.metric_state, lambda tensor: tensor.detach().cpu())
            metrics[name] = (layer.update_count, state)
    generators = {name: value for name, value in vars(module).items() if type(value) is torch.Generator}
    return {
        "frozen": [name for name, parameter in module.named_parameters() if not parameter.requires_grad],
        "evaluating": [name for name, layer in module.named_modules() if not layer.training],
        "generators": {name: generator.get_state() for name, generator in generators.items()},
        "metrics": ranks.gather(metrics),
    }


def restore_module_state(module: LightningModule, ranks: Ranks, saved: dict[str, Any]) -> None:
    """Give the module what `module_state` returned, even if that was on another number of ranks."""
    frozen = set(saved["frozen"])
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in frozen)

    for name, state in saved["generators"].items():
        if (generator := getattr(module, name, None)) is not None:
            rng.set_generator_state(generator, state)

    evaluating = set(saved["evaluating"])
    # The saved ranks are dealt out among the present ones, so that each one's metrics are counted once.
    rank_metrics = saved["metrics"][ranks.rank :: ranks.size]
    for name, layer in module.named_modules():
        layer.training = name not in evaluating
        _compat.restore_pruning_hooks(layer)
        if isinstance(layer, Metric):
            _restore_metric(layer, [metrics[name] for metrics in rank_metrics if name in metrics])


def _restore_metric(metric: Metric, saved: list[tuple[int, dict[str, Any]]]) -> None:
    """Reset the metric, and merge into it the saved states of any number of ranks."""
    Metric.reset(metric)
    for index, (update_count, saved_state) in enumerate(saved):
        state = containers.map_tensors(saved_state, lambda tensor: tensor.to(metric.device, copy=True))
        if index == 0:
            _compat.set_metric_state(metric, state, update_count)
        else:
            _compat.merge_metric_state(metric, state)


def weights_that_fit(module: LightningModule, saved: dict[str, Any]) -> dict[str, Any]:
    """Return the module's state dict, with each saved weight for which it has one of the same name and shape."""
    weights = module.state_dict()
    for name in weights.keys() & saved.keys():
        if getattr(weights[name], "shape", None) == getattr(saved[name], "shape", None):
            weights[name] = saved[name]
    return weights


def lasting_gradients(module: LightningModule) -> dict[str, Tensor]:
    """Return the gradients by name, if the module zeroes them itself, and so may add them up over several batches."""
    if module.automatic_optimization and not is_overridden("optimizer_zero_grad", module):
        return {}
    return {name: parameter.grad for name, parameter in module.named_parameters() if parameter.grad is not None}


def restore_gradients(module: LightningModule, saved: dict[str, Tensor]) -> None:
    """Give the module what `lasting_gradients` returned."""
    for name, parameter in module.named_parameters():
        if name in saved:
            parameter.grad = saved[name].to(parameter.device, copy=True)
