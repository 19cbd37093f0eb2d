"""Holds what a search knows of one sweep: its settings, its limits, its trials and their totals, all in memory."""

import math
import time
from collections import Counter
from dataclasses import dataclass

from isosweep.search.data_shares import DataShares
from isosweep.search.samplers import Search
from isosweep.search.study import Space
from isosweep.storage.tables import StoredSweep, StoredTrial
from isosweep.sweepfile.schema import Sweep

MAX_FIRST_FAILURES = 3
"""If this many trials fail or give no value before any gives a result, the rest would do the same."""


@dataclass(frozen=True)
class Timestamp:
    """Holds one moment on two clocks, in seconds. A replay may give both the same made-up number."""

    monotonic: float
    """The time for measuring waits, which a change of the system's clock must not disturb."""
    wall: float
    """The time since 1970, for `limits.wall_time`, which counts from the sweep's stored `created_at`."""

    @classmethod
    def now(cls) -> "Timestamp":
        """Return the present moment."""
        return cls(time.monotonic(), time.time())


class SearchState:
    """Holds one sweep as its policy sees it. It touches no database or file."""

    def clear(self, stored: StoredSweep) -> None:
        """Start from the sweep's row, with no trials."""
        self.stored = stored
        self.space = Space(self.spec)
        self.index = TrialIndex(self.spec.objective.sign, max(self.spec.ladder, default=None))
        self.search = Search(self.spec, self.space)
        self.shares = DataShares(self.spec)

    def put(self, trial: StoredTrial) -> None:
        """Add the next trial, or replace a trial with its latest state."""
        self.index.put(trial)
        self.search.observe(trial)
        self.shares.observe(trial)

    @property
    def spec(self) -> Sweep:
        """Return the sweep file's contents."""
        return self.stored.spec

    @property
    def trials(self) -> list[StoredTrial]:
        """Return all trials, by number."""
        return self.index.trials

    @property
    def has_result(self) -> bool:
        """Return whether a trial has been pruned or has completed with a value. With no metric, none needs a value."""
        without_value = 0 if self.spec.metric is None else len(self.index.without_value)
        return self.index.own_counts["pruned"] > 0 or self.index.own_counts["complete"] > without_value

    def wants_more_trials(self, now: Timestamp) -> bool:
        """Return whether the sweep will sample more trials, now or once it is no longer paused."""
        return self.stored.state in ("running", "paused") and not self.limit_reached(now) and not self._only_fails()

    def limit_reached(self, now: Timestamp, spec: Sweep | None = None) -> str | None:
        """Return the sweep-file key that forbids sampling another trial, if any. `spec` gives other limits to try."""
        spec = spec or self.spec
        metric = spec.objective
        best = self.index.best_value
        if metric.target is not None and best is not None and (best - metric.target) * metric.sign <= 0:
            return "metric.target"
        for key, limit in spec.trial_limits.items():
            if self.index.sampled >= limit:
                return "run_cap" if key == "grid" else key
        if self.data_left(spec) < 1 - 1e-9:
            return "full_trials"
        return self.time_limit_reached(now, spec)

    def time_limit_reached(self, now: Timestamp, spec: Sweep | None = None) -> str | None:
        """Return `wall_time` or `device_hours`, if that limit has been reached."""
        limits = (spec or self.spec).limits
        if limits.wall_time is not None and now.wall - self.stored.created_at >= limits.wall_time:
            return "wall_time"
        if limits.device_hours is not None and self.index.device_seconds >= limits.device_hours * 3600:
            return "device_hours"
        return None

    def data_left(self, spec: Sweep | None = None) -> float:
        """Return how many whole trials' data `limits.full_trials` leaves, beyond what is seen or has been granted.

        A trial in training is granted its data to the end, or if it may be paused until its next review. A ladder keeps
        to the limit by its number of trials instead.
        """
        limit = (spec or self.spec).limits.full_trials
        if limit is None or self.spec.ladder:
            return math.inf
        counted = {trial.number: trial for trial in self.trials if not trial.was_queued_by_user}
        used = sum(max(0, self.shares.seen_by(trial) - trial.inherited_share) for trial in counted.values())
        for number in self.index.in_training() & counted.keys():
            reports = len(counted[number].curve)
            if self.spec.pauses_trials and self.shares.is_length_known:
                used += self.shares.until_review(reports)
            else:
                used += 1 - self.shares.after(reports)
        return limit - used

    def _only_fails(self) -> bool:
        """Return whether several trials have failed or given no value, not by diverging, and none has a result."""
        if self.has_result or self.index.own_counts["paused"]:
            return False
        recent = [trial for trial in self.trials[self.stored.forgiven :] if not trial.has_only_run_elsewhere]
        failures = [trial for trial in recent if trial.state in ("failed", "complete") and trial.cause != "diverged"]
        return len(failures) >= MAX_FIRST_FAILURES


