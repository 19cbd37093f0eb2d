"""Runs one batch many times from the same state, and compares the gradients and layer outputs that it gives."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from isobatch.batches import containers
from isobatch.batches.splitter import Split
from isobatch.step.runner import MicroBatchResult, StepInput, StepRunner
from isobatch.step.snapshot import Snapshot

Gradient = dict[int, Tensor]
"""A copy of each parameter's gradient in float32 on the host, by the parameter's index. Some may have none."""

_MAX_SAMPLED_VALUES = 4096


@dataclass
class LayerOutput:
    """Holds a sample of what one call of a layer returned for one row."""

    name: str
    layer: nn.Module
    shape: torch.Size
    """The shape of the row's whole output."""
    values: Tensor
    """Evenly spaced values of that output."""


@dataclass
class RepeatablePasses:
    """Runs a step on one batch at any split, and restores the module from `snapshot` before each pass."""

    runner: StepRunner
    step_input: StepInput
    snapshot: Snapshot
    latest_results: list[MicroBatchResult] = field(default_factory=list)
    """The results of the latest call of `run` or `gradient`."""

    def run(self, split: Split) -> list[MicroBatchResult]:
        """Run the micro-batches of `split`, and return their results."""
        self.snapshot.restore()
        self.latest_results = self.runner.run_split(self.step_input, split)
        return self.latest_results

    def gradient(self, split: Split) -> Gradient:
        """Run the micro-batches of `split`, and return the gradient that they add up to."""
        self.run(split)
        gradient = {}
        for index, parameter in enumerate(self.runner.parameters()):
            if parameter.grad is not None:
                gradient[index] = parameter.grad.to_dense().to("cpu", torch.float32, copy=True)
        return gradient

    def layer_outputs(self, rows: list[int], watched_row: int) -> list[LayerOutput]:
        """Run `rows` forward as one micro-batch, and return each layer's output for `watched_row`.

        The outputs are in the order in which the layers returned. A layer whose output is not batch-first is left out.
        """
        self.snapshot.restore()
        recording = _record_layer_outputs(self.runner.module, len(rows), rows.index(watched_row))
        with recording as outputs, torch.no_grad():
            self.runner.run_split(self.step_input.forward_only(), [rows])
        return outputs

    def with_rows(self, rows: list[int]) -> "RepeatablePasses":
        """Return passes over only those rows, in that order. Each row keeps the keyed dropout that it had."""
        global_rows = [self.step_input.global_rows[row] for row in rows]
        step_input = self.step_input.with_batch(self.step_input.batch.subset(rows), global_rows)
        return RepeatablePasses(self.runner, step_input, self.snapshot)

    def reseeded(self) -> "RepeatablePasses":
        """Return the same passes with other draws from torch's generators, but with the same keyed dropout."""
        return replace(self, step_input=replace(self.step_input, rng_stream=1))


def split_in_two(rows: list[int]) -> Split:
    """Split `rows` into two parts, unless there is only one row.

    With enough rows the parts are unequal, since equal ones would hide a wrong weighting.
    """
    min_first_rows = min(2, len(rows) // 2)  # BatchNorm refuses a single row.
    first_rows = max(len(rows) * 3 // 8, min_first_rows)
    return [part for part in (rows[:first_rows], rows[first_rows:]) if part]


def dot(left: Gradient, right: Gradient) -> float:
    """Return the dot product of two gradients."""
    products = (left[index] * right[index] for index in left.keys() & right.keys())
    return sum(float(product.sum(dtype=torch.float64)) for product in products)


def relative_distance(reference: Gradient, other: Gradient) -> float:
    """Return |reference - other| / |reference|, or divide by |other| if the reference is 0.

    A parameter with no gradient counts as zeros.
    """
    zero = torch.zeros(())
    differences = (reference.get(index, zero) - other.get(index, 0.0) for index in reference.keys() | other.keys())
    squared_distance = sum(float(difference.square().sum(dtype=torch.float64)) for difference in differences)
    squared_norm = dot(reference, reference) or dot(other, other) or 1.0
    return math.sqrt(squared_distance / squared_norm)


@contextmanager
def _record_layer_outputs(root: nn.Module, row_count: int, position: int) -> Iterator[list[LayerOutput]]:
    """Collect each layer's output for the row at `position`, in a block that runs a micro-batch of `row_count` rows."""
    outputs: list[LayerOutput] = []

    def record(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        real_tensors = (tensor for tensor in containers.tensors(output) if tensor.ndim and tensor.is_floating_point())
        tensor = next(real_tensors, None)
        if tensor is None or len(tensor) != row_count:
            return
        values = tensor[position].flatten()
        stride = len(values) // _MAX_SAMPLED_VALUES + 1
        sample = values[::stride].to("cpu", torch.float32, copy=True)
        outputs.append(LayerOutput(name, layer, tensor.shape[1:], sample))

    with ExitStack() as hooks:
        for name, layer in root.named_modules():
            if layer is not root and not isinstance(layer, Metric):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        yield outputs
