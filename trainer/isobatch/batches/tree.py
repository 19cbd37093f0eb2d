"""Walking and rebuilding the containers that batches and step outputs are made of."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor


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


def mapped(node: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """`node` in new containers, with `change` applied to each tensor."""
    if isinstance(node, Tensor):
        return change(node)
    items = children(node)
    return rebuild(node, [mapped(item, change) for item in items.values()]) if items else node
