"""Gives every rank's torchmetrics the rows that the other ranks have run, under `hide_ranks`.

Between steps, each rank's metrics thus hold what one device's would. A hook may update, read or reset them at will,
and they are never synced.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from isobatch import _compat
from isobatch.batches import containers
from isobatch.distributed import Ranks
from isobatch.libraries import Metric, is_metric, loaded, metrics_among

_COMBINATIONS = {"dim_zero_sum": torch.add, "dim_zero_max": torch.maximum, "dim_zero_min": torch.minimum}
"""The function that combines two ranks' totals, by the name of torchmetrics' `dist_reduce_fx` for that state."""


@dataclass
class _State:
    """Holds a metric's totals and its number of updates, or what a batch has added to those."""

    totals: dict[str, Any]
    update_count: int


class MetricTotals:
    """Remembers the state of the metrics among `layers` before a batch, which is the same on all ranks."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        self._metrics = metrics_among(layers)
        self._before = {name: _copy_state(metric) for name, metric in self._metrics.items()}

    def names_that_cannot_be_added(self) -> list[str]:
        """Return the metrics that the batch has changed in a way that `add_up` cannot repeat."""
        return [
            name
            for name, metric in self._changed().items()
            if metric.update_count < self._before[name].update_count or not _can_be_added(metric)
        ]

    def add_up(self, ranks: Ranks) -> None:
        """Add what the batch has added on each rank to the metrics of all. All ranks must call it."""
        if not self._metrics:
            return
        own = {name: _additions(metric, self._before[name]) for name, metric in self._changed().items()}
        by_rank = ranks.gather(own)
        for name, metric in self._metrics.items():
            if additions := [each[name] for each in by_rank if name in each]:
                _set_sum(metric, self._before[name], additions)

    def _changed(self) -> dict[str, Metric]:
        metrics = self._metrics.items()
        return {name: metric for name, metric in metrics if metric.update_count != self._before[name].update_count}


def _copy_state(metric: Metric) -> _State:
    states = metric.metric_state.items()
    totals = {key: total.clone() if isinstance(total, Tensor) else list(total) for key, total in states}
    return _State(totals, metric.update_count)


def _combinations(metric: Metric) -> dict[str, Any]:
    """Return the function that combines two ranks' values of each of the metric's totals, or None if there is none."""
    known = {loaded("torchmetrics.utilities.data", name): function for name, function in _COMBINATIONS.items()}
    return {key: known.get(reduction) for key, reduction in _compat.metric_reductions(metric).items()}


def _can_be_added(metric: Metric) -> bool:
    """Return whether each total is a sum or an extreme, or a list for which it is no matter how the rows are cut."""
    hides_lists = type(metric).__module__.startswith("torchmetrics") and not is_metric(metric, "CatMetric")
    combinations = _combinations(metric)
    return all(
        combinations[key] and total.dtype != torch.bool if isinstance(total, Tensor) else hides_lists
        for key, total in metric.metric_state.items()
    )


def _additions(metric: Metric, before: _State) -> _State:
    """Return what this rank's rows have added to the metric, on the host."""
    combinations = _combinations(metric)
    added: dict[str, Any] = {}
    for key, total in metric.metric_state.items():
        if not isinstance(total, Tensor):
            added[key] = total[len(before.totals[key]) :]
        elif combinations[key] is torch.add:
            added[key] = total - before.totals[key]
        else:
            added[key] = total
    on_host = containers.map_tensors(added, lambda tensor: tensor.detach().to("cpu", copy=True))
    return _State(on_host, metric.update_count - before.update_count)


def _set_sum(metric: Metric, before: _State, additions: list[_State]) -> None:
    """Give the metric its state before the batch, and then each rank's additions in turn."""
    combinations = _combinations(metric)
    list_device = "cpu" if metric.compute_on_cpu else metric.device
    totals = {}
    for key, total in before.totals.items():
        parts = [each.totals[key] for each in additions]
        if isinstance(total, Tensor):
            totals[key] = reduce(combinations[key], [part.to(total.device) for part in parts], total)
        else:
            items = [item for part in parts for item in part]
            totals[key] = total + containers.map_tensors(items, lambda tensor: tensor.to(list_device))
    _compat.set_metric_state(metric, totals, before.update_count + max(each.update_count for each in additions))
