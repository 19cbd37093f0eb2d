"""Finds out why a gradient depends on the split, with a few more passes that tell the usual causes apart."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from torch import nn

from isobatch import _compat
from isobatch.batches.splitter import Split
from isobatch.engine.repeatable_passes import (
    Gradient,
    LayerOutput,
    RepeatablePasses,
    dot,
    relative_distance,
    split_in_two,
)


@dataclass(frozen=True)
class SplitDependence:
    """Describes one reason why a gradient may depend on the split, and its fix, in words for the user."""

    cause: str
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
MIXES_ROWS = SplitDependence(
    "a layer, or the code before it, that mixes rows or reads padding",
    "compute statistics per example, over its unpadded length.",
)
WRONG_TARGET_COUNT = SplitDependence(
    "a missing or wrong count_targets: the loss is a mean over something other than what is counted",
    "add count_targets(batch) to the module, returning how many tokens, frames or labels the mean is taken over.",
)
SUMMED_LOSS = SplitDependence(
    "a loss that is a sum over the batch",
    "return a mean, times a constant if the scale matters.",
)
ROW_POSITIONS = SplitDependence(
    "a loss that relies on row positions",
    "put each row's role in the batch (a flag, or a label of -100), select by it, and count with count_targets.",
)
IN_BATCH_NEGATIVES = SplitDependence(
    "in-batch negatives, or another term that compares rows or is normalised on its own",
    "give each example its own negatives in the loader; for several means, return a dict from count_targets.",
)


def diagnose(passes: RepeatablePasses, split: Split, tolerance: float) -> tuple[str | None, SplitDependence]:
    """Return the first layer whose output depends on the split, if there is one, and the likely cause.

    It runs the largest micro-batch of `split` whole and in two halves. If no layer differs, the cause is in the loss.
    """
    passes = passes.with_rows(max(split, key=len))
    all_rows = passes.step_input.rows
    halves = split_in_two(all_rows)
    # Watch the widest row, whose shapes stay the same when its half is trimmed of padding.
    watched_row = passes.step_input.batch.widest_row()
    watched_half = halves[1] if watched_row in halves[1] else halves[0]

    whole_gradient = passes.gradient([all_rows])
    reseeded_gradient = passes.reseeded().gradient([all_rows])
    is_random = relative_distance(whole_gradient, reseeded_gradient) > tolerance

    whole_outputs = passes.layer_outputs(all_rows, watched_row)
    half_outputs = passes.layer_outputs(watched_half, watched_row)
    differing = _first_differing_output(whole_outputs, half_outputs, tolerance)
    if differing is None and is_random:
        reseeded_outputs = passes.reseeded().layer_outputs(all_rows, watched_row)
        differing = _first_differing_output(whole_outputs, reseeded_outputs, tolerance)
    if differing is not None:
        return f"{differing.name} ({type(differing.layer).__name__})", _diagnose_layer(differing.layer, is_random)
    if is_random:
        return None, RANDOMNESS

    reversed_gradient = passes.with_rows(all_rows[::-1]).gradient([all_rows])
    if relative_distance(whole_gradient, reversed_gradient) > tolerance:
        return None, ROW_POSITIONS
    return None, _diagnose_loss(passes, whole_gradient, halves, tolerance)


def _first_differing_output(
    outputs: list[LayerOutput], other_outputs: list[LayerOutput], tolerance: float
) -> LayerOutput | None:
    """Return the first of `outputs` that differs from the same call of the same layer in another pass."""
    unmatched_by_name = defaultdict(list)
    for other in other_outputs:
        unmatched_by_name[other.name].append(other)
    for output in outputs:
        if not unmatched_by_name[output.name]:
            continue
        other = unmatched_by_name[output.name].pop(0)
        if other.shape == output.shape and relative_distance({0: output.values}, {0: other.values}) > tolerance:
            return output
    return None


def _diagnose_layer(layer: nn.Module, is_random: bool) -> SplitDependence:
    """Return why a layer's output differs. `is_random` says whether the gradient changes with the seed."""
    if _compat.is_batch_norm(layer):
        return BATCH_NORM
    if not is_random:
        return MIXES_ROWS
    if _compat.is_dropout(layer) or isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        return DROPOUT
    return RANDOMNESS


def _diagnose_loss(
    passes: RepeatablePasses, whole_gradient: Gradient, halves: Split, tolerance: float
) -> SplitDependence:
    """Return why the loss depends on the split, although no layer's output does.

    If some weighted sum of the two halves' gradients gives the whole's, then only the weighting is wrong. Least squares
    finds the best weights. If even those fail, the loss relates the rows to each other.
    """
    first, second = (passes.gradient([rows]) for rows in halves)
    gram_matrix = np.array([[dot(first, first), dot(first, second)], [dot(second, first), dot(second, second)]])
    if not np.isfinite(gram_matrix).all():
        return WRONG_TARGET_COUNT  # One half has no targets, and a mean over nothing is NaN.
    projections = np.array([dot(first, whole_gradient), dot(second, whole_gradient)])
    weights = np.linalg.lstsq(gram_matrix, projections, rcond=None)[0].tolist()

    best_sum = {}
    for index, values in whole_gradient.items():
        zeros = values * 0
        best_sum[index] = weights[0] * first.get(index, zeros) + weights[1] * second.get(index, zeros)
    if relative_distance(whole_gradient, best_sum) > tolerance:
        return IN_BATCH_NEGATIVES

    # Each half was weighted by its share of the rows. If the best weights just undo that, the loss is a sum.
    row_shares = [len(rows) / len(passes.step_input.rows) for rows in halves]
    if np.allclose(np.multiply(weights, row_shares), 1, atol=0.02):
        return SUMMED_LOSS
    return WRONG_TARGET_COUNT
