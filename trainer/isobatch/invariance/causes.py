"""Why a gradient depends on the split: a few more passes tell the usual causes apart."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from isobatch.batches.cutter import Cuts
from isobatch.invariance.trials import Gradient, Trace, Trials, distance, dot, in_two


@dataclass(frozen=True)
class Cause:
    name: str
    fix: str


BATCH_NORM = Cause(
    "BatchNorm, which normalises over the micro-batch",
    "use LayerNorm or GroupNorm, or keep the layer in eval mode.",
)
DROPOUT = Cause(
    "dropout, whose mask is drawn per micro-batch",
    "call isobatch.keyed_dropout(module) once. For a recurrent layer, move its dropout into an nn.Dropout.",
)
RANDOMNESS = Cause(
    "random numbers drawn in the step (dropout, noise, masking or layer drop)",
    "call isobatch.keyed_dropout(module) for dropout, and draw anything else in the loader, as part of the batch.",
)
MIXING = Cause(
    "a layer, or the code before it, that mixes rows or reads padding",
    "compute statistics per example, over its unpadded length.",
)
COUNT = Cause(
    "a missing or wrong count_targets: the loss is a mean over something other than what is counted",
    "add count_targets(batch) to the module, returning how many tokens, frames or labels the mean is taken over.",
)
SUM = Cause(
    "a loss that is a sum over the batch",
    "return a mean, times a constant if the scale matters.",
)
POSITIONS = Cause(
    "a loss that relies on row positions",
    "put each row's role in the batch (a flag, or a label of -100), select by it, and count with count_targets.",
)
NEGATIVES = Cause(
    "in-batch negatives, or another term that compares rows or is normalised on its own",
    "give each example its own negatives in the loader; for several means, return a dict from count_targets.",
)

_DROPOUTS = (nn.modules.dropout._DropoutNd, nn.MultiheadAttention, nn.RNNBase)


def diagnose(trials: Trials, coarse: Cuts, tolerance: float) -> tuple[str | None, Cause]:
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


def _reseeded(trials: Trials) -> Trials:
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


def _layer_cause(layer: nn.Module, is_random: bool) -> Cause:
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
        return BATCH_NORM
    if not is_random:
        return MIXING
    return DROPOUT if isinstance(layer, _DROPOUTS) else RANDOMNESS


def _loss_cause(trials: Trials, whole: Gradient, halves: Cuts, tolerance: float) -> Cause:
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
