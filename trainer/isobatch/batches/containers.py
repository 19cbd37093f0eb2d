"""Walking and rebuilding the containers that batches and step outputs are made of.

What micro-batches return, put back together as the whole batch's output.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isobatch.batches.splitter import Cuts


def is_array(node: Any) -> bool:
    """Whether `node` is a tensor or array with a first dimension."""
    return isinstance(node, Tensor | np.ndarray) and node.ndim > 0


def is_plain_sequence(node: Any) -> bool:
    return isinstance(node, list | tuple) and not hasattr(node, "_fields")


def children(node: Any) -> dict[Any, Any] | None:
    """A container's items by key, field name or index; None for anything else."""
    if isinstance(node, Tensor):
        return None
    if type(node) in (list, tuple):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if isinstance(node, list | tuple):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    return None


def child_path(path: str, node: Any, key: Any) -> str:
    return f"{path}[{key!r}]" if isinstance(node, Mapping) or isinstance(key, int) else f"{path}.{key}"


def rebuild(node: Any, values: Sequence[Any]) -> Any:
    """A container of the same type as `node`, holding `values` in the order of `children(node)`."""
    if isinstance(node, list | tuple):
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    items = dict(zip(children(node) or {}, values, strict=True))
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return type(node)(items)  # type: ignore[call-arg]
    clone = copy.copy(node)
    for key, value in items.items():
        if isinstance(clone, MutableMapping):
            clone[key] = value
        else:
            object.__setattr__(clone, key, value)  # also for frozen dataclasses
    return clone


def tensors(node: Any) -> Iterator[Tensor]:
    if isinstance(node, Tensor):
        yield node
    else:
        for child in (children(node) or {}).values():
            yield from tensors(child)


def map_tensors(node: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """`node` in new containers, with `change` applied to each tensor."""
    if isinstance(node, Tensor):
        return change(node)
    items = children(node)
    return rebuild(node, [map_tensors(item, change) for item in items.values()]) if items else node


def on_host(output: Any) -> Any:
    """`output` without its graph. All but scalars leave the device, where they would pile up."""
    return map_tensors(output, lambda t: t.detach().to("cpu", copy=True) if t.ndim else t.detach())


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """A value of weight 0 is left out, since the mean of nothing is NaN. Equal values come back exactly."""
    kept = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    if not kept:
        return values[0]
    total, first = sum(weights), kept[0][0]
    if all(not isinstance(value, Tensor) and value == first for value, _ in kept):
        return first
    return sum(_widened(value) * (weight / total) for value, weight in kept)


def merge_outputs(outputs: Sequence[Any], cuts: Cuts, weights: Sequence[float]) -> Any:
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
    fields = [children(output) or {} for output in outputs]
    if fields[0] and all(list(other) == list(fields[0]) for other in fields):
        return rebuild(first, [merge_outputs([other[key] for other in fields], cuts, weights) for key in fields[0]])
    return list(outputs)


def _has_rows(output: Any, rows: list[int], first: Any) -> bool:
    if isinstance(output, Tensor):
        return isinstance(first, Tensor) and output.shape == (len(rows), *first.shape[1:])
    is_fields = isinstance(output, tuple) and any(isinstance(item, Tensor) for item in output)
    return is_plain_sequence(output) and type(output) is type(first) and len(output) == len(rows) and not is_fields


def _widened(value: Any) -> Any:
    return value.to(torch.promote_types(value.dtype, torch.float32)) if isinstance(value, Tensor) else value


mapped = map_tensors  # OLD NAME