class TrialIndex:
    """Holds a sweep's trials with running totals, so that a decision need not go through them all.

    `sign` is 1 if the metric is minimized, and -1 if it is maximized. `top_rung` is None without a ladder.
    """

    def __init__(self, sign: int, top_rung: float | None) -> None:
        self._sign = sign
        self._top_rung = top_rung
        self.trials: list[StoredTrial] = []
        self.queued: dict[int, StoredTrial] = {}
        self.running: dict[int, StoredTrial] = {}
        self.paused: dict[int, StoredTrial] = {}
        self.without_value: dict[int, StoredTrial] = {}
        """The sweep's own trials that have completed with no value."""
        self.counts: Counter[str] = Counter()
        """How many trials are in each state."""
        self.own_counts: Counter[str] = Counter()
        """How many trials are in each state, without those that have only run in an earlier sweep."""
        self.sampled = 0
        """How many trials count against the run cap."""
        self.device_seconds = 0.0
        self.best_value: float | None = None
        """The best value of a complete trial on the top rung, other than a repeat. Any other trial may yet fail."""
        self.known_good: StoredTrial | None = None
        """A trial that is known to train, and if possible to validate and to complete."""
        self._with_weights: dict[int, StoredTrial] = {}

    def put(self, trial: StoredTrial) -> None:
        """Add the next trial, or replace a trial with its latest state."""
        if trial.number < len(self.trials):
            previous = self.trials[trial.number]
            self.counts[previous.state] -= 1
            self.own_counts[previous.state] -= not previous.has_only_run_elsewhere
            self.device_seconds -= previous.device_seconds
            self.trials[trial.number] = trial
        else:
            if not trial.is_extra:
                self.sampled += 1
            self.trials.append(trial)
        self.counts[trial.state] += 1
        self.own_counts[trial.state] += not trial.has_only_run_elsewhere
        self.device_seconds += trial.device_seconds

        is_complete = trial.state == "complete"
        _set_membership(self.queued, trial, trial.state == "queued")
        _set_membership(self.running, trial, trial.state == "running")
        _set_membership(self.paused, trial, trial.state == "paused")
        has_no_value = is_complete and trial.value is None and not trial.has_only_run_elsewhere
        _set_membership(self.without_value, trial, has_no_value)
        _set_membership(self._with_weights, trial, is_complete and bool(trial.checkpoints))

        may_be_best = is_complete and trial.budget == self._top_rung and trial.repeat_of is None
        if may_be_best and self._loss(trial.value) < self._loss(self.best_value):
            self.best_value = trial.value

        has_trained = trial.micro_batch is not None
        knows_one_that_validated = self.known_good is not None and bool(self.known_good.curve)
        if is_complete or (has_trained and not knows_one_that_validated):
            self.known_good = trial

    def in_training(self) -> set[int]:
        """Return the numbers of the trials that are running, or queued to run."""
        return self.running.keys() | self.queued.keys()

    def ranked_with_weights(self) -> list[StoredTrial]:
        """Return the complete trials that still have a checkpoint: by rung from the top, and then the best first."""
        trials = self._with_weights.values()
        return sorted(trials, key=lambda trial: (-(trial.budget or 0), self._loss(trial.value), trial.number))

    def _loss(self, value: float | None) -> float:
        """Return a number that is lower for a better value, and highest for none."""
        return math.inf if value is None else value * self._sign


def _set_membership(group: dict[int, StoredTrial], trial: StoredTrial, belongs: bool) -> None:
    if belongs:
        group[trial.number] = trial
    else:
        group.pop(trial.number, None)
