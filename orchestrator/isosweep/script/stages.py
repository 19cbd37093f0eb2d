"""Tells what a trainer is doing when a program logs its metric, which decides whether the value counts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from isosweep import _compat

REHEARSAL = "rehearsal"
"""The stage of the sanity check, and of the runs of a learning-rate or batch-size finder. Their values never count."""
UNTRAINED = ("untrained test", "untrained validate")
"""The stages of an evaluation before any update. It may be a baseline, so it is no point of the trial's curve."""
TRAINING = "training"
VALIDATION = "validation"
"""The stage of a validation inside `fit`."""
BY_PRECEDENCE = ("fast_dev_run", *UNTRAINED, "test", "validate", TRAINING, VALIDATION)
"""The stages in rising order. A value from one replaces those from the earlier ones, which then no longer count."""

_declared: ContextVar[str | None] = ContextVar("stage", default=None)


@contextmanager
def declared(stage: str) -> Iterator[None]:
    """Make that the stage of the block. A Lightning trainer needs none of this, since it is found on the stack."""
    token = _declared.set(stage)
    try:
        yield
    finally:
        _declared.reset(token)


def current() -> str | None:
    """Return the stage of the trainer whose hook or step is running in this thread, or None outside any trainer."""
    if stage := _declared.get():
        return stage
    trainer, is_tuning = _compat.running_trainer()
    if is_tuning or getattr(trainer, "sanity_checking", False):
        return REHEARSAL
    if trainer is None:
        return None
    if trainer.fast_dev_run:
        return "fast_dev_run"
    if trainer.state.fn == "fit":
        return VALIDATION if trainer.validating else TRAINING
    stage = "validate" if trainer.state.fn == "validate" else "test"
    return stage if trainer.global_step else f"untrained {stage}"
