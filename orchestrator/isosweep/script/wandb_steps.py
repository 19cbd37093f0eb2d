"""Adding rows to a W&B run that already has later steps, as a resumed one does.

W&B drops a row whose `step` is below the run's. Such a row goes to the run's next free step instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from isosweep.script.connection import leaves_row_open

STEP_KEY = "sweep/step"
"""In each row that was logged with `step=`: that step, wherever W&B has put the row."""


class StepMapper:
    """Follows the calls to `log` of one start of a script, and gives each the step to pass to W&B."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._first_free = int(run.summary.get("_step", -1)) + 1  # `run.step` is 0 until something has been logged
        self._scripts_step = 0
        """What the step would be in a run that had never been resumed."""
        self.is_row_open = False

    def place(self, step: int | None, commit: bool | None) -> int | None:
        """Return the step to log at. One that goes backwards is left as it is, so W&B drops it as it always does."""
        if step is not None and step < self._scripts_step:
            return step
        closes_row = self.is_row_open and step is not None and step > self._scripts_step
        self.skip(step, commit)
        self.is_row_open = leaves_row_open(step, commit)
        return None if step is None else max(step, max(self._first_free, self._run.step) + closes_row)

    def skip(self, step: int | None, commit: bool | None) -> None:
        """Take note of a row that the run has already."""
        if step is None or step >= self._scripts_step:
            self._scripts_step = (self._scripts_step if step is None else step) + (not leaves_row_open(step, commit))


def add_missing_rows(run: Any, log: Callable[..., Any], entries: Iterable[Any], mark: str, present: int) -> int:
    """Log the rows of an attempt's history that come after the first `present`, and return the last row's number.

    `mark` is the key that numbers the attempt's rows.
    """
    steps, last = StepMapper(run), present
    for entry in entries:
        if "open" in entry:  # the script has opened its run again, and counts its steps from the start
            _close_row(log, steps)
            steps = StepMapper(run)
        if "log" not in entry:
            continue
        step, commit = entry.get("step"), entry.get("commit")
        if entry["log"].get(mark, 0) <= last:
            steps.skip(step, commit)
            continue
        last = entry["log"][mark]
        row = entry["log"] if step is None else {STEP_KEY: step, **entry["log"]}
        log(row, step=steps.place(step, commit), commit=commit)
    _close_row(log, steps)
    return last


def _close_row(log: Callable[..., Any], steps: StepMapper) -> None:
    if steps.is_row_open:
        log({}, commit=True)
