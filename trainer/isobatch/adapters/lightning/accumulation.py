"""Reads what a trainer's `accumulate_grad_batches` asks for, and refuses the uses of it that cannot be kept."""

import inspect
import re
from contextlib import suppress
from typing import Any

from lightning.pytorch.callbacks import GradientAccumulationScheduler

from isobatch.adapters.lightning import _compat
from isobatch.adapters.lightning.batch_groups import Grouping
from isobatch.errors import UsageError

_IS_GROUPS_LAST = re.compile(r"\(\w*idx \+ 1\) ?% ?[\w.]*accum\w*|\w*idx ?% ?([\w.]*accum\w*) == \1 - 1")
_IS_GROUPS_FIRST = re.compile(r"\w*idx ?% ?[\w.]*accum\w* [=!]= 0")
_UNREACHABLE_CONDITIONS = {
    "on_train_batch_start": _IS_GROUPS_LAST,
    "training_step": _IS_GROUPS_LAST,
    "on_train_batch_end": _IS_GROUPS_FIRST,
}
"""For each method, the test for a place in the group at which it is never called."""


def grouping_of(trainer: Any) -> Grouping:
    """Return how the training loaders' batches are grouped in the present epoch, or else in the first."""
    size = _compat.accumulation_before_averaging(trainer) or trainer.accumulate_grad_batches
    if not _compat.has_started_an_epoch(trainer):
        size = first_group_size(trainer)
    if size == 1 or not trainer.lightning_module.automatic_optimization:
        return Grouping()
    if not isinstance(size, int) or size < 1:
        raise UsageError(f"accumulate_grad_batches must be a whole number of 1 or more, and it is {size!r}.")
    return Grouping(size, _compat.epoch_length(trainer))


def first_group_size(trainer: Any) -> int:
    """Return the `accumulate_grad_batches` of the first epoch, which a scheduler sets only as that starts."""
    for callback in trainer.callbacks:
        if isinstance(callback, GradientAccumulationScheduler):
            return callback.get_accumulate_grad_batches(0)
    size: int = trainer.accumulate_grad_batches
    return size


def refuse_change_in_mid_epoch(at_start: int, now: int) -> None:
    """Raise `UsageError` if the size of the groups has changed since the epoch's loaders began to make them."""
    if now != at_start:
        raise UsageError(
            f"accumulate_grad_batches went from {at_start} to {now} in mid-epoch, when the epoch's batches were being "
            "loaded already. Change it only in on_train_epoch_start, or use GradientAccumulationScheduler."
        )


def refuse_unreachable_conditions(trainer: Any) -> None:
    """Raise `UsageError` if the source of a hook waits for a batch of each group that it is never given."""
    for owner in (trainer.lightning_module, *trainer.callbacks):
        for name, pattern in _UNREACHABLE_CONDITIONS.items():
            if found := pattern.search(_code_of(getattr(owner, name, None))):
                raise UsageError(
                    f"{type(owner).__name__}.{name} tests `{found[0]}`. But the batches of one update run as one "
                    "batch, so it is called once for each update, and that test always gives the same answer. Remove "
                    "the test, and run what it guards on every call."
                )


def _code_of(method: Any) -> str:
    with suppress(OSError, TypeError):
        return re.sub(r"#.*", "", inspect.getsource(method))
    return ""
