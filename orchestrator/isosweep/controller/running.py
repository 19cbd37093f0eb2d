"""One sweep in a controller's care: when it needs another trial, and when it has ended."""

from optuna.storages import BaseStorage

from isosweep.controller.journal import Journal
from isosweep.protocol import SweepStatus, Tracking, TrialRecord
from isosweep.search.study import Search
from isosweep.store.store import Lease, Store, StoredSweep

FAILURES_THAT_STOP = 3
"""If this many trials fail before any gives a result, the rest would fail too."""


class RunningSweep:
    """Our tables change first and the study second, so that after a crash the study only has to catch up."""

    def __init__(self, store: Store, storage: BaseStorage, stored: StoredSweep) -> None:
        self._store, self.stored, self.spec = store, stored, stored.spec
        self.search = Search(storage, stored.spec)
        self.journal = Journal()
        self.ended = False
        untold = self.search.unfinished()
        for trial in store.trials(stored.id, "complete", "pruned", "failed"):
            if trial.number in untold:
                self.search.tell(trial)
        self._end_if_over()

    def answers_to(self, name: str | None) -> bool:
        return name in (None, self.spec.name, self.stored.family)

    def lease(self, agent: str) -> Lease | None:
        """A trial that was handed back, or else a new one."""
        lease = self._store.lease(self.stored.id, agent)
        if lease is None and self._wants_more(status := self._store.status(self.spec.name)):
            suggestion = self.search.suggest(sum(status.counts.values()))
            self._store.add_trial(self.stored.id, suggestion.number, suggestion.params, suggestion.sampler)
            lease = self._store.lease(self.stored.id, agent)
        if lease is not None:
            trial = lease.trial
            origin = trial.sampler if trial.attempts == 1 else f"attempt {trial.attempts}"
            self.journal.add(f"trial {trial.number} started on {agent} ({origin}): {trial.settings}")
        return lease

    def tracking(self, lease: Lease) -> Tracking:
        where = {key: value for key, value in (self.stored.wandb or {}).items() if key != "url"}
        return Tracking(run_id=lease.run_id, **where)

    def attempt_ended(self, trial: TrialRecord, ending: str) -> None:
        if trial.state == "queued":
            cause = "was handed back" if ending == "released" else "lost its agent"
            self.journal.add(f"trial {trial.number} {cause}, and will run again")
            return
        self.search.tell(trial)
        self._end_if_over()
        self.journal.add(trial.summary(self.spec.metric.name))

    def _wants_more(self, status: SweepStatus) -> bool:
        metric, limit = self.spec.metric, self.spec.trial_limit
        best = status.best.value if status.best else None
        on_target = best is not None and metric.target is not None and (best - metric.target) * metric.sign <= 0
        return not on_target and (limit is None or sum(status.counts.values()) < limit) and not self._is_broken(status)

    def _is_broken(self, status: SweepStatus) -> bool:
        if status.counts["complete"] or status.counts["pruned"]:
            return False
        errors = (trial.error or "" for trial in self._store.trials(self.stored.id, "failed"))
        return sum(not error.startswith("Training diverged") for error in errors) >= FAILURES_THAT_STOP

    def _end_if_over(self) -> None:
        status = self._store.status(self.spec.name)
        if status.counts["queued"] or status.counts["running"] or self._wants_more(status):
            return
        failed = [] if status.best else self._store.trials(self.stored.id, "failed")
        error = f"No trial completed. Trial {failed[0].number} failed first: {failed[0].error}" if failed else None
        self._store.update_sweep(self.stored.id, state="failed" if failed else "finished", error=error)
        self.ended = True
