"""What micro-batches return, put back together as the whole batch's output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isobatch.batches import tree
from isobatch.batches.cutter import Cuts


def on_host(output: Any) -> Any:
    """`output` without its graph. All but scalars leave the device, where they would pile up."""
    return tree.mapped(output, lambda t: t.detach().to("cpu", copy=True) if t.ndim else t.detach())


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """A value of weight 0 is left out, since the mean of nothing is NaN. Equal values come back exactly."""
    kept = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    if not kept:
        return values[0]
    total, first = sum(weights), kept[0][0]
    if all(not isinstance(value, Tensor) and value == first for value, _ in kept):
        return first
    return sum(_widened(value) * (weight / total) for value, weight in kept)


def merge(outputs: Sequence[Any], cuts: Cuts, weights: Sequence[float]) -> Any:
    """Rows are joined in their order in the batch, real scalars averaged by `weights`, and integer scalars summed.

    Anything else, such as tensors whose padding differs, comes back as a list with an entry per micro-batch.
    """
    first = outputs[0]
    if len(outputs) == 1 or all(isinstance(output, str | bool | None) and output == first for output in outputs):
        return first
    if all(_has_rows(output, rows, first) for output, rows in zip(outputs, cuts, strict=True)):
        order = torch.tensor([row for rows in cuts for row in rows]).argsort()
        if isinstance(first, Tensor):
            return torch.cat(list(outputs))[order]
        joined = [item for output in outputs for item in output]
        return type(first)(joined[row] for row in order.tolist())
    if all(isinstance(output, int | float) or (isinstance(output, Tensor) and not output.ndim) for output in outputs):
        return weighted_mean(outputs, weights) if torch.as_tensor(first).is_floating_point() else sum(outputs)
    fields = [tree.children(output) or {} for output in outputs]
    if fields[0] and all(list(other) == list(fields[0]) for other in fields):
        return tree.rebuild(first, [merge([other[key] for other in fields], cuts, weights) for key in fields[0]])
    return list(outputs)


def _has_rows(output: Any, rows: list[int], first: Any) -> bool:
    if isinstance(output, Tensor):
        return isinstance(first, Tensor) and output.shape == (len(rows), *first.shape[1:])
    is_fields = isinstance(output, tuple) and any(isinstance(item, Tensor) for item in output)
    return tree.is_plain_sequence(output) and type(output) is type(first) and len(output) == len(rows) and not is_fields


def _widened(value: Any) -> Any:
    return value.to(torch.promote_types(value.dtype, torch.float32)) if isinstance(value, Tensor) else value
