"""A micro-batch's share of the update's loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from isobatch.batches.batch import LOSS, Counts
from isobatch.errors import UsageError


def terms_of(output: Any) -> Mapping[str, Any]:
    return output if isinstance(output, Mapping) else {LOSS: output}


def weighted_loss(output: Any, counts: Counts, totals: Counts) -> Tensor | None:
    """The sum over terms of mean x (its targets here / its targets in the update); None if no term has a target."""
    if output is None:
        return None
    terms, loss = terms_of(output), None
    for name, count in counts.items():
        if count:
            if not isinstance(terms.get(name), Tensor):
                raise UsageError(_missing(name, output))
            share = terms[name] * (count / totals[name])
            loss = share if loss is None else loss + share
    return loss


def check_terms(output: Any, counts: Counts) -> None:
    """Refuse a loss that holds more than its named terms, since the rest would not be trained on."""
    if output is None or LOSS in counts:
        return
    terms = terms_of(output)
    parts = [torch.as_tensor(terms[name]).detach() for name, count in counts.items() if count and name in terms]
    if not parts or not isinstance(terms.get(LOSS), Tensor):
        return
    loss, total = terms[LOSS].item(), sum(part.item() for part in parts)
    slack = max(1e-4, *(4 * torch.finfo(part.dtype).eps for part in parts)) * sum(abs(part.item()) for part in parts)
    if abs(loss - total) > slack:
        raise UsageError(
            f"training_step returned a loss of {loss:.6g}, but its terms {sorted(counts)} sum to {total:.6g}. Return "
            "each term already multiplied by its weight, and give every term of the loss a key in count_targets."
        )


def _missing(name: str, output: Any) -> str:
    got = f"the keys {sorted(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
    if name == LOSS:
        return f"training_step must return the loss, or a dict with a 'loss' key, but it returned {got}."
    return (
        f"count_targets counts the term {name!r}, but training_step returned {got}. "
        f"Return a dict that holds 'loss' and each term's mean, such as {{'loss': ..., {name!r}: ...}}."
    )
