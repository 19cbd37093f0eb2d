"""Turns an attribute's value into tensors and plain values, and back, without pickling it.

A plain value stands for itself. Any other becomes a dict whose "kind" says how to make it again. A class is named, and
is looked for only among those that are loaded already.
"""

import copy
import datetime
import enum
import random
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isobatch import libraries, rng
from isobatch.attributes import contents
from isobatch.batches import containers

PLAIN_TYPES = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
MISSING: Any = object()
"""The marker for no value. Decoding gives it for what was left out, unless the present run has made that again."""

_LEFT_OUT = {"kind": "left out"}
_STANDARD_CLASSES = (int, float, str, list, tuple, dict, set, frozenset, deque, Counter, OrderedDict, defaultdict)
_TIMES = {"datetime": datetime.datetime, "date": datetime.date}


def name_of(definition: Any) -> str:
    """Return the name under which a class or a function is stored."""
    is_builtin = isinstance(definition, types.BuiltinFunctionType)
    return f"{definition.__module__}:{definition.__name__ if is_builtin else definition.__qualname__}"


class KnownObjects:
    """Holds the objects that every attempt makes for itself before it trains, by a path that is the same in all."""

    def __init__(self) -> None:
        self.by_path: dict[str, Any] = {}
        self.paths: dict[int, str] = {}
        self.classes: dict[str, type] = {}
        """The known objects' classes, by name. A class defined inside a function can be found in no other way."""

    def add(self, path: str, value: Any) -> str:
        """Add an object, and return its path, which is lengthened if two keys print alike."""
        while path in self.by_path:
            path += "'"
        self.by_path[path] = value
        self.paths[id(value)] = path
        self.classes.setdefault(name_of(type(value)), type(value))
        return path

    def remove(self, path: str) -> None:
        """Forget an object."""
        del self.paths[id(self.by_path.pop(path))]

    def find_definition(self, name: str) -> Any:
        """Return the class or function of that name, or `MISSING`. A function must be the user's own or a layer's."""
        module_name, _, qualified_name = name.partition(":")
        module = sys.modules.get(module_name)
        found: Any = reduce(lambda owner, part: getattr(owner, part, MISSING), qualified_name.split("."), module)
        found = self.classes.get(name, found)
        if isinstance(found, type):
            is_standard = contents.package_of(found) in sys.stdlib_module_names
            return found if not is_standard or found in _STANDARD_CLASSES or _has_dict(found) else MISSING
        if isinstance(found, types.FunctionType) and found.__module__.partition(".")[0] not in sys.stdlib_module_names:
            is_users = not libraries.is_installed(found.__code__.co_filename)
            return found if is_users or found.__module__ == "torch.nn.functional" else MISSING
        is_operator = isinstance(found, types.BuiltinFunctionType) and str(found.__module__).startswith("torch")
        return found if is_operator else MISSING


