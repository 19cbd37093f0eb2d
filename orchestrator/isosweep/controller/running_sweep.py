"""One sweep in a controller's care: which trial is next, what is kept of those that end, and when it has ended.

A sweep's trials in memory, with the running totals that decide whether it needs more.
"""

import hashlib
import json
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from optuna.storages import RDBStorage

from isosweep.checkpoint_store import FolderStore
from isosweep.controller import scheduler
from isosweep.controller.events import EventLog, Notifier
from isosweep.controller.scheduler import Routing
from isosweep.protocol.agent_api import AgentInfo, CodeVersion, Outcome
from isosweep.protocol.records import OPEN_STATES, TrialCheckpoints, WandbSweep
from isosweep.search.samplers import Search, Suggestion
from isosweep.search.study import Space, Study
from isosweep.storage.reader import Reader
from isosweep.storage.tables import StoredSweep, StoredTrial
from isosweep.storage.writer import Writer
from isosweep.sweepfile import features
from isosweep.sweepfile.schema import Sweep
from isosweep.sweepfile.sections import Metric
from isosweep.tracking.wandb_sweep import SweepStateUpdater

FAILURES_THAT_STOP = 3
"""If this many trials fail before any gives a result, the rest would fail too."""
WEIGHTS_KEPT = 3
"""How many of the best trials keep their weights."""


class TrialIndex:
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


@dataclass(frozen=True)
class Services:
    reader: Reader
    writer: Writer
    studies: RDBStorage
    archive: FolderStore
    wandb: SweepStateUpdater
    work: Notifier
    """There may be a trial to lease, or a sweep has ended."""


