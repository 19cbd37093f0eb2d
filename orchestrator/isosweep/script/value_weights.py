"""Holds a copy of the weights that our trainer has last evaluated, and saves it if that gives the trial's value.

The copy is taken as the evaluation runs, since a callback may swap other weights in for just that long. Only rank 0
keeps one. `trial.program_weights` is the other end.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from isosweep.script import connection


@dataclass
class Weights:
    """Holds one copy, with what is known of it."""

    write: Callable[[Path], None]
    """Writes it as a Lightning checkpoint without the optimizers. Raises `OSError` if the disk refuses it."""
    update: int | None
    """How many updates had made these weights. None if they were loaded from a file that this process did not write."""
    is_current: bool = True
    """Whether whatever the trainer's hooks log now is taken to come from them."""
    logged_values: set[float] = field(default_factory=set)
    """What their evaluation logged, which a script may report later."""


@dataclass
class _State:
    latest: Weights | None = None


_state = _State()


def latest() -> Weights | None:
    """Return the copy that is held."""
    return _state.latest


def hold(weights: Weights | None) -> None:
    """Replace the copy that is held."""
    _state.latest = weights


def save_for(value: float, is_in_trainer: bool) -> None:
    """Save the weights for a value that has just become the trial's.

    One that is logged outside any trainer is known to come from them only if their evaluation has logged it too.
    """
    weights = _state.latest
    if weights is not None and (weights.is_current or not is_in_trainer):
        save(weights, value if is_in_trainer or value in weights.logged_values else None)


def save(weights: Weights, value: float | None) -> None:
    """Give the trial these weights, with the value that they are known to have given."""
    file = Path(connection.trial_info()["weights_folder"], f"weights-{uuid.uuid4().hex}.ckpt")
    try:
        weights.write(file)
    except OSError as error:
        file.unlink(missing_ok=True)
        connection.call_trial("weights_lost", reason=error.strerror)
        raise SystemExit(connection.STOPPED) from None
    connection.call_trial("weights", name=file.name, update=weights.update, value=value)
