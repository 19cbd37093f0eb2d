"""Opens and copies the objects of a project's own classes that hold tensors, such as a batch or a padded field."""

import argparse
import copy
import sys
import types
from collections.abc import Mapping
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

from isobatch import _compat
from isobatch.libraries import top_package

MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
"""The attributes that every `nn.Module` has, such as its dicts of hooks."""
_INFRASTRUCTURE = frozenset({"isobatch", "isosweep", "lightning", "tensorboard", "torch", "tqdm", "wandb"})
"""Objects of these packages, and of the standard library, hold neither a model's state nor a batch's data."""
_MAX_DEPTH = 8
_MAX_ITEMS_SEARCHED = 20


class _TooDeep(Exception):
    """The object refers to itself, or to far more than data."""


def is_plain_object(value: Any) -> bool:
    """Return whether the value may hold a model's state in its attributes."""
    object_class: Any = type(value)
    return _is_plain_class(object_class) and hasattr(value, "__dict__")


def is_lazy(layer: Any) -> bool:
    """Return whether the layer is still to be set up by its first call."""
    return hasattr(type(layer), "has_uninitialized_params") and layer.has_uninitialized_params()


def holds_data(value: Any) -> bool:
    """Return whether the value is an object that is there to hold tensors or arrays, and not to compute."""
    object_class: Any = type(value)
    if not _is_data_class(object_class):
        return False
    try:
        return _finds_array(value, depth=0)
    except _TooDeep:
        return False


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes by name. Those of a module include its buffers and its submodules."""
    object_class: Any = type(value)
    found = {name: getattr(value, name) for name in _slot_names(object_class) if hasattr(value, name)}
    found |= getattr(value, "__dict__", {})
    if not isinstance(value, nn.Module):
        return found
    own = {name: item for name, item in found.items() if name not in MODULE_ATTRIBUTES}
    return own | _compat.buffer_dict(value) | _compat.submodule_dict(value)


def with_attributes(value: Any, items: Mapping[str, Any]) -> Any:
    """Return a copy of the object that has these attributes."""
    clone = copy.copy(value)
    if isinstance(clone, nn.Module):  # The copy must not share the dicts that hold its buffers and submodules.
        vars(clone).update({name: copy.copy(vars(value)[name]) for name in MODULE_ATTRIBUTES})
        for name, item in items.items():
            setattr(clone, name, item)
        return clone
    set_attributes(clone, items)
    return clone


def slot_values(value: Any) -> dict[str, Any]:
    """Return what a plain object keeps in `__slots__`, by name."""
    object_class: Any = type(value)
    names = _slot_names(object_class) if _is_plain_class(object_class) else ()
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def set_attributes(value: Any, items: Mapping[str, Any]) -> None:
    """Set the attributes, even those of a frozen dataclass."""
    for name, item in items.items():
        object.__setattr__(value, name, item)


def _finds_array(node: Any, depth: int) -> bool:
    if isinstance(node, Tensor | np.ndarray):
        return True
    if depth > _MAX_DEPTH:
        raise _TooDeep
    node_class: Any = type(node)
    if isinstance(node, Mapping):
        items = list(islice(node.values(), _MAX_ITEMS_SEARCHED))
    elif isinstance(node, list | tuple):
        items = list(node[:_MAX_ITEMS_SEARCHED])
    elif _is_data_class(node_class):
        items = list(attributes(node).values())
    else:
        return False
    found = [_finds_array(item, depth + 1) for item in items]  # Every item is searched, so that a cycle shows.
    return any(found)


@cache
def _is_data_class(object_class: Any) -> bool:
    if issubclass(object_class, nn.Module):
        return object_class.forward is nn.Module.forward and not object_class.__module__.startswith("torch.")
    packages = {top_package(base) for base in object_class.__mro__}
    is_callable = any("__call__" in vars(base) for base in object_class.__mro__)
    return _is_plain_class(object_class) and not is_callable and packages.isdisjoint({"numpy", "torch_geometric"})


@cache
def _is_plain_class(object_class: type) -> bool:
    if object_class in (types.SimpleNamespace, argparse.Namespace):
        return True
    if issubclass(object_class, Dataset | Sampler | type):
        return False
    if object_class.__module__.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not any(top_package(base) in _INFRASTRUCTURE for base in object_class.__mro__)


@cache
def _slot_names(object_class: type) -> list[str]:
    members = (item for base in object_class.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType) and name[:2] != "__"]