class RunningSweep:
    """Our tables change first. Memory, the study and the files follow, and `load` can make all three again."""

    def __init__(self, services: Services, name: str) -> None:
        self._services, self.name = services, name
        self.journal, self.routing = EventLog(), Routing()
        self.served_at = self.changed_at = 0.0
        self.is_held_back = False
        """While its launch waits for W&B, it starts no trial."""
        self._untidy: set[int] = set()
        self.load()
        if not self.ended:
            services.wandb.show(self.stored.wandb, self.stored.state)

    def load(self) -> None:
        services = self._services
        self._set(services.reader.sweep(self.name))
        self._features = features.needed_by(self.spec)
        self.space, self.tally = Space(self.spec), TrialIndex(self.spec.objective)
        self.search = Search(self.spec, self.space)
        for trial in services.reader.trials(self.stored.id):
            self.tally.put(trial)
            self.search.observe(trial)
        self._study = Study(services.studies, self.spec, self.space, self.tally.trials)
        services.archive.tidy_all(self.tally.trials)
        self.end_if_over()

    @property
    def spec(self) -> Sweep:
        return self.stored.spec

    @property
    def ended(self) -> bool:
        return self.stored.state not in OPEN_STATES

    @property
    def wants_more(self) -> bool:
        stored, tally = self.stored, self.tally
        return stored.state in ("running", "paused") and not tally.limit_reached(stored) and not tally.is_broken(stored)

    def answers_to(self, name: str | None) -> bool:
        return name in (None, self.name, self.stored.family)

    def objection(self, agent: AgentInfo) -> str | None:
        return self.why_too_old(agent) or self.routing.objection(agent, self.spec, self.source)

    def why_too_old(self, agent: AgentInfo) -> str | None:
        """Say which of the sweep's keys the agent would refuse, if any."""
        unknown = sorted(feature.partition(".")[2] for feature in self._features.difference(agent.features))
        return f"its isosweep is too old for {', '.join(unknown)}. Upgrade it there." if unknown else None

    def queued_for(self, agent: AgentInfo) -> StoredTrial | None:
        """Return the oldest queued trial that the agent may take."""
        queued = self.tally.queued
        for number in sorted(queued):
            if self.routing.may_take(agent, queued[number]):
                return queued[number]
        return None

    @property
    def may_sample(self) -> bool:
        """Whether an agent that can take no queued trial gets a new one. It may leave only a few behind."""
        return len(self.tally.queued) < FAILURES_THAT_STOP and self.wants_more

    def add(self, chosen: Suggestion, retry_of: int | None = None) -> StoredTrial:
        origin: dict[str, Any] = {"sampler": chosen.sampler, "retry_of": retry_of, "memo": chosen.memo or None}
        return self.put(
            self._services.writer.add_trial(self.stored.id, len(self.tally.trials), chosen.params, **origin)
        )

    def put(self, trial: StoredTrial) -> StoredTrial:
        """Take in a change that has been stored."""
        before = self.tally.trials[trial.number] if trial.number < len(self.tally.trials) else trial
        self.tally.put(trial)
        self.search.observe(trial)
        self._study.write(trial)
        if trial.checkpoints != before.checkpoints or trial.has_ended:
            self._tidy(trial)
        if self.spec.recipe is None:
            self.routing.bench_doubted(trial)
        elif self.tally.control is not None and self.routing.drop_doubts():
            self._services.work.notify()
        self.journal.add()
        return trial

    def after_attempt(self, trial: StoredTrial) -> None:
        self.put(trial)
        ranked = sorted(self.tally.with_weights.values(), key=lambda other: (self.tally.rank(other), other.number))
        for beaten in ranked[WEIGHTS_KEPT:]:
            self.put(self._services.writer.update_trial(beaten, checkpoints=[]))
        self.journal.add(trial.summary(self.spec.objective.name))
        self.end_if_over()
        if self.tally.queued or self.wants_more:
            self._services.work.notify()

    def end_queued(self, trial: StoredTrial, state: str) -> None:
        self.after_attempt(self._services.writer.update_trial(trial, **scheduler.unfinished(state)))

    def fail_stranded(self, live: Sequence[AgentInfo], grace: float) -> None:
        """Fail the trials that wait for a bigger agent, or for a second opinion, when there is none to be had.

        One that has already trained on a bigger agent waits for that to come back, and one that has not outgrown any
        waits for memory to be free.
        """
        may_be_cleared = self.spec.recipe and (self.tally.counts["running"] or self.tally.control is not None)
        failed = [
            trial
            for trial in self.tally.queued.values()
            if (trial.cause == "too_big" and trial.outgrew is not None and (trial.trained_in or 0) <= trial.outgrew)
            or (trial.cause == "unproven" and not may_be_cleared)
        ]
        able = self._able(live) if failed else []
        for trial in self.routing.stranded(failed if self.stored.state != "paused" else [], able, grace):
            self.end_queued(trial, "failed")

    def judged(self, outcome: Outcome, number: int, agent: AgentInfo | None, live: Sequence[AgentInfo]) -> Outcome:
        """A program whose failure may be the machine's gets a second opinion, if there is another agent to give one.

        An agent cannot test itself as it does for a recipe, since running a trial again may overwrite its files.
        """
        if self.spec.recipe is not None:
            return outcome
        others = [other for other in self._able(live) if agent is None or other.id != agent.id]
        is_final = not others or self.routing.is_doubted(number)
        return outcome.model_copy(update={"cause": "error"}) if is_final else outcome

    def _able(self, live: Sequence[AgentInfo]) -> list[AgentInfo]:
        return [agent for agent in live if self.answers_to(agent.sweep) and not self.objection(agent)]

    def take_untidy(self, number: int | None = None) -> list[TrialCheckpoints]:
        """Folders at the sweep's own URL that hold files to delete: those of ended trials, and of trial `number`.

        The controller opens no URL from a sweep file, so whoever is handed these must see to them.
        """
        due = {n for n in self._untidy if n == number or self.tally.trials[n].has_ended}
        self._untidy -= due
        return [self.tally.trials[n].holdings(self.spec) for n in sorted(due)]

    def update(self, **values: Any) -> None:
        before = self.stored.state
        self._set(self._services.writer.update_sweep(self.stored.id, **values))
        if self.stored.state != before:
            self._services.wandb.show(self.stored.wandb, self.stored.state)
        self.journal.add()
        self._services.work.notify()

    def set_wandb(self, mirror: WandbSweep) -> None:
        """Record the native W&B sweep, and show it our state. Of two that were made at once, the first is kept."""
        if self.stored.wandb is None:
            self.update(wandb=mirror)
            self._services.wandb.show(mirror, self.stored.state)

    def end_if_over(self) -> None:
        tally = self.tally
        if self.ended or tally.queued or tally.counts["running"] or self.wants_more:
            return
        has_result = tally.counts["complete"] or tally.counts["pruned"]
        first = None if has_result else next((trial for trial in tally.trials if trial.state == "failed"), None)
        if self.stored.state == "stopping":
            self.update(state="stopped")
        elif first is not None:
            self.update(state="failed", error=f"No trial completed. Trial {first.number} failed first: {first.error}")
        else:
            self.update(state="finished", ended_by=tally.limit_reached(self.stored))

    def _set(self, stored: StoredSweep) -> None:
        self.stored, self.changed_at = stored, time.monotonic()
        key = hashlib.sha256(json.dumps([stored.spec.name, stored.code]).encode()).hexdigest()[:16]
        self.source = CodeVersion(key=key, sweep=stored.spec.name, code=stored.code) if stored.code else None

    def _tidy(self, trial: StoredTrial) -> None:
        if self.spec.training.checkpoint_url is None:
            self._services.archive.tidy(trial)
        else:
            self._untidy.add(trial.number)
