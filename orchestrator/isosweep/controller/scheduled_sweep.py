"""Holds what the scheduler knows of one sweep: its settings, its trials and their totals, all in memory."""

import hashlib
import json
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from isosweep.controller.agent_failures import AgentFailures
from isosweep.controller.pausing import Pausing
from isosweep.protocol.agent_api import AgentInfo, CodeVersion
from isosweep.protocol.records import OPEN_STATES
from isosweep.search.data_shares import DataShares
from isosweep.search.samplers import Search
from isosweep.search.study import Space
from isosweep.storage.tables import StoredSweep, StoredTrial
from isosweep.sweepfile.schema import Sweep


@dataclass(frozen=True)
class Timestamp:
    """Holds one moment on two clocks, in seconds. A replay may give both the same made-up number."""

    monotonic: float
    """For waits, which a change of the system's clock must not disturb."""
    wall: float
    """For `limits.wall_time`, which counts from the sweep's stored `created_at`."""

    @classmethod
    def now(cls) -> "Timestamp":
        """Return the present moment."""
        return cls(time.monotonic(), time.time())


class ScheduledSweep:
    """Holds one sweep as the scheduler sees it. It touches no database or file."""

    def __init__(self, stored: StoredSweep, trials: Sequence[StoredTrial] = ()) -> None:
        self.name = stored.spec.name
        self.failures = AgentFailures()
        self.last_started_at = 0.0
        """When one of its attempts last started, on the monotonic clock."""
        self.is_waiting_for_wandb = False
        """While its launch waits for W&B, it starts no trial."""
        self.reset(stored, trials)

    def reset(self, stored: StoredSweep, trials: Sequence[StoredTrial]) -> None:
        """Replace the sweep's row and all of its trials. What is known of agents' failures is kept."""
        self.set_stored(stored)
        self.space = Space(self.spec)
        self.index = TrialIndex(self.spec.objective.sign, max(self.spec.ladder, default=None))
        self.search = Search(self.spec, self.space)
        self.shares = DataShares(self.spec)
        self.pausing = Pausing(self) if self.spec.pauses_trials else None
        for trial in trials:
            self.put(trial)

    def put(self, trial: StoredTrial, now: Timestamp | None = None) -> None:
        """Add the next trial, or replace a trial with its latest state. `now` is given if that has just changed."""
        previous = self.trials[trial.number] if trial.number < len(self.trials) else None
        self.index.put(trial)
        self.search.observe(trial)
        self.shares.observe(trial)
        if self.pausing is not None:
            self.pausing.observe(previous, trial, now)

    def set_stored(self, stored: StoredSweep) -> None:
        """Replace the sweep's row."""
        code_version = None
        archive = stored.archives[-1] if stored.archives else None
        data = stored.data.entries if stored.data else None
        if stored.code or archive or stored.spec.same_data:
            digest = hashlib.sha256(json.dumps([stored.key, stored.code, archive, data]).encode()).hexdigest()
            code_version = CodeVersion(
                key=digest[:16],
                sweep=stored.spec.name,
                sweep_key=stored.key,
                code=stored.code or {},
                archive=archive,
                data_paths=stored.spec.same_data,
            )
        self.stored = stored
        self.code_version = code_version

    @property
    def spec(self) -> Sweep:
        """Return the sweep file's contents."""
        return self.stored.spec

    @property
    def trials(self) -> list[StoredTrial]:
        """Return all trials, by number."""
        return self.index.trials

    @property
    def has_ended(self) -> bool:
        """Return whether the sweep is finished, stopped, cancelled or failed."""
        return self.stored.state not in OPEN_STATES

    def matches_name(self, name: str | None) -> bool:
        """Return whether an agent that was given this sweep name, or none, works on this sweep."""
        return name in (None, self.name, self.stored.family)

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

        A trial in training is granted its data to the end, or under `freeze_thaw` until its next review. A ladder keeps
        to the limit by its number of trials instead.
        """
        limit = (spec or self.spec).limits.full_trials
        if limit is None or self.spec.ladder:
            return math.inf
        counted = {trial.number: trial for trial in self.trials if not trial.was_queued_by_user}
        used = sum(max(0, self.shares.seen_by(trial) - trial.inherited_share) for trial in counted.values())
        for number in self.index.in_training() & counted.keys():
            reports = len(counted[number].curve)
            if self.pausing is not None and self.shares.is_length_known:
                used += self.shares.until_review(reports)
            else:
                used += 1 - self.shares.after(reports)
        return limit - used

    def why_ineligible(self, agent: AgentInfo, now: Timestamp) -> str | None:
        """Return why the agent takes none of the sweep's trials, or None if it may take them."""
        precision = self.spec.training.precision
        if precision not in agent.precisions:
            return f"its device cannot run {precision}"
        if self.code_version is not None:
            difference = agent.code.get(self.code_version.key)
            if difference:
                return difference
        if reason := self.failures.why_benched(agent, now.monotonic):
            return f"it is benched, because a trial that runs elsewhere fails there. {reason}"
        return None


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
        """The same, without the trials that have only run in an earlier sweep."""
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
