"""Says how much of a whole trial's data each trial has seen, which is the unit of `limits.full_trials`."""

import math
from statistics import median_high

from isosweep.storage.tables import StoredTrial
from isosweep.sweepfile.schema import Sweep

_MAX_REVIEWS = 20
"""How often in its life a trial's slot is reconsidered, if it reports more often than that."""
_MAX_LENGTHS_KEPT = 25


class DataShares:
    """Converts a count of reports into a share of a whole trial, from 0 to 1.

    A recipe's validations are evenly spaced in its budget. A program's length is not stated anywhere, so it is taken to
    be the median number of iterations of the complete trials. Until there is one, the longest trial stands for it.
    """

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._complete_lengths: dict[int, int] = {}
        self._length = sweep.training.validations if sweep.has_known_length else 1

    @property
    def is_length_known(self) -> bool:
        """Whether the length of a whole trial is known."""
        return self._sweep.has_known_length or bool(self._complete_lengths)

    def observe(self, trial: StoredTrial) -> None:
        """Learn a program's length from a trial's latest state."""
        if self._sweep.has_known_length or not trial.curve:
            return
        iterations = self._iterations(len(trial.curve))
        if trial.state == "complete" and len(self._complete_lengths) < _MAX_LENGTHS_KEPT:
            self._complete_lengths[trial.number] = iterations
            self._length = median_high(self._complete_lengths.values())
        elif not self._complete_lengths:
            self._length = max(self._length, iterations)

    def after(self, reports: int) -> float:
        """Return the share that an unfinished trial has seen after that many reports."""
        return min(1, self._iterations(reports) / self._length)

    def seen_by(self, trial: StoredTrial) -> float:
        """Return the share that the trial has seen. A failed one is taken to have got as far as its next report."""
        if trial.state == "complete":
            return 1
        if trial.state == "failed":
            return self.after(len(trial.curve) + 1)
        return self.after(len(trial.curve))

    def is_review(self, reports: int) -> bool:
        """Return whether a trial's slot is reconsidered after that many reports."""
        return self._period(reports) > self._period(reports - 1)

    def until_review(self, reports: int) -> float:
        """Return the share that a trial with that many reports sees until its next review, or its end."""
        if not self.is_length_known:
            return 1 - self.after(reports)
        later = reports + 1
        while self.after(later) < 1 and not self.is_review(later):
            later += 1
        return self.after(later) - self.after(reports)

    def _period(self, reports: int) -> int:
        return math.floor(self.after(reports) * _MAX_REVIEWS + 1e-9)

    def _iterations(self, reports: int) -> int:
        steps = self._sweep.steps
        return steps[min(reports, len(steps)) - 1] + 1 if reports > 0 else 0
