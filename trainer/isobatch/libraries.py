"""Tells installed code from the user's own, and recognises the objects of libraries that the core does not import."""

import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

Metric: TypeAlias = Any
"""The annotation for a `torchmetrics.Metric`."""
_LIGHTNING_HALVES = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}


def canonical_name(module: str) -> str:
    """Return a module's name as the package `lightning` has it, if it is from one of that package's separate halves."""
    package, dot, rest = module.partition(".")
    return _LIGHTNING_HALVES.get(package, package) + dot + rest


def top_package(definition: Any) -> str:
    """Return the top package that defines a class or a function. Every form of Lightning is `lightning`."""
    return canonical_name(str(definition.__module__)).partition(".")[0]


def is_installed(file: str) -> bool:
    """Return whether the source file belongs to an installed package."""
    return "-packages/" in file


def is_from_library(object_class: type) -> bool:
    """Return whether the class comes from an installed package."""
    return is_installed(getattr(sys.modules.get(object_class.__module__), "__file__", None) or "")


def loaded(module: str, name: str) -> Any:
    """Return a library's class or function. If nobody has imported the library, return `()`, which has no instances."""
    return getattr(sys.modules.get(module), name, ())


def is_metric(value: object, kind: str = "Metric") -> bool:
    """Return whether the value is an instance of the class of that name in torchmetrics."""
    return isinstance(value, loaded("torchmetrics", kind))


def is_lightning(value: object, *kinds: str) -> bool:
    """Return whether the value is an instance of one of the classes of those names in Lightning."""
    return any(isinstance(value, loaded("lightning.pytorch", kind)) for kind in kinds)


def is_hugging_face_trainer(value: object) -> bool:
    """Return whether the value is a `Trainer` of transformers."""
    return isinstance(value, loaded("transformers.trainer", "Trainer"))


def metrics_among(layers: Mapping[str, Any]) -> dict[str, Metric]:
    """Return the layers that are torchmetrics, by name."""
    metric_class = loaded("torchmetrics", "Metric")
    return {name: layer for name, layer in layers.items() if isinstance(layer, metric_class)}
