"""Reads and writes what one object holds, without looking inside the objects that it holds in turn."""

import argparse
import array
import dis
import inspect
import io
import queue
import sys
import types
import zlib
from collections import deque
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from isobatch import _compat
from isobatch.batches import objects
from isobatch.libraries import is_hugging_face_trainer, is_lightning, top_package

_TOOL_PACKAGES = frozenset(
    {"_thread", "concurrent", "logging", "multiprocessing", "threading", "weakref"}
    | {"isobatch", "isosweep", "lightning", "matplotlib", "rich", "tensorboard", "tensorboardX", "tqdm", "wandb"}
)
_TABLE_PACKAGES = frozenset({"PIL", "datasets", "h5py", "numpy", "pandas", "polars", "pyarrow", "scipy"})
"""The packages whose objects keep data where Python cannot see it, and change their attributes when only read."""
_LOADER_PARTS = ("dataset", "sampler", "batch_sampler", "collate_fn", "generator")
_SAMPLED_ELEMENTS = 4096
_SAMPLED_ROWS = 100_000
_HOOK_ATTRIBUTES = frozenset(name for name in objects.MODULE_ATTRIBUTES if "hook" in name)
_HOOK_ATTRIBUTES |= {_compat.CAPTURING_HOOKS_FLAG}  # A resumed model must add those hooks again.


def package_of(object_class: type) -> str:
    """Return the top package that defines a class. The recipes that come with isobatch count as a user's code."""
    return "" if str(object_class.__module__).startswith("isobatch.recipes") else top_package(object_class)


def is_tool(value: Any) -> bool:
    """Return whether the value serves the run without being a part of its state, as a file, a logger or a lock does."""
    if isinstance(value, nn.Module | dict) or is_lightning(value, "Callback", "LightningDataModule"):
        return package_of(type(value)) in ("isobatch", "isosweep")
    if is_hugging_face_trainer(value):  # Its adapter has given it base classes of ours.
        return False
    if isinstance(value, io.IOBase | types.ModuleType | RemovableHandle):
        return True
    object_class: Any = type(value)
    return _is_tool_class(object_class)


def has_attributes(value: Any) -> bool:
    """Return whether the value is an object whose state is in its attributes."""
    object_class: Any = type(value)
    return _class_has_attributes(object_class)


def is_sequence(value: Any) -> bool:
    """Return whether the value is a list, a deque or a set."""
    return isinstance(value, list | deque | set)


def all_attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes by name, with those in `__slots__`."""
    return objects.slot_values(value) | getattr(value, "__dict__", {})


def own_attributes(value: Any, libraries: tuple[str, ...]) -> dict[str, Any]:
    """Return an object's attributes, without those that its base classes in `libraries` set and save themselves."""
    if isinstance(value, DataLoader):
        return {name: item for name, item in vars(value).items() if name in _LOADER_PARTS}
    object_class: Any = type(value)
    left_out = _names_set_by(object_class, libraries)
    if "torchmetrics" in libraries and hasattr(object_class, "metric_state"):
        left_out = left_out.union(value.metric_state)
    return {name: item for name, item in all_attributes(value).items() if name not in left_out}


def set_attribute(value: Any, name: str, item: Any) -> None:
    """Set an attribute directly, past any `__setattr__` of the object's class."""
    if isinstance(getattr(type(value), name, None), types.MemberDescriptorType):
        object.__setattr__(value, name, item)
    else:
        vars(value)[name] = item


def overwrite(target: Any, values: Any) -> None:
    """Copy values into a tensor or an array, so that whatever shares its memory sees them too."""
    if isinstance(target, np.ndarray):
        np.copyto(target, values)
    elif target.shape != values.shape or target.dtype != values.dtype or target.layout != torch.strided:
        target.data = values.to(target.device, copy=True)
    else:
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(values)


