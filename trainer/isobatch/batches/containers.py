"""Walks and rebuilds the nested containers that batches and step outputs are made of.

A container is a list, a tuple, a named tuple, a mapping, a dataclass, or any other object that holds tensors. A node is
a container or anything inside one.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from isobatch.batches import objects


def tensors(node: Any) -> Iterator[Tensor]:
    """Yield every tensor in `node`, however deeply it is nested."""
    if isinstance(node, Tensor):
        yield node
    else:
        for child in (children(node) or {}).values():
            yield from tensors(child)


def leaves(node: Any, is_leaf: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Yield everything in `node` that is no container, or with `is_leaf` the outermost nodes that it accepts."""
    if is_leaf is not None and is_leaf(node):
        yield node
    elif (items := children(node)) is not None:
        for child in items.values():
            yield from leaves(child, is_leaf)
    elif is_leaf is None:
        yield node


def map_leaves(node: Any, function: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """Return `node` in new containers of the same types, with `function` applied to each of its `leaves`."""
    if is_leaf is not None and is_leaf(node):
        return function(node)
    items = children(node)
    if items is None and is_leaf is None:
        return function(node)
    return rebuild(node, [map_leaves(item, function, is_leaf) for item in items.values()]) if items else node


def map_tensors(node: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return `node` in new containers of the same types, with `function` applied to each tensor."""
    if isinstance(node, Tensor):
        return function(node)
    items = children(node)
    return rebuild(node, [map_tensors(item, function) for item in items.values()]) if items else node


def children(node: Any) -> dict[Any, Any] | None:
    """Return a container's items by key, field name or index. Return None if `node` is no container."""
    if isinstance(node, Tensor):
        return None
    if type(node) in (list, tuple):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return objects.attributes(node)
    if isinstance(node, list | tuple):  # A named tuple, or another subclass.
        keys = getattr(node, "_fields", range(len(node)))
        return dict(zip(keys, node, strict=True))
    return objects.attributes(node) if objects.holds_data(node) else None


def rebuild(node: Any, values: Sequence[Any]) -> Any:
    """Return a container of the same type as `node` that holds `values`, given in the order of `children(node)`."""
    if isinstance(node, list | tuple):
        is_named_tuple = hasattr(node, "_fields")
        return type(node)(*values) if is_named_tuple else type(node)(values)
    items = dict(zip(children(node) or {}, values, strict=True))
    if not isinstance(node, Mapping):
        return objects.with_attributes(node, items)
    if not isinstance(node, MutableMapping):
        return type(node)(items)  # type: ignore[call-arg]
    clone = copy.copy(node)
    for key, value in items.items():
        clone[key] = value
    return clone


def refill(container: Any, items: Any) -> None:
    """Replace the contents of a dict, a list, a deque or a set."""
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def child_path(path: str, node: Any, key: Any) -> str:
    """Return how Python code would refer to a child of the container at `path`, such as `batch['x']` or `batch.x`."""
    if isinstance(node, Mapping) or isinstance(key, int):
        return f"{path}[{key!r}]"
    return f"{path}.{key}"


def is_array(node: Any) -> bool:
    """Return whether `node` is a tensor or a NumPy array with at least one dimension."""
    return isinstance(node, Tensor | np.ndarray) and node.ndim > 0


def is_plain_sequence(node: Any) -> bool:
    """Return whether `node` is a list or a tuple, but not a named tuple."""
    return isinstance(node, list | tuple) and not hasattr(node, "_fields")
