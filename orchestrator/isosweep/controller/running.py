"""One sweep in a controller's care: which trial is next, what is kept of those that end, and when it has ended."""

import hashlib
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from optuna.storages import RDBStorage

from isosweep.controller import endings
from isosweep.controller.journal import Journal
from isosweep.controller.routing import Routing
from isosweep.controller.signal import Signal
from isosweep.controller.tally import FAILURES_THAT_STOP, Tally
from isosweep.protocol.agents import AgentInfo, Outcome, Source
from isosweep.protocol.records import OPEN_STATES, Holdings, Mirror
from isosweep.search.sampler import Search, Suggestion
from isosweep.search.space import Space
from isosweep.search.study import Study
from isosweep.store.archive import Archive
from isosweep.store.reader import Reader
from isosweep.store.rows import StoredSweep, StoredTrial
from isosweep.store.writer import Writer
from isosweep.sweepfile import features
from isosweep.sweepfile.schema import Sweep
from isosweep.tracking.sweeps import States

WEIGHTS_KEPT = 3
"""How many of the best trials keep their weights."""


@dataclass(frozen=True)
class Services:
    reader: Reader
    writer: Writer
    studies: RDBStorage
    archive: Archive
    wandb: States
    work: Signal
    """There may be a trial to lease, or a sweep has ended."""


class RunningSweep:
    """Our tables change first. Memory, the study and the files follow, and `load` can make all three again."""

    def __init__(self, services: Services, name: str) -> None:
        self._services, self.name = services, name
        self.journal, self.routing = Journal(), Routing()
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
        self.space, self.tally = Space(self.spec), Tally(self.spec.objective)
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
        self.after_attempt(self._services.writer.update_trial(trial, **endings.unfinished(state)))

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

    def take_untidy(self, number: int | None = None) -> list[Holdings]:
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

    def set_wandb(self, mirror: Mirror) -> None:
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
        self.source = Source(key=key, sweep=stored.spec.name, code=stored.code) if stored.code else None

    def _tidy(self, trial: StoredTrial) -> None:
        if self.spec.training.checkpoint_url is None:
            self._services.archive.tidy(trial)
        else:
            self._untidy.add(trial.number)
