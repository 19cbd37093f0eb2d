"""Why a gradient depends on the split: a few more passes tell the usual causes apart.

Repeatable passes over one batch, each from the same state.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from isobatch.batches import containers
from isobatch.batches.splitter import Cuts
from isobatch.step.runner import MicroBatchResult, StepInput, StepRunner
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
class RepeatablePasses:
    runner: StepRunner
    work: StepInput
    snapshot: Snapshot
    parts: list[MicroBatchResult] = field(default_factory=list)
    """Of the latest `run` or `gradient`."""

    def run(self, cuts: Cuts) -> list[MicroBatchResult]:
        self.snapshot.restore()
        self.parts = self.runner.run_all(self.work, cuts)
        return self.parts

    def gradient(self, cuts: Cuts) -> Gradient:
        self.run(cuts)
        found = {key: p.grad for key, p in enumerate(self.runner.parameters()) if p.grad is not None}
        return {key: gradient.to_dense().to("cpu", torch.float32, copy=True) for key, gradient in found.items()}

    def on(self, rows: list[int]) -> "RepeatablePasses":
        """Trials on those rows alone, in that order, each with the keyed dropout that it had."""
        batch, places = self.work.batch, [self.work.places[row] for row in rows]
        return RepeatablePasses(self.runner, self.work.only(batch.like(batch.take(rows)), places), self.snapshot)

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
        tensor = next((t for t in containers.tensors(output) if t.ndim and t.is_floating_point()), None)
        if tensor is not None and len(tensor) == rows:
            values = tensor[position].flatten()
            sample = values[:: len(values) // _SAMPLE + 1].to("cpu", torch.float32, copy=True)
            traces.append(Trace(name, layer, tensor.shape[1:], sample))

    with ExitStack() as hooks:
        for name, layer in root.named_modules():
            if name and not isinstance(layer, Metric):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        yield traces


@dataclass(frozen=True)
class SplitDependence:
    name: str
    fix: str


BATCH_NORM = SplitDependence(
    "BatchNorm, which normalises over the micro-batch",
    "use LayerNorm or GroupNorm, or keep the layer in eval mode.",
)
DROPOUT = SplitDependence(
    "dropout, whose mask is drawn per micro-batch",
    "call isobatch.keyed_dropout(module) once. For a recurrent layer, move its dropout into an nn.Dropout.",
)
RANDOMNESS = SplitDependence(
    "random numbers drawn in the step (dropout, noise, masking or layer drop)",
    "call isobatch.keyed_dropout(module) for dropout, and draw anything else in the loader, as part of the batch.",
)
MIXING = SplitDependence(
    "a layer, or the code before it, that mixes rows or reads padding",
    "compute statistics per example, over its unpadded length.",
)
COUNT = SplitDependence(
    "a missing or wrong count_targets: the loss is a mean over something other than what is counted",
    "add count_targets(batch) to the module, returning how many tokens, frames or labels the mean is taken over.",
)
SUM = SplitDependence(
    "a loss that is a sum over the batch",
    "return a mean, times a constant if the scale matters.",
)
POSITIONS = SplitDependence(
    "a loss that relies on row positions",
    "put each row's role in the batch (a flag, or a label of -100), select by it, and count with count_targets.",
)
NEGATIVES = SplitDependence(
    "in-batch negatives, or another term that compares rows or is normalised on its own",
    "give each example its own negatives in the loader; for several means, return a dict from count_targets.",
)

_DROPOUTS = (nn.modules.dropout._DropoutNd, nn.MultiheadAttention, nn.RNNBase)


def diagnose(trials: RepeatablePasses, coarse: Cuts, tolerance: float) -> tuple[str | None, SplitDependence]:
    """The first layer whose output differs, if any, and the likely cause."""
    rows = max(coarse, key=len)
    trials = trials.on(rows)
    everything, example = trials.work.rows, trials.work.batch.widest_row()
    halves = in_two(everything)
    own_half = halves[example in halves[1]]  # holds the widest row, so that trimmed padding leaves its shapes alone

    whole = trials.gradient([everything])
    is_random = distance(whole, _reseeded(trials).gradient([everything])) > tolerance
    together = trials.traces(everything, example)
    first = _first_difference(together, trials.traces(own_half, example), tolerance)
    if first is None and is_random:
        first = _first_difference(together, _reseeded(trials).traces(everything, example), tolerance)
    if first is not None:
        return f"{first.name} ({type(first.layer).__name__})", _layer_cause(first.layer, is_random)
    if is_random:
        return None, RANDOMNESS
    if distance(whole, trials.on(everything[::-1]).gradient([everything])) > tolerance:
        return None, POSITIONS
    return None, _loss_cause(trials, whole, halves, tolerance)


def _reseeded(trials: RepeatablePasses) -> RepeatablePasses:
    """The same trials with other draws from torch's generators, but the same keyed dropout."""
    return replace(trials, work=replace(trials.work, stream=1))


def _first_difference(left: list[Trace], right: list[Trace], tolerance: float) -> Trace | None:
    calls = defaultdict(list)
    for trace in right:
        calls[trace.name].append(trace)
    for trace in left:
        other = calls[trace.name].pop(0) if calls[trace.name] else None
        if other and other.shape == trace.shape and distance({0: trace.values}, {0: other.values}) > tolerance:
            return trace
    return None


def _layer_cause(layer: nn.Module, is_random: bool) -> SplitDependence:
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
        return BATCH_NORM
    if not is_random:
        return MIXING
    return DROPOUT if isinstance(layer, _DROPOUTS) else RANDOMNESS


def _loss_cause(trials: RepeatablePasses, whole: Gradient, halves: Cuts, tolerance: float) -> SplitDependence:
    """If other weights on the halves' gradients would give the whole's, only the weighting is wrong."""
    parts = [trials.gradient([rows]) for rows in halves]
    gram = np.array([[dot(left, right) for right in parts] for left in parts])
    if not np.isfinite(gram).all():
        return COUNT  # a mean over no targets
    weights = np.linalg.lstsq(gram, np.array([dot(part, whole) for part in parts]), rcond=None)[0].tolist()
    first, second = ({key: part.get(key, values * 0) for key, values in whole.items()} for part in parts)
    best = {key: weights[0] * first[key] + weights[1] * second[key] for key in whole}
    if distance(whole, best) > tolerance:
        return NEGATIVES
    shares = [len(rows) / len(trials.work.rows) for rows in halves]
    return SUM if np.allclose(np.multiply(weights, shares), 1, atol=0.02) else COUNT
