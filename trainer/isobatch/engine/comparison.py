"""Compares what two ways of running one batch gave, tensor by tensor."""

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isobatch.batches import containers

_GRADIENT_FLOOR = 0.01
"""The least share of all gradients' norm that an error is measured against, since a true 0 is all rounding."""
_VALUE_FLOOR = 0.01
"""The least norm that the error of a tensor other than a gradient is measured against."""
_NORM_WEIGHT = 4
"""The weight of the error of all the gradients together, which is high because rounding averages out there."""
_MASK_VALUE = 1e30
_ELEMENTS_AT_ONCE = 2**18

Key = tuple[str, str]
"""A tensor's kind and its name. The kinds are `gradient`, `state`, `log` and `output`."""


@dataclass
class Outcome:
    """Holds all that running a batch gave, by key."""

    tensors: dict[Key, Tensor] = field(default_factory=dict)
    loss_scale: float = 1
    """The factor by which the gradients are too large."""

    def add(self, kind: str, name: str, value: Any, with_numbers: bool = True) -> None:
        """Add each tensor and array in the value, and with `with_numbers` each plain number."""
        for path, tensor in _flatten(name, value, with_numbers):
            self.tensors[kind, path] = tensor

    def on_host(self) -> "Outcome":
        """Return a copy that takes no memory on the device, and that later passes leave as it is."""
        return Outcome({key: tensor.to("cpu", copy=True) for key, tensor in self.tensors.items()}, self.loss_scale)

    def is_finite(self) -> bool:
        """Return whether every gradient is finite."""
        gradients = (tensor for (kind, _), tensor in self.tensors.items() if kind == "gradient")
        return all(bool(_dense(gradient).isfinite().all()) for gradient in gradients)


@dataclass
class Comparison:
    """Holds the relative error of each tensor, and that of all the gradients together."""

    errors: dict[Key, float]
    gradient_error: float

    @classmethod
    def of(cls, reference: Outcome, other: Outcome) -> "Comparison":
        """Compare two outcomes where `other` has its tensors. No gradient counts as zeros."""
        distances = {}
        for key in dict.fromkeys([*reference.tensors, *other.tensors]):
            scales = (reference.loss_scale, other.loss_scale) if key[0] == "gradient" else (1, 1)
            distances[key] = _distance(reference.tensors.get(key), other.tensors.get(key), scales, key[0] == "gradient")
        of_gradients = [pair for (kind, _), pair in distances.items() if kind == "gradient"]
        gradient_distance = math.hypot(*(distance for distance, _ in of_gradients))
        gradient_norm = math.hypot(*(norm for _, norm in of_gradients)) or gradient_distance or 1
        errors = {}
        for key, (distance, norm) in distances.items():
            floor = _GRADIENT_FLOOR * gradient_norm if key[0] == "gradient" else _VALUE_FLOOR
            errors[key] = math.inf if distance == math.inf else distance / (norm + floor)
        gradient_error = math.inf if gradient_distance == math.inf else gradient_distance / gradient_norm
        return cls(errors, gradient_error)

    @property
    def worst(self) -> float:
        """Return the least tolerance within which the outcomes agree."""
        return max([_NORM_WEIGHT * self.gradient_error, *self.errors.values()])

    def differing(self, tolerance: float) -> list[Key]:
        """Return the keys of the tensors that differ by more than the tolerance, the worst first."""
        has_wrong_norm = _NORM_WEIGHT * self.gradient_error > tolerance
        keys = [
            key
            for key, error in self.errors.items()
            if error > tolerance or (has_wrong_norm and key[0] == "gradient" and error > 0)
        ]
        return sorted(keys, key=self.errors.__getitem__, reverse=True)


def _flatten(path: str, value: Any, with_numbers: bool) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if not value.is_nested:
            yield path, value.detach()
    elif isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf":
            yield path, torch.from_numpy(value.astype(np.float64))
    elif isinstance(value, numbers.Real):
        if with_numbers:
            yield path, torch.tensor(float(value), dtype=torch.float64, device="cpu")
    else:
        for key, item in (containers.children(value) or {}).items():
            yield from _flatten(containers.child_path(path, value, key), item, with_numbers)


def _distance(
    reference: Tensor | None, other: Tensor | None, scales: tuple[float, float], may_be_missing: bool
) -> tuple[float, float]:
    """Return |reference - other| and |reference|. Elements that are not finite must be so in both."""
    if reference is None or other is None:
        present = other if reference is None else reference
        assert present is not None
        if not may_be_missing:
            return math.inf, 0
        reference = torch.zeros_like(present) if reference is None else reference
        other = torch.zeros_like(present) if other is None else other
    if reference.shape != other.shape:
        return math.inf, 0
    # The sums are made in pieces, since the device may have no room for copies of a large tensor.
    squared_distance = squared_norm = 0.0
    for expected, actual in zip(_pieces(reference), _pieces(other), strict=True):
        expected = expected.to(actual.device).double() / scales[0]
        actual = actual.double() / scales[1]
        distance, norm = torch.stack([(expected - actual).square().sum(), expected.square().sum()]).tolist()
        if distance + norm < _MASK_VALUE:
            squared_distance += distance
            squared_norm += norm
            continue
        is_ordinary = _is_ordinary(expected)
        mismatches = (is_ordinary != _is_ordinary(actual)).sum()
        squares = [torch.where(is_ordinary, values, 0).square().sum() for values in (expected - actual, expected)]
        mismatch_count, distance, norm = torch.stack([mismatches, *squares]).tolist()
        if mismatch_count:
            return math.inf, 0
        squared_distance += distance
        squared_norm += norm
    return math.sqrt(squared_distance), math.sqrt(squared_norm)


def _is_ordinary(values: Tensor) -> Tensor:
    """Return where the values are finite, and not so large that they must be a mask's, which would swamp a norm."""
    return values.abs() < _MASK_VALUE


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return torch.split(_dense(tensor).reshape(-1), _ELEMENTS_AT_ONCE)


def _dense(tensor: Tensor) -> Tensor:
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
