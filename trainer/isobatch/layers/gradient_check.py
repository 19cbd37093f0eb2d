"""Compares the gradients that a layer gives for some rows together and in parts, in the memory of one set of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isobatch.layers.outputs import OutputAxes
from isobatch.step.values import Tolerance

_MIN_TOLERANCE = 0.02
"""The least relative tolerance. It is wide, since in a few rows one flipped ReLU matters. The audit looks closer."""
_FLOOR = 0.01
"""The least share of all gradients' norm that an error is measured against, since a true 0 is all rounding."""


class GradientCheck:
    """Backpropagates a made-up loss. The second way is subtracted from the first, on the parameters themselves.

    The caller must set the gradients of `parameters` aside first.
    """

    def __init__(self, parameters: Sequence[Tensor], output_axes: OutputAxes) -> None:
        trained = (parameter for parameter in parameters if parameter.requires_grad and parameter.is_leaf)
        self.parameters = list(dict.fromkeys(trained))
        self._output_axes = output_axes
        self._sign = 1
        self._first_norms: list[float] = []
        self._input_squares = {1: 0.0, -1: 0.0}

    def add(self, inputs: list[Tensor], leaves: list[Any]) -> None:
        """Backpropagate one part, given its inputs that need a gradient and the leaves of its output."""
        with_rows = (leaf for leaf, axis in zip(leaves, self._output_axes, strict=True) if axis is not None)
        terms = [leaf.float().asinh().sum() for leaf in with_rows if isinstance(leaf, Tensor) and leaf.requires_grad]
        if not terms or not (self.parameters or inputs):
            return
        # The graph may reach into the real step's, through a weight that was computed there.
        loss = self._sign * torch.stack(terms).sum()
        loss.backward(inputs=[*self.parameters, *inputs], retain_graph=True)
        self._input_squares[self._sign] += math.fsum(norm * norm for norm in _norms(inputs))

    def start_second_way(self) -> None:
        """Note the first way's gradients, and subtract those of the parts that are added from now on."""
        self._first_norms = _norms(self.parameters)
        self._sign = -1

    def agrees(self, tolerance: Tolerance) -> bool:
        """Return False if the two ways differ by more than rounding, in any parameter or in the inputs."""
        allowed = max(_MIN_TOLERANCE, 4 * tolerance.gradient)
        floor = _FLOOR * math.hypot(*self._first_norms)
        pairs = zip(_norms(self.parameters), self._first_norms, strict=True)
        if any(difference > allowed * (norm + floor) for difference, norm in pairs):
            return False
        first, second = (math.sqrt(self._input_squares[sign]) for sign in (1, -1))
        return not abs(first - second) > allowed * (first + floor) + tolerance.forward


def _norms(tensors: Sequence[Tensor]) -> list[float]:
    gradients = (tensor.grad for tensor in tensors)
    return [0.0 if gradient is None else float(gradient.to_dense().norm()) for gradient in gradients]
