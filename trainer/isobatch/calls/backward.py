"""Runs one of a loop's backward passes, in which the layers that run again behave as they did in their calls."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn

from isobatch import _compat, batch_norm, rng
from isobatch.calls import draws
from isobatch.calls.memory_watch import MemoryWatch
from isobatch.calls.suspension import passing_through
from isobatch.memory import is_out_of_memory
from isobatch.options import SplitOptions
from isobatch.randomness.draws import MadeDraws
from isobatch.step.observer import Observer
from isobatch.units import format_bytes

log = logging.getLogger("isobatch")


def run_backward(
    function: Callable[[], Any],
    modules: Sequence[nn.Module],
    repeatable: draws.RepeatableDraws,
    watch: MemoryWatch,
    options: SplitOptions,
) -> Any:
    """Return what the function gives, after calls of those modules. Raises `DoesNotFitError`."""
    new_draws: MadeDraws = {}
    with ExitStack() as stack:
        if watch.is_on or watch.is_needed:
            stack.enter_context(watch.watching(stays_on=False))
            if _compat.innermost_pack_hook() is None:
                stack.enter_context(watch.offloader.saving())
        if options.randomness != "native":
            key = draws.next_key()
            stack.enter_context(rng.seeded_torch(watch.device, key, key))
        stack.enter_context(_observer(modules, repeatable.for_backward(new_draws), watch, options).active())
        result = _explaining_shortage(function, modules, watch)
    if new_draws:
        draws.use_up_key()
    return result


def _observer(modules: Iterable[nn.Module], made: MadeDraws, watch: MemoryWatch, options: SplitOptions) -> Observer:
    layers: dict[str, nn.Module] = {}
    if options.batch_norm_group is not None or watch.device.type == "cuda":
        unique = dict.fromkeys(layer for module in modules for layer in module.modules())
        layers = {str(index): layer for index, layer in enumerate(unique)}
    group = options.batch_norm_group
    return Observer(layers, watch.device, options.randomness, group, {}, lambda: None, made_draws=made)


def _explaining_shortage(function: Callable[[], Any], modules: Sequence[nn.Module], watch: MemoryWatch) -> Any:
    try:
        return function()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        log.debug("%s", error)
    watch.is_short = True
    with passing_through():
        watch.memory.release()
    has_batch_norm = batch_norm.training_layers(layer for module in modules for layer in module.modules())
    option = "a batch_norm_group, which lets BatchNorm run in parts" if has_batch_norm else "a smaller max_micro_batch"
    raise watch.memory.does_not_fit(
        f"A backward pass needs more than {format_bytes(watch.memory.capacity())}, with all offloaded that can be. "
        "What the loop itself computes, and each layer that mixes rows, must fit for the whole batch. Give the run "
        f"more memory, make the batch smaller, or set {option}."
    )
