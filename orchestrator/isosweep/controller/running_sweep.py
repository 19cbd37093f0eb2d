"""Stores the changes to one sweep, and keeps memory, the Optuna study and the checkpoint files in step with them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from optuna.storages import RDBStorage

from isosweep.checkpoints.store import FolderStore
from isosweep.controller.events import EventLog, Notifier
from isosweep.controller.scheduled_sweep import ScheduledSweep
from isosweep.controller.scheduler import Scheduler
from isosweep.protocol.agent_api import AgentInfo
from isosweep.protocol.operator_api import EventCode
from isosweep.protocol.records import TrialCheckpoints, WandbSweep
from isosweep.search.policies.base import SlowStep
from isosweep.search.samplers import Suggestion
from isosweep.search.state import Timestamp
from isosweep.search.study import Study
from isosweep.storage.reader import Reader
from isosweep.storage.tables import Changes, StoredTrial
from isosweep.storage.writer import Writer
from isosweep.tracking.wandb_sweep import SweepStateUpdater


@dataclass(frozen=True)
class Services:
    """Holds what all of a controller's sweeps share."""

    reader: Reader
    writer: Writer
    studies: RDBStorage
    checkpoint_store: FolderStore
    wandb: SweepStateUpdater
    work_changed: Notifier
    """Wakes the agents that wait, when there may be a trial to lease or a sweep has ended."""


