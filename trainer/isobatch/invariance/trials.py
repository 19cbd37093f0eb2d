"""Repeatable passes over one batch, each from the same state."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from isobatch.batches import tree
from isobatch.batches.cutter import Cuts
from isobatch.step.runner import Part, Runner, Work
from isobatch.step.snapshot import Snapshot

Gradient = dict[int, Tensor]
"""By position among the parameters, on the host."""

_SAMPLE = 4096


def dot(left: Gradient, right: Gradient) -> float:
    return sum(float((left[key] * right[key]).sum(dtype=torch.float64)) for key in left.keys() & right.keys())


def distance(reference: Gradient, other: Gradient) -> float:
    """|reference - other| / |reference|. A parameter with no gradient counts as zeros."""
    gaps = (reference.get(key, torch.zeros(())) - other.get(key, 0.0) for key in reference.keys() | other.keys())
    gap = sum(float(values.square().sum(dtype=torch.float64)) for values in gaps)
    return math.sqrt(gap / (dot(reference, reference) or dot(other, other) or 1.0))


def in_two(rows: list[int]) -> Cuts:
    """Uneven halves where there are rows enough, so that a wrong weighting shows."""
    point = max(len(rows) * 3 // 8, min(2, len(rows) // 2))
    return [half for half in (rows[:point], rows[point:]) if half]


@dataclass
class Trace:
    """One call of a layer, and evenly spaced values of its output for one example."""

    name: str
    layer: nn.Module
    shape: torch.Size
    values: Tensor


@dataclass
class Trials:
    runner: Runner
    work: Work
    snapshot: Snapshot
    parts: list[Part] = field(default_factory=list)
    """Of the latest `run` or `gradient`."""

    def run(self, cuts: Cuts) -> list[Part]:
        self.snapshot.restore()
        self.parts = self.runner.run_all(self.work, cuts)
        return self.parts

    def gradient(self, cuts: Cuts) -> Gradient:
        self.run(cuts)
        found = {key: p.grad for key, p in enumerate(self.runner.parameters()) if p.grad is not None}
        return {key: gradient.to_dense().to("cpu", torch.float32, copy=True) for key, gradient in found.items()}

    def on(self, rows: list[int]) -> "Trials":
        """Trials on those rows alone, in that order, each with the keyed dropout that it had."""
        batch, places = self.work.batch, [self.work.places[row] for row in rows]
        return Trials(self.runner, self.work.only(batch.like(batch.take(rows)), places), self.snapshot)

    def traces(self, rows: list[int], example: int) -> list[Trace]:
        """Every batch-first layer's output for the row `example` when it is run among `rows`, as each returns."""
        self.snapshot.restore()
        with _tracing(self.runner.module, len(rows), rows.index(example)) as traces, torch.no_grad():
            self.runner.run_all(self.work.forward_only(), [rows])
        return traces


@contextmanager
def _tracing(root: nn.Module, rows: int, position: int) -> Iterator[list[Trace]]:
    traces: list[Trace] = []

    def record(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        tensor = next((t for t in tree.tensors(output) if t.ndim and t.is_floating_point()), None)
        if tensor is not None and len(tensor) == rows:
            values = tensor[position].flatten()
            sample = values[:: len(values) // _SAMPLE + 1].to("cpu", torch.float32, copy=True)
            traces.append(Trace(name, layer, tensor.shape[1:], sample))

    with ExitStack() as hooks:
        for name, layer in root.named_modules():
            if name and not isinstance(layer, Metric):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        yield traces
