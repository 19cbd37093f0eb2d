"""Adds rows to a W&B run that already has later steps, as a resumed one does.

W&B drops a row whose `step` is below the run's. Such a row goes to the run's next free step instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from isosweep import _compat
from isosweep.script.connection import leaves_row_open

STEP_KEY = "sweep/step"
"""The key under which a row that was logged with `step=` keeps that step, wherever W&B has put the row."""


class StepMapper:
    """Follows the calls to `log` that one start of a script makes, and gives each the step to pass to W&B."""

    def __init__(self, run: Any) -> None:
        self._run = run
        # The summary is asked because `run.step` is 0 until something has been logged.
        self._first_free_step = int(run.summary.get(_compat.WANDB_STEP_KEY, -1)) + 1
        self._script_step = 0
        """What the script's step would be in a run that had never been resumed."""
        self.is_row_open = False
        """Whether W&B is holding the latest row back, for more values at the same step."""

    def map_step(self, step: int | None, commit: bool | None) -> int | None:
        """Return the step to log at. One that goes backwards is left as it is, so W&B drops it as it always does."""
        if step is not None and step < self._script_step:
            return step
        closes_row = self.is_row_open and step is not None and step > self._script_step
        self.advance(step, commit)
        self.is_row_open = leaves_row_open(step, commit)
        if step is None:
            return None
        free_step: int = max(self._first_free_step, self._run.step)
        if closes_row:
            free_step += 1
        return max(step, free_step)

    def advance(self, step: int | None, commit: bool | None) -> None:
        """Move the script's step past a call to `log`. Call it directly for a row that the run has already."""
        if step is not None:
            if step < self._script_step:
                return
            self._script_step = step
        if not leaves_row_open(step, commit):
            self._script_step += 1


def add_missing_rows(
    run: Any, log: Callable[..., Any], entries: Iterable[Any], counter_key: str, rows_present: int
) -> int:
    """Log the rows of an attempt's history that come after those present, and return the last row's number.

    `counter_key` is the key that numbers the attempt's rows, and `log` takes the arguments of `run.log`.
    """
    steps = StepMapper(run)
    last_row = rows_present
    for entry in entries:
        if "open" in entry:  # The script has opened its run again, and counts its steps from the start.
            _close_row(log, steps)
            steps = StepMapper(run)
        if "log" not in entry:
            continue
        row = entry["log"]
        step = entry.get("step")
        commit = entry.get("commit")
        if row.get(counter_key, 0) <= last_row:
            steps.advance(step, commit)
            continue
        last_row = row[counter_key]
        if step is not None:
            row = {STEP_KEY: step, **row}
        log(row, step=steps.map_step(step, commit), commit=commit)
    _close_row(log, steps)
    return last_row


def _close_row(log: Callable[..., Any], steps: StepMapper) -> None:
    if steps.is_row_open:
        log({}, commit=True)
