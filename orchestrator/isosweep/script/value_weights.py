"""Holds a copy of the weights that our trainer has last evaluated, and saves it if that gives the trial's value.

The copy is taken as the evaluation runs, since a callback may swap other weights in for just that long. Only rank 0
keeps one. `trial.program.folder` is the other end.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from isosweep.script import connection, stages


@dataclass
class Weights:
    """Holds one copy of the weights, with what is known of it."""

    write: Callable[[Path], None]
    """Writes the copy, without the optimizers, as its framework loads it. Raises `OSError` if the disk refuses it."""
    update: int | None
    """How many updates had made these weights. None if they were loaded from a file that this process did not write."""
    is_current: bool = True
    """Whether whatever the trainer's hooks log now is taken to come from these weights."""
    logged_values: set[float] = field(default_factory=set)
    """What the evaluation of these weights logged, which a script may report later."""
    suffix: str = ".ckpt"
    """How the name of the file ends. It is empty if `write` makes a folder."""


latest: Weights | None = None
"""The copy of the weights that were last evaluated, or None once training has changed them."""


def save_for(value: float, stage: str | None) -> None:
    """Save the weights for a value that has just become the trial's, which was logged in that stage.

    One from outside an evaluation is known to come from them only if their evaluation has logged it too.
    """
    if latest is not None and (latest.is_current or stage is None):
        save(latest, value, gave_value=stage not in (None, stages.TRAINING) or value in latest.logged_values)


def save(weights: Weights, value: float | None, gave_value: bool) -> None:
    """Give the trial these weights, with the value that they go with, and whether they are known to have given it."""
    file = Path(connection.trial_info()["weights_folder"], f"weights-{uuid.uuid4().hex}{weights.suffix}")
    try:
        weights.write(file)
    except OSError as error:
        connection.delete(file)
        connection.call_trial("weights_lost", reason=error.strerror)
        raise SystemExit(connection.STOPPED) from None
    connection.call_trial("weights", name=file.name, update=weights.update, value=value, gave_value=gave_value)
