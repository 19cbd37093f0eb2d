"""Weights a micro-batch's loss by its share of the update's targets, so that the sum is the whole batch's loss.

A step returns a mean over its own targets. For micro-batches with means m_i over n_i targets, the whole batch's mean
is the sum of m_i * n_i / n, where n is the sum of the n_i on all ranks. A loss of several terms has a count for each.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from isobatch.batches.batch import LOSS, TargetCounts
from isobatch.errors import UsageError

_MIN_TOLERANCE = 1e-4
"""How far a loss may always be from the sum of its terms, relative to their size. Half precision is allowed more."""


def weighted_loss(output: Any, targets: TargetCounts, total_targets: TargetCounts) -> Tensor | None:
    """Return what a micro-batch adds to the update's loss, given its step's output.

    `targets` are the micro-batch's counts, and `total_targets` the whole update's. Returns None if the step returned
    None or no term has a target. Raises a `UsageError` if the output lacks a term that has targets.
    """
    if output is None:
        return None
    terms = loss_terms(output)
    loss = None
    for name, count in targets.items():
        if not count:  # A mean over nothing is NaN.
            continue
        if not isinstance(terms.get(name), Tensor):
            raise _missing_term_error(name, output)
        weighted_term = terms[name] * (count / total_targets[name])
        loss = weighted_term if loss is None else loss + weighted_term
    return loss


def loss_terms(output: Any) -> Mapping[str, Any]:
    """Return a step's output as a mapping, in which a bare loss has the key `LOSS`."""
    return output if isinstance(output, Mapping) else {LOSS: output}


def check_terms_add_up(output: Any, targets: TargetCounts) -> None:
    """Raise a `UsageError` if the loss is not the sum of its counted terms, since only those are trained on."""
    if output is None or LOSS in targets:
        return
    terms = loss_terms(output)
    names = [name for name, count in targets.items() if count and name in terms]
    counted_terms = [torch.as_tensor(terms[name]).detach() for name in names]
    if not counted_terms or not isinstance(terms.get(LOSS), Tensor):
        return
    loss = terms[LOSS].item()
    values = [term.item() for term in counted_terms]
    total = sum(values)
    rounding = max(4 * torch.finfo(term.dtype).eps for term in counted_terms)
    tolerance = max(_MIN_TOLERANCE, rounding) * sum(abs(value) for value in values)
    if abs(loss - total) > tolerance:
        raise UsageError(
            f"The step returned a loss of {loss:.6g}, but its terms {sorted(targets)} sum to {total:.6g}. Return "
            "each term already multiplied by its weight, and give every term of the loss a key in count_targets."
        )


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """Return the weighted mean of numbers or tensors, in at least 32 bits.

    A value of weight 0 is left out, since a mean over nothing is NaN. Equal numbers come back without rounding.
    """
    kept = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    if not kept:
        return values[0]
    first, _ = kept[0]
    if all(not isinstance(value, Tensor) and value == first for value, _ in kept):
        return first
    total_weight = sum(weights)
    return sum(_at_least_float32(value) * (weight / total_weight) for value, weight in kept)


def _at_least_float32(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(torch.promote_types(value.dtype, torch.float32))
    return value


def _missing_term_error(name: str, output: Any) -> UsageError:
    got = f"the keys {sorted(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
    if name == LOSS:
        return UsageError(f"A training step must return the loss, or a dict with a 'loss' key, but it returned {got}.")
    return UsageError(
        f"count_targets counts the term {name!r}, but the step returned {got}. "
        f"Return a dict that holds 'loss' and each term's mean, such as {{'loss': ..., {name!r}: ...}}."
    )