class Encoder:
    """Encodes values that may refer to each other. Tensors of more than `max_bytes` are left out.

    Attributes:
        left_out: The objects that could not be encoded.
        encoded_bytes: The size of the tensors and arrays so far.
    """

    def __init__(self, known: KnownObjects, weights: Mapping[str, Tensor], max_bytes: float) -> None:
        self.left_out: list[Any] = []
        self.encoded_bytes = 0
        self._known = known
        self._max_bytes = max_bytes
        self._weights = weights
        self._weight_names = {_memory_of(weight): name for name, weight in weights.items()}
        self._numbers: dict[int, tuple[int, Any]] = {}
        """The number of each object that has been encoded, with the object, which keeps its id from being reused."""

    def encode(self, value: Any) -> Any:
        """Return the value in types that a checkpoint can hold."""
        if type(value) in PLAIN_TYPES:
            return value
        if id(value) in self._known.paths:
            return {"kind": "known", "path": self._known.paths[id(value)]}
        if id(value) in self._numbers:
            return {"kind": "repeated", "number": self._numbers[id(value)][0]}
        encoded = None
        if not contents.is_tool(value):
            encoded = self._encode_constant(value) or self._encode_mutable(value)
        return self.leave_out(value) if encoded is None else encoded

    def leave_out(self, value: Any) -> dict[str, str]:
        """Take note that a value cannot be encoded, and return what stands for it."""
        self.left_out.append(value)
        return _LEFT_OUT

    def encode_array(self, array: Any) -> Any:
        """Return a copy of a tensor's or an array's values on the host, or None if it is too large."""
        size = contents.size_in_bytes(array)
        if size > self._max_bytes:
            return None
        self.encoded_bytes += size
        if isinstance(array, np.ndarray):
            return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
        return array.detach().to("cpu", copy=True)

    def _encode_constant(self, value: Any) -> dict[str, Any] | None:
        if isinstance(value, enum.Enum):
            return self._with_class(value, {"kind": "member", "name": value.name})
        if isinstance(value, np.generic) and type(value.item()) in PLAIN_TYPES:
            return {"kind": "scalar", "dtype": value.dtype.str, "value": value.item()}
        if type(value) is np.ndarray and value.dtype.kind in "US":
            return {"kind": "texts", "value": value.tolist()}
        if isinstance(value, Path):
            return {"kind": "path", "value": str(value)}
        if type(value) in _TIMES.values():
            return {"kind": type(value).__name__, "value": value.isoformat()}
        if type(value) is datetime.timedelta:
            return {"kind": "timedelta", "value": value.total_seconds()}
        if isinstance(value, tuple | frozenset):
            return self._with_class(value, {"kind": "tuple", "items": [self.encode(item) for item in value]})
        if isinstance(value, types.MethodType) and id(value.__self__) in self._known.paths:
            if getattr(value.__self__, value.__name__, None) == value:
                return {"kind": "method", "owner": self.encode(value.__self__), "name": value.__name__}
        elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            is_found = self._known.find_definition(name_of(value)) is value
            return {"kind": "definition", "name": name_of(value)} if is_found else None
        return None

    def _encode_mutable(self, value: Any) -> dict[str, Any] | None:
        number = len(self._numbers)
        self._numbers[id(value)] = (number, value)
        left_out_before = len(self.left_out)
        if contents.is_array(value):
            encoded = self._encode_new_array(value)
        elif rng.is_generator(value):
            encoded = _encode_generator(value)
        else:
            encoded = self._encode_holder(value)
        if encoded is None:
            del self._numbers[id(value)]
            return None
        return encoded | {"number": number, "is_partial": len(self.left_out) > left_out_before}

    def _encode_new_array(self, array: Any) -> dict[str, Any] | None:
        name = self._weight_names.get(_memory_of(array)) if type(array) is Tensor and array.numel() else None
        if name is not None and self._weights[name] is not array:
            return {"kind": "view", "weight": name}
        values = self.encode_array(array)
        if values is None:
            return None
        if isinstance(array, np.ndarray):
            return {"kind": "array", "value": values}
        return {
            "kind": "parameter" if isinstance(array, nn.Parameter) else "tensor",
            "value": values,
            "is_on_host": array.device.type == "cpu",
            "requires_grad": array.requires_grad and array.is_leaf,
        }

    def _encode_holder(self, value: Any) -> dict[str, Any] | None:
        encoded = self._with_class(value, {})
        if encoded is None:
            return None
        if isinstance(value, dict):
            factory = self.encode(value.default_factory) if isinstance(value, defaultdict) else None
            items = [[self.encode(key), self.encode(item)] for key, item in value.items()]
            return encoded | {"kind": "dict", "items": items, "factory": factory}
        if contents.is_sequence(value):
            items = [self.encode(item) for item in value]
            return encoded | {"kind": "sequence", "items": items, "maxlen": getattr(value, "maxlen", None)}
        if contents.has_attributes(value):
            attributes = {name: self.encode(item) for name, item in contents.all_attributes(value).items()}
            return encoded | {"kind": "object", "attributes": attributes}
        return None

    def _with_class(self, value: Any, encoded: dict[str, Any]) -> dict[str, Any] | None:
        name = name_of(type(value))
        return encoded | {"class": name} if self._known.find_definition(name) is type(value) else None


