"""Reduces batches and results to a few numbers, which tell whether a resumed run is plainly another run."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from isobatch.batches import containers

SEEDS = (1, 2)
"""A sample is loaded under each of these, so that a data set's own randomness is not taken for a difference."""
SAMPLED_ROWS = 16
TOLERANCE = 0.01
_MAX_ELEMENTS = 2**16
_MAX_TENSORS = 64
_REPEAT_TOLERANCE = 1e-5
_NEGLIGIBLE = 1e-4

Sketches = dict[str, tuple[list[int], float, float]]
"""The shape of each tensor, its norm, and its product with a fixed vector, by a name that a message can show."""


def why_data_differs(saved: Sketches, present: Sketches) -> str | None:
    """Return how a run's samples of data differ from the saved run's, or None if they do not."""
    name = first_difference(saved, present, TOLERANCE)
    return name and f"its data is not what it was ({name} differs), as when labels or a split are drawn anew"


def sketch_all(name: str, value: Any, only_real: bool = False) -> Sketches:
    """Return the sketches of the first tensors in a value, or with `only_real` of its floating-point ones."""
    tensors: Iterable[Tensor] = containers.tensors(value)
    sketches = {}
    for index, tensor in zip(range(_MAX_TENSORS), tensors, strict=False):
        is_readable = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_complex()
        if is_readable and (tensor.is_floating_point() or not only_real):
            sketches[name if value is tensor else f"{name} {index}"] = _sketch(tensor)
    return sketches


def _sketch(tensor: Tensor) -> tuple[list[int], float, float]:
    sample = tensor.detach().flatten()[:: tensor.numel() // _MAX_ELEMENTS + 1]
    values = sample.to("cpu").double().nan_to_num(0, 0, 0)
    places = torch.arange(len(values), dtype=torch.float64, device="cpu")
    with torch.autocast("cpu", enabled=False):
        return list(tensor.shape), float(values.norm()), float(values @ (places * places).cos())


def repeatable(first: Sketches, second: Sketches) -> Sketches:
    """Return the sketches that have come out the same twice."""
    return {
        name: sketch
        for name, sketch in first.items()
        if name in second and _is_close(sketch, second[name], _REPEAT_TOLERANCE)
    }


def first_difference(saved: Sketches, present: Sketches, tolerance: float) -> str | None:
    """Return the name of the first sketch that both have, and in which they differ."""
    common = [name for name in saved if name in present]
    return next((name for name in common if not _is_close(saved[name], present[name], tolerance, _NEGLIGIBLE)), None)


def _is_close(first: Any, second: Any, tolerance: float, negligible: float = 0) -> bool:
    first_shape, first_norm, first_product = first
    second_shape, second_norm, second_product = second
    distance = math.hypot(first_norm - second_norm, first_product - second_product)
    return bool(first_shape == second_shape and distance <= tolerance * max(first_norm, second_norm) + negligible)
