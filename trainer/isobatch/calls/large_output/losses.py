"""Computes the negative log-likelihood, which ends every cross-entropy, and its gradient, a chunk at a time.

Each function takes the arguments of torch's operator, and returns None if it cannot do without the whole input.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from isobatch.calls.large_output.array import Array, without
from isobatch.calls.large_output.rows import Indices, Rows, take

aten = torch.ops.aten

_NONE, _MEAN = 0, 1
"""The numbers by which torch's operators know these reductions."""
_CLASS_AXIS = 1


def nll_loss(scores: Any, target: Any, weight: Any, reduction: int, ignore_index: int) -> tuple[Tensor, Tensor] | None:
    """Return the loss, and the total weight of the targets."""
    rows = _rows_of(scores, target, weight)
    if rows is None:
        return None
    targets = target.reshape(-1)
    chunks = [
        aten.nll_loss_forward(rows.read(indices), take(targets, indices), weight, _NONE, ignore_index)[0]
        for indices in rows.chunks()
    ]
    losses = torch.cat(chunks)
    if reduction == _NONE:
        return losses.view(target.shape).clone(), losses.new_zeros(())
    wide = torch.promote_types(losses.dtype, torch.float32)
    counts = targets != ignore_index
    weights = counts if weight is None else weight[(targets * counts).long()].where(counts, 0)
    total_weight = weights.sum(dtype=wide)
    total = losses.sum(dtype=wide)
    loss = total / total_weight if reduction == _MEAN else total
    return loss.to(losses.dtype), total_weight.to(losses.dtype)


def nll_loss_backward(
    gradient: Any, scores: Any, target: Any, weight: Any, reduction: int, ignore_index: int, total_weight: Any
) -> Array | None:
    """Return the gradient of the scores, which is computed when it is read."""
    rows = _rows_of(scores, target, weight, gradient, total_weight)
    if rows is None:
        return None
    # These are copied because the caller may change them before the result is read.
    targets, gradients, total_weight = target.reshape(-1).clone(), gradient.reshape(-1).clone(), total_weight.clone()
    weight = None if weight is None else weight.clone()
    width = rows.width

    def read(indices: Indices) -> Tensor:
        unread_scores = total_weight.expand(len(indices), width)  # Only their shape and dtype matter.
        own_gradient = take(gradients, indices) if reduction == _NONE else gradients[0]
        settings = (weight, reduction, ignore_index, total_weight)
        result: Tensor = aten.nll_loss_backward(own_gradient, unread_scores, take(targets, indices), *settings)
        return result

    return Array.of_rows(replace(rows, read=read, cost=1), scores.shape, _CLASS_AXIS)


def _rows_of(scores: Any, target: Any, *others: Any) -> Rows | None:
    """Return the rows of the scores, if only they are chunked and there is a target for each row."""
    if not isinstance(scores, Array) or any(isinstance(other, Array) for other in (target, *others)):
        return None
    return scores.rows(_CLASS_AXIS) if without(scores.shape, _CLASS_AXIS) == target.shape else None
