"""Defines `fit_to_memory`, with which a plain loop's module calls are cut to fit."""

from typing import TypeVar

from torch import nn

from isobatch.adapters.plain import settings
from isobatch.adapters.plain.loop import LOOP
from isobatch.errors import UsageError
from isobatch.options import Randomness, SplitMode, SplitOptions
from isobatch.units import parse_bytes

M = TypeVar("M", bound=nn.Module)


def fit_to_memory(
    model: M,
    *,
    memory_limit: int | str | None = None,
    max_micro_batch: float | None = None,
    split: SplitMode = "auto",
    randomness: Randomness = "keyed",
    batch_norm_group: int | None = None,
) -> M:
    """Make each call of the model, or of one of its parts, give the whole batch's result in the memory that there is.

    It returns the model itself, and holds for its copies too. A later call replaces the model's settings. In a sweep,
    the agent's limits apply where they are stricter.

    Args:
        model: The module that the loop calls, which may be compiled, or wrapped by DDP, Accelerate or Fabric.
        memory_limit: Bytes, or a size such as "2GiB", that the process's tensors must stay within.
        max_micro_batch: The most rows that one forward pass may hold.
        split: How to cut a call that does not fit, as for `isobatch.Trainer`.
        randomness: `keyed` makes a call's random draws the same at any cut. `exact` also keys the dropout in a GPU's
            fused kernels, and `native` leaves all draws to torch.
        batch_norm_group: Make BatchNorm normalise fixed groups of this many rows, and not the whole batch.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"fit_to_memory takes a torch.nn.Module, but it was given a {type(model).__name__}.")
    options = SplitOptions(
        memory_limit=None if memory_limit is None else parse_bytes(memory_limit),
        max_micro_batch=max_micro_batch,
        split=split,
        randomness=randomness,
        batch_norm_group=batch_norm_group,
    )
    settings.store(model, options)
    LOOP.cover_fitted_modules()
    return model