def checksum(value: Any, is_sampled: bool) -> object:
    """Return a value that changes with a tensor's or an array's contents, or with an even sample of them."""
    if isinstance(value, np.ndarray):
        sample = value.flat[:: value.size // _SAMPLED_ELEMENTS + 1] if is_sampled else value
        return value.shape, zlib.crc32(sample.tobytes())
    version = _compat.tensor_version(value)
    if value.layout != torch.strided or value.is_quantized or value.is_meta or value.is_nested:
        return version
    values = value.detach()
    if is_sampled and values.is_contiguous():
        values = values.view(-1)[:: values.numel() // _SAMPLED_ELEMENTS + 1]
    elif is_sampled:
        return value.shape, version
    as_bytes = values.to("cpu", memory_format=torch.contiguous_format, copy=True).view(-1).view(torch.uint8)
    return value.shape, version, zlib.crc32(as_bytes.numpy().data)


def fingerprint(value: Any) -> object:
    """Return a value that changes with a table, a queue or a buffer, which cannot be saved. Any other gives None."""
    if isinstance(value, queue.Queue):
        return list(map(id, value.queue))
    if isinstance(value, bytearray | array.array):
        return zlib.crc32(value)
    if type(value) is np.ndarray and not is_array(value):
        return zlib.crc32(value.flat[:: value.size // _SAMPLED_ROWS + 1].tobytes())
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.DataFrame | pandas.Series):
        return None
    try:
        hashes = pandas.util.hash_pandas_object(value.iloc[:: len(value) // _SAMPLED_ROWS + 1])
    except TypeError:  # A cell holds a list or an array.
        return value.shape
    return value.shape, zlib.crc32(hashes.to_numpy().tobytes())


def is_array(value: Any) -> bool:
    """Return whether the value is a plain tensor, or an array of numbers that is held in memory."""
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufc"
    return type(value) in (Tensor, nn.Parameter)


def size_in_bytes(value: Any) -> int:
    """Return the size of a tensor's or an array's elements."""
    size: int = value.nbytes if isinstance(value, np.ndarray) else value.numel() * value.element_size()
    return size


def is_iterator(value: Any) -> bool:
    """Return whether the value is an iterator, whose position cannot be read."""
    return isinstance(value, Iterator) and not has_attributes(value) and not is_tool(value)


@cache
def _is_tool_class(object_class: type) -> bool:
    if "wraps_users_object" in vars(object_class):
        return False
    return any(
        package_of(base) in _TOOL_PACKAGES or str(base.__module__).startswith("torch.utils.tensorboard")
        for base in object_class.__mro__
    )


@cache
def _class_has_attributes(object_class: type) -> bool:
    if object_class in (types.SimpleNamespace, argparse.Namespace):
        return True
    package = package_of(object_class)
    if package in sys.stdlib_module_names or package in _TABLE_PACKAGES:
        return False
    if package == "torch" and issubclass(object_class, Iterator):  # A loader's iterator has workers and queues.
        return False
    constructors = [vars(base)["__new__"] for base in object_class.__mro__[:-1] if "__new__" in vars(base)]
    return all(isinstance(constructor, staticmethod) for constructor in constructors)  # Any other is compiled code.


@cache
def _names_set_by(object_class: type, libraries: tuple[str, ...]) -> frozenset[str]:
    """Return the attributes that the methods of the class's bases from those libraries assign, and a layer's hooks."""
    names = {"training", *_HOOK_ATTRIBUTES} if issubclass(object_class, nn.Module) else set()
    for base in object_class.__mro__:
        is_one_metric = package_of(base) == "torchmetrics" and base.__name__ not in ("Metric", "MetricCollection")
        if package_of(base) in libraries and not is_one_metric:
            names |= _names_assigned_in(base)
    return frozenset(names - {_compat.HYPERPARAMETERS_ATTRIBUTE})


@cache
def _names_assigned_in(object_class: type) -> set[str]:
    names = set()
    for member in vars(object_class).values():
        function = member.fset if isinstance(member, property) else member
        if isinstance(function, types.FunctionType):
            steps = dis.get_instructions(inspect.unwrap(function))
            names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return names
