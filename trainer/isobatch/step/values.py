"""Compares the results of two passes, to within the rounding of the trainer's precision."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isobatch.batches import containers


@dataclass(frozen=True)
class Tolerance:
    """Holds relative differences that are well above a precision's rounding, and below a real dependence."""

    gradient: float

    @classmethod
    def of(cls, bits: int) -> "Tolerance":
        """Return the tolerance for arithmetic in that many bits, without TF32."""
        return cls({16: 5e-2, 32: 2e-4, 64: 1e-6}[bits])

    @property
    def forward(self) -> float:
        """Return the tolerance for what a forward pass gives, which gathers less rounding than a gradient does."""
        return self.gradient / 4

    def same_number(self, first: float, second: float) -> bool:
        """Return whether two numbers agree. Two that are both NaN do, and so do two that are both about 0."""
        if math.isnan(first) and math.isnan(second):
            return True
        return math.isclose(first, second, rel_tol=self.forward, abs_tol=self.forward / 100)

    def same(self, first: Any, second: Any) -> bool:
        """Return whether two values agree: numbers, tensors, arrays, or containers of them."""
        if first is second:
            return True
        if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
            if first.dtype.kind != "f" or second.dtype.kind != "f":
                return bool(np.array_equal(first, second))
            return self._same_tensor(torch.from_numpy(first.copy()), torch.from_numpy(second.copy()))
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            return self._same_tensor(first.detach(), second.detach().to(first.device))
        if isinstance(first, numbers.Real) and isinstance(second, numbers.Real):
            are_whole = isinstance(first, numbers.Integral) and isinstance(second, numbers.Integral)
            return bool(first == second) if are_whole else self.same_number(float(first), float(second))
        if type(first) is not type(second):
            return False
        first_items = containers.children(first)
        second_items = containers.children(second)
        if first_items is None or second_items is None:
            return (first == second) is True
        if first_items.keys() != second_items.keys():
            return False
        return all(self.same(item, second_items[key]) for key, item in first_items.items())

    def _same_tensor(self, first: Tensor, second: Tensor) -> bool:
        if first.is_nested or second.is_nested or first.shape != second.shape:
            return False
        first = first.to_dense()
        second = second.to_dense()
        if first.is_complex() and second.is_complex():
            return self._same_tensor(torch.view_as_real(first), torch.view_as_real(second))
        if not first.is_floating_point():
            return torch.equal(first, second)
        if first.ndim == 0:
            return self.same_number(float(first), float(second))
        # Masks are filled with huge or infinite numbers, which would swamp a norm.
        is_ordinary = first.abs() < torch.finfo(first.dtype).max / 4
        if not torch.equal(is_ordinary, second.abs() < torch.finfo(first.dtype).max / 4):
            return False
        difference = torch.where(is_ordinary, first - second, 0).float().norm()
        return bool(difference <= self.forward * torch.where(is_ordinary, first, 0).float().norm())


EXACT = Tolerance(0)
"""The tolerance of 0, for a module's state, where a slow moving average would hide within any other."""