class Decoder:
    """Makes encoded values again, in the order in which they were encoded. Texts and paths pass through `relocate`.

    Attributes:
        is_complete: Whether each object that had parts left out has been found in the present run.
    """

    def __init__(
        self, known: KnownObjects, weights: Mapping[str, Tensor], device: torch.device, relocate: Callable[[str], str]
    ) -> None:
        self._relocate = relocate
        self.is_complete = True
        self._known = known
        self._weights = weights
        self._device = device
        self._decoded: dict[int, Any] = {}
        self._reused: set[int] = set()

    def decode(self, encoded: Any, present: Any = MISSING) -> Any:
        """Return the decoded value. `present` is what stands in its place now, and is filled in if of the same class.

        That keeps what a hook has made again on this machine, such as a function, and whatever refers to the object.
        """
        if not isinstance(encoded, dict):
            return self._relocate(encoded) if isinstance(encoded, str) else encoded
        if encoded["kind"] == _LEFT_OUT["kind"]:
            return present
        decode_kind = self._decode_instance if "class" in encoded else self._decode_leaf
        value = decode_kind(encoded, present)
        if value is MISSING:
            self.is_complete = False
            return present
        if "number" in encoded:
            self._decoded[encoded["number"]] = value
        return value

    def decode_items(self, items: list[Any], present: Any) -> list[Any]:
        """Return the items of a sequence."""
        present_items = dict(enumerate(present)) if isinstance(present, list | tuple | deque) else {}
        decoded = [self.decode(item, present_items.get(index, MISSING)) for index, item in enumerate(items)]
        return [item for item in decoded if item is not MISSING]

    def decode_pairs(self, pairs: list[Any], present: Mapping[Any, Any]) -> dict[Any, Any]:
        """Return the items of a dict, or the attributes of an object."""
        decoded = {}
        for encoded_key, encoded_item in pairs:
            key = self.decode(encoded_key)
            item = self.decode(encoded_item, present.get(key, MISSING))
            if key is not MISSING and item is not MISSING:
                decoded[key] = item
        return decoded

    def _decode_leaf(self, encoded: dict[str, Any], present: Any) -> Any:
        match encoded["kind"]:
            case "known":
                return self._known.by_path.get(encoded["path"], MISSING)
            case "repeated":
                return self._decoded.get(encoded["number"], MISSING)
            case "definition":
                return self._known.find_definition(encoded["name"])
            case "method":
                return getattr(self.decode(encoded["owner"]), encoded["name"], MISSING)
            case "view":
                return self._weights[encoded["weight"]].detach() if encoded["weight"] in self._weights else MISSING
            case "tensor" | "parameter":
                return self._decode_tensor(encoded, present)
            case "array":
                return encoded["value"].numpy().copy()
            case "scalar":
                return np.dtype(encoded["dtype"]).type(encoded["value"])
            case "texts":
                return np.array(encoded["value"])
            case "path":
                return Path(self._relocate(encoded["value"]))
            case "timedelta":
                return datetime.timedelta(seconds=encoded["value"])
            case "generator":
                return self._decode_generator(encoded)
        return _TIMES[encoded["kind"]].fromisoformat(encoded["value"])

    def _decode_tensor(self, encoded: dict[str, Any], present: Any) -> Tensor:
        values: Tensor = encoded["value"].to("cpu" if encoded["is_on_host"] else self._device, copy=True)
        if encoded["kind"] == "tensor":
            return values.requires_grad_(encoded["requires_grad"])
        if isinstance(present, nn.Parameter) and self._reuses(present):  # An optimizer may hold it.
            contents.overwrite(present, values)
            return present
        return nn.Parameter(values, encoded["requires_grad"])

    def _decode_generator(self, encoded: dict[str, Any]) -> Any:
        generator: Any
        match encoded["library"]:
            case "torch":
                generator = torch.Generator("cpu" if encoded["is_on_host"] else self._device)
            case "numpy":
                generator = np.random.Generator(getattr(np.random, encoded["state"]["bit_generator"])())
            case "RandomState":
                generator = np.random.RandomState()
            case _:
                generator = random.Random()
        rng.set_generator_state(generator, encoded["state"])
        return generator

    def _decode_instance(self, encoded: dict[str, Any], present: Any) -> Any:
        object_class = self._known.find_definition(encoded["class"])
        if object_class is MISSING:
            return MISSING
        if encoded["kind"] == "member":
            return object_class[encoded["name"]]
        if encoded["kind"] == "tuple":
            if not (isinstance(object_class, type) and issubclass(object_class, tuple | frozenset)):
                return MISSING  # A checkpoint must not have any other class or function called with its items.
            items = self.decode_items(encoded["items"], present)
            if len(items) < len(encoded["items"]):
                return MISSING
            return frozenset(items) if object_class is frozenset else _make_tuple(object_class, items)

        if type(present) is object_class and self._reuses(present):
            value = present
        elif encoded["is_partial"] and encoded["kind"] == "object":
            return MISSING
        else:
            value = self._make_empty(object_class, encoded, present)
        self._decoded[encoded["number"]] = value  # What it holds may refer back to it.
        if encoded["kind"] == "sequence":
            containers.refill(value, self.decode_items(encoded["items"], value))
        elif encoded["kind"] == "dict":
            containers.refill(value, self.decode_pairs(encoded["items"], value))
        else:
            attributes = self.decode_pairs(list(encoded["attributes"].items()), contents.all_attributes(value))
            for name, item in attributes.items():
                contents.set_attribute(value, name, item)
        return value

    def _make_empty(self, object_class: Any, encoded: dict[str, Any], present: Any) -> Any:
        if object_class is deque:
            return deque(maxlen=encoded["maxlen"])
        is_plain = isinstance(object_class.__new__, types.FunctionType) and encoded["kind"] == "object"
        value = object.__new__(object_class) if is_plain else object_class.__new__(object_class)
        if isinstance(value, defaultdict):
            factory = self.decode(encoded["factory"], getattr(present, "default_factory", MISSING))
            self.is_complete &= factory is not MISSING
            value.default_factory = None if factory is MISSING else factory
        return value

    def _reuses(self, present: Any) -> bool:
        """Return whether an object that this run has made may be filled in, and take note that it will be."""
        if id(present) in self._known.paths or id(present) in self._reused:
            return False
        self._reused.add(id(present))
        return True


def _encode_generator(generator: Any) -> dict[str, Any]:
    names = {torch.Generator: "torch", np.random.Generator: "numpy", np.random.RandomState: "RandomState"}
    return {
        "kind": "generator",
        "library": names.get(type(generator), "random"),
        "state": copy.deepcopy(rng.generator_state(generator)),
        "is_on_host": not isinstance(generator, torch.Generator) or generator.device.type == "cpu",
    }


def _make_tuple(tuple_class: Any, items: list[Any]) -> Any:
    """Return a tuple of that class. A named tuple takes its items one by one, and torch's take them together."""
    return tuple_class(*items) if hasattr(tuple_class, "_fields") else tuple_class(items)


def _has_dict(object_class: type) -> bool:
    return name_of(object_class) in ("types:SimpleNamespace", "argparse:Namespace")


def _memory_of(tensor: Tensor) -> object:
    """Return a value that is equal for two tensors which are the same elements in the same memory."""
    if tensor.layout != torch.strided or not contents.is_array(tensor):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
