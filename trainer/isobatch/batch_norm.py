"""Makes BatchNorm normalise fixed groups of rows, with running statistics that do not depend on the split.

Each call of a layer in a step moves its running statistics once, towards the mean of all its groups' statistics.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isobatch import _compat

Call = tuple[str, int]
"""The name of a BatchNorm layer, and the number of a call of it in the step."""


@dataclass
class GroupStatistics:
    """Holds the sums of some groups' means and variances, each weighted by the group's rows."""

    row_count: int
    mean_sum: Tensor
    variance_sum: Tensor

    def __add__(self, other: "GroupStatistics") -> "GroupStatistics":
        return GroupStatistics(
            self.row_count + other.row_count, self.mean_sum + other.mean_sum, self.variance_sum + other.variance_sum
        )

    def on_host(self) -> "GroupStatistics":
        """Return a copy that can be sent to another rank."""
        return GroupStatistics(self.row_count, self.mean_sum.cpu(), self.variance_sum.cpu())


def normalize_groups(
    x: Tensor, group_rows: int, weight: Tensor | None, bias: Tensor | None, eps: float, running_mean: Tensor | None
) -> tuple[Tensor, GroupStatistics | None]:
    """Return `x` with each run of `group_rows` rows normalised by itself, and the statistics if the layer keeps any."""
    outputs = []
    statistics = None
    for group in x.split(group_rows):
        has_variance = group.numel() > group.shape[1]
        if running_mean is None or not has_variance:
            outputs.append(torch.batch_norm(group, weight, bias, None, None, True, 0, eps, False))
            continue
        # At a momentum of 1, these two receive the group's own mean and unbiased variance.
        mean = torch.zeros_like(running_mean)
        variance = torch.ones_like(running_mean)
        outputs.append(
            torch.batch_norm(group, weight, bias, mean, variance, True, 1, eps, torch.backends.cudnn.enabled)
        )
        own = GroupStatistics(len(group), mean * len(group), variance * len(group))
        statistics = own if statistics is None else statistics + own
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return output, statistics


def add_statistics(totals: dict[Any, GroupStatistics], call: Hashable, statistics: GroupStatistics) -> None:
    """Add one pass's statistics to those of the same call in other passes."""
    totals[call] = totals[call] + statistics if call in totals else statistics


def total_statistics(by_rank: Iterable[Mapping[Call, GroupStatistics]]) -> dict[Call, GroupStatistics]:
    """Return each call's statistics over all ranks."""
    totals: dict[Call, GroupStatistics] = {}
    for rank_statistics in by_rank:
        for call, statistics in rank_statistics.items():
            add_statistics(totals, call, statistics)
    return totals


def update_running_statistics(layers: Mapping[str, Any], by_rank: Iterable[Mapping[Call, GroupStatistics]]) -> None:
    """Move each layer's running statistics as one call on the whole batch would, for each call that it had."""
    totals = total_statistics(by_rank)
    for name, number in sorted(totals):
        layer = layers[name]
        statistics = totals[name, number]
        layer.num_batches_tracked += 1
        momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
        layer.running_mean.lerp_((statistics.mean_sum / statistics.row_count).to(layer.running_mean), momentum)
        layer.running_var.lerp_((statistics.variance_sum / statistics.row_count).to(layer.running_var), momentum)


def training_layers(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the BatchNorm layers that take their statistics from the batch at present."""
    return [
        layer for layer in layers if _compat.is_batch_norm(layer) and (layer.training or layer.running_mean is None)
    ]


@contextmanager
def without_batch_counts(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Keep BatchNorm layers from counting the block's calls, since `update_running_statistics` counts them."""
    buffers = [_compat.buffer_dict(layer) for layer in layers]
    counts = [layer_buffers["num_batches_tracked"] for layer_buffers in buffers]
    for layer_buffers in buffers:
        layer_buffers["num_batches_tracked"] = None
    try:
        yield
    finally:
        for layer_buffers, count in zip(buffers, counts, strict=True):
            layer_buffers["num_batches_tracked"] = count