class RunningSweep(ScheduledSweep):
    """Holds a sweep that a controller runs, and carries out the scheduler's decisions about it.

    Our tables change first. Memory, the study and the files follow, and `reload` can rebuild all three from the tables.
    The caller must hold the controller's lock to change anything.
    """

    def __init__(self, services: Services, scheduler: Scheduler, name: str) -> None:
        stored = services.reader.sweep(name)
        super().__init__(stored, services.reader.trials(stored.id))
        self._services = services
        self._scheduler = scheduler
        self.events = EventLog()
        self.changed_at = time.monotonic()
        """When the sweep's row was last read or written."""
        self._pending_cleanups: set[int] = set()
        """The numbers of the trials that may have files to delete at the sweep's `checkpoint_url`."""
        self._catch_up()
        if not self.has_ended:
            services.wandb.set_state(self.stored.wandb, self.stored.state)

    def reload(self) -> None:
        """Read the sweep and its trials from the tables again."""
        stored = self._services.reader.sweep(self.name)
        self.reset(stored, self._services.reader.trials(stored.id))
        self.changed_at = time.monotonic()
        self._catch_up()

    def update(self, **changes: Any) -> None:
        """Store changes to the sweep's row, and tell W&B and everyone who waits."""
        previous_state = self.stored.state
        self.set_stored(self._services.writer.update_sweep(self.stored.id, **changes))
        self.changed_at = time.monotonic()
        if self.stored.state != previous_state:
            self._services.wandb.set_state(self.stored.wandb, self.stored.state)
        self.events.mark_changed()
        self._services.work_changed.notify()

    def set_wandb_sweep(self, wandb_sweep: WandbSweep) -> None:
        """Store the native W&B sweep, and show it our state. Of two that were made at once, the first is kept."""
        if self.stored.wandb is None:
            self.update(wandb=wandb_sweep)
            self._services.wandb.set_state(wandb_sweep, self.stored.state)

    def end_if_over(self) -> None:
        """Prune the paused trials that will never go on. If the search is over, queue its repeats or end the sweep."""
        while (ended := self.policy.finish(Timestamp.now())) and not isinstance(ended, SlowStep):
            for paused, pruning in ended:
                self.end_paused_trial(paused, pruning)
        if repeats := self._scheduler.repeats_to_add(self, Timestamp.now()):
            self.events.add("action", self.add_repeats(repeats))
        changes = self._scheduler.end_sweep(self, Timestamp.now())
        if changes is not None:
            self.update(**changes)

    def add_trial(self, suggestion: Suggestion, retry_of: int | None = None) -> StoredTrial:
        """Store a new queued trial with these parameters."""
        columns: Changes = vars(suggestion) | {"memo": suggestion.memo or None, "retry_of": retry_of}
        trial = self._services.writer.add_trial(self.stored.id, len(self.trials), **columns)
        self.observe(trial)
        return trial

    def add_repeats(self, repeats: Sequence[Suggestion]) -> str:
        """Queue the repeats, and return a line that says so."""
        for repeat in repeats:
            self.add_trial(repeat)
        self._services.work_changed.notify()
        leaders = ", ".join(dict.fromkeys(str(repeat.repeat_of) for repeat in repeats))
        return f"Queued {len(repeats)} trial(s) of {self.name}, which repeat trial {leaders} with new seeds."

    def end_queued_trial(self, trial: StoredTrial, changes: Changes) -> None:
        """Store the changes that cancel or fail a trial that is queued."""
        self.observe_ending(self._services.writer.update_trial(trial, **changes))

    def end_paused_trial(self, trial: StoredTrial, changes: Changes) -> None:
        """Store the changes that prune or cancel a paused trial. The caller must then call `end_if_over`."""
        ended = self._services.writer.update_trial(trial, **changes)
        self.observe(ended)
        self.events.add("trial_ended", ended.summary(self.spec.objective.name))

    def observe(self, trial: StoredTrial, ended_on: AgentInfo | None = None) -> None:
        """Pass a stored change to a trial on to the scheduler, the study and the checkpoint files.

        If the change is the end of an attempt, `ended_on` is that attempt's agent.
        """
        is_new = trial.number == len(self.trials)
        checkpoints_changed = not is_new and trial.checkpoints != self.trials[trial.number].checkpoints
        has_more_work = self._scheduler.observe(self, trial, Timestamp.now(), ended_on)
        self._study.write(trial)
        if checkpoints_changed or trial.has_ended:
            self._delete_unlisted_checkpoints(trial)
        if has_more_work:
            self._services.work_changed.notify()
        self.events.mark_changed()

    def observe_ending(self, trial: StoredTrial, ended_on: AgentInfo | None = None) -> None:
        """Pass on the change to a trial that has given up its slot, announce it, and end the sweep if it is over."""
        self.observe(trial, ended_on)
        for beaten, changes in self._scheduler.drop_beaten_weights(self):
            self.observe(self._services.writer.update_trial(beaten, **changes))
        code: EventCode = "trial_failed" if trial.state == "failed" else "trial_ended"
        self.events.add(code, trial.summary(self.spec.objective.name))
        if self.same_curves.warning:
            self.events.add("note", f"Warning: {self.same_curves.warning}", once=True)
        if pausing := self._scheduler.pause_for_storage(self, trial):
            self.update(**pausing)
        self.end_if_over()
        if self.index.queued or self.index.paused or self.wants_more_trials(Timestamp.now()):
            self._services.work_changed.notify()

    def take_pending_cleanups(self, running_trial: int | None = None) -> list[TrialCheckpoints]:
        """Return the folders at the sweep's `checkpoint_url` that hold files to delete, and forget them.

        Those are the folders of trials that have ended or paused, and that of the trial numbered `running_trial`. The
        controller opens no URL from a sweep file, so the agent or command that receives them must delete the files.
        """
        cleanups = []
        for number in sorted(self._pending_cleanups):
            trial = self.trials[number]
            if trial.has_ended or trial.state == "paused" or number == running_trial:
                self._pending_cleanups.remove(number)
                cleanups.append(trial.locate_checkpoints(self.spec))
        return cleanups

    def _catch_up(self) -> None:
        """Do what a crash may have left undone after the tables had changed."""
        self._study = Study(self._services.studies, self.spec, self.space, self.trials)
        store = self._services.checkpoint_store
        run_ids = store.run_ids()
        for trial in self.trials:
            if trial.run_id in run_ids:
                store.delete_unlisted(trial.run_id, trial.checkpoints)
        self.end_if_over()

    def _delete_unlisted_checkpoints(self, trial: StoredTrial) -> None:
        if self.spec.training.checkpoint_url is None:
            self._services.checkpoint_store.delete_unlisted(trial.run_id, trial.checkpoints)
        else:
            self._pending_cleanups.add(trial.number)
