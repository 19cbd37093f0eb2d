"""A sweep's trials in memory, with the running totals that decide whether it needs more."""

import math
import time
from collections import Counter

from isosweep.store.rows import StoredSweep, StoredTrial
from isosweep.sweepfile.metric import Metric

FAILURES_THAT_STOP = 3
"""If this many trials fail before any gives a result, the rest would fail too."""


class Tally:
    def __init__(self, metric: Metric) -> None:
        self._metric, self._sign = metric, metric.sign
        self.trials: list[StoredTrial] = []
        self.queued: dict[int, StoredTrial] = {}
        self.counts: Counter[str] = Counter()
        self.sampled = 0
        """The trials that count against the cap."""
        self.device_seconds = 0.0
        self.best: float | None = None
        self.control: StoredTrial | None = None
        """A trial that is known to train, and if possible to validate and to complete."""
        self.with_weights: dict[int, StoredTrial] = {}

    def put(self, trial: StoredTrial) -> None:
        if trial.number < len(self.trials):
            self.counts[self.trials[trial.number].state] -= 1
            self.device_seconds -= self.trials[trial.number].device_seconds
        else:
            self.sampled += not trial.is_extra
        self.trials[trial.number : trial.number + 1] = [trial]
        self.counts[trial.state] += 1
        self.device_seconds += trial.device_seconds
        _set_or_drop(self.queued, trial, trial.state == "queued")
        _set_or_drop(self.with_weights, trial, trial.state == "complete" and bool(trial.checkpoints))
        is_reached = trial.value is not None and trial.state == "complete"  # any other may yet fail
        if is_reached and (self.best is None or self.rank(trial) < self.best * self._sign):
            self.best = trial.value
        if trial.state == "complete" or (trial.micro_batch is not None and not (self.control and self.control.curve)):
            self.control = trial

    def rank(self, trial: StoredTrial) -> float:
        """Lower is better."""
        return math.inf if trial.value is None else trial.value * self._sign

    def limit_reached(self, sweep: StoredSweep) -> str | None:
        """The sweep-file key that forbids sampling another trial."""
        spec, limits, target = sweep.spec, sweep.spec.limits, self._metric.target
        reached = {
            "metric.target": target is not None and self.best is not None and (self.best - target) * self._sign <= 0,
            "run_cap": spec.trial_limit is not None and self.sampled >= spec.trial_limit,
            "wall_time": limits.wall_time is not None and time.time() - sweep.created_at >= limits.wall_time,
            "device_hours": limits.device_hours is not None and self.device_seconds >= limits.device_hours * 3600,
        }
        return next((key for key, is_reached in reached.items() if is_reached), None)

    def is_broken(self, sweep: StoredSweep) -> bool:
        if self.counts["complete"] or self.counts["pruned"] or self.counts["failed"] < FAILURES_THAT_STOP:
            return False
        failed = (trial for trial in self.trials[sweep.forgiven :] if trial.state == "failed")
        return sum(trial.cause != "diverged" for trial in failed) >= FAILURES_THAT_STOP


def _set_or_drop(index: dict[int, StoredTrial], trial: StoredTrial, belongs: bool) -> None:
    if belongs:
        index[trial.number] = trial
    else:
        index.pop(trial.number, None)
