"""Leases: who holds which trial, until when, and what their reports change."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from isosweep.controller.admission import admit, with_wandb
from isosweep.controller.journal import Journal
from isosweep.controller.running import RunningSweep
from isosweep.controller.signal import Signal
from isosweep.errors import InputError
from isosweep.protocol import (
    Accepted,
    Assignment,
    Feed,
    LeaseReply,
    LeaseRequest,
    Outcome,
    Progress,
    Receipt,
    Report,
    Submission,
    Verdict,
)
from isosweep.search.study import open_storage
from isosweep.store.store import Store, StoredSweep
from isosweep.tracking import sweeps as wandb_sweeps

_WANDB_GRACE = 30
"""Seconds that the last runs get to upload before the W&B sweep is marked finished."""


class StaleAttempt(Exception):
    """The lease has ended. Whatever carried its token changed nothing."""


@dataclass
class _Held:
    sweep: RunningSweep
    number: int
    deadline: float
    """On the monotonic clock, and in memory only: a restarted controller gives every lease its full time again."""
    asked: LeaseRequest | None = None


class Controller:
    """Safe to call from many threads. Heartbeats take no lock, so sampling never delays them."""

    def __init__(self, database: str, lease_seconds: float) -> None:
        self.store = Store(database)
        self.work = Signal()
        """There may be a trial to lease, or a sweep has ended."""
        self.leaving: set[str] = set()
        """Agents that exit when the work is done, and have not been told yet."""
        self._storage, self._lease_seconds = open_storage(database), lease_seconds
        self._sweeps: dict[str, RunningSweep] = {}
        self._held: dict[str, _Held] = {}
        self._lock, self._admitting = threading.Lock(), threading.Lock()
        self._wandb = ThreadPoolExecutor(1)
        self._to_stop: list[tuple[float, dict[str, str]]] = []

    @property
    def is_done(self) -> bool:
        """It has had sweeps, and all have ended."""
        return bool(self._sweeps) and self._all_ended(None) and not self._admitting.locked()

    def resume_all(self) -> None:
        with self._lock:
            for stored in self.store.running_sweeps():
                self._take_on(stored)

    def submit(self, submission: Submission) -> Accepted:
        with self._admitting:
            with self._lock:
                stored, notes = admit(self.store, self._storage, submission)
            stored, note = with_wandb(self.store, stored)  # slow, so outside the lock that agents wait for
            with self._lock:
                sweep = self._sweeps.get(stored.spec.name) or self._take_on(stored)
                sweep.journal.add(note, once=True)
                accepted = Accepted(name=stored.spec.name, notes=[*notes, note], cursor=sweep.journal.cursor)
        self.work.notify()
        return accepted

    def journal(self, name: str) -> Journal:
        if name not in self._sweeps:
            raise InputError(f"This controller is not running a sweep named {name!r}.")
        return self._sweeps[name].journal

    def feed(self, name: str, after: int) -> Feed:
        with self._lock:  # or the feed could say that the sweep has ended, and lack its last line
            lines, cursor = self.journal(name).after(after)
            active = self.store.trials(self._sweeps[name].stored.id, "queued", "running")
            return Feed(lines=lines, cursor=cursor, status=self.store.status(name), active=active)

    def lease(self, request: LeaseRequest) -> LeaseReply:
        """A trial from the sweep that has the fewest running, among those that the agent can run."""
        with self._lock:
            if request.exit_when_done:
                self.leaving.add(request.agent)
            busy = [held.sweep for held in self._held.values()]
            for sweep in sorted(self._sweeps.values(), key=busy.count):
                if sweep.ended or not sweep.answers_to(request.sweep):
                    continue
                if (precision := sweep.spec.training.precision) not in request.precisions:
                    sweep.journal.add(f"{request.agent} takes no trial: its device cannot run {precision}", once=True)
                elif lease := sweep.lease(request.agent):
                    self._held[lease.token] = _Held(sweep, lease.trial.number, self._deadline(), request)
                    assignment = Assignment(
                        token=lease.token,
                        sweep=sweep.spec,
                        number=lease.trial.number,
                        params=lease.trial.params,
                        tracking=sweep.tracking(lease),
                        lease_seconds=self._lease_seconds,
                    )
                    return LeaseReply(assignment=assignment)
            return LeaseReply(done=self._dismiss(request))

    def progress(self, token: str, news: Progress) -> None:
        held = self._renew(token)
        if values := news.fields:
            with self._lock:
                self.store.note_progress(token, **values)
            held.sweep.journal.add(f"trial {held.number}: {news.plan}" if news.plan else None)
        if news.note:
            held.sweep.journal.add(news.note, once=True)

    def report(self, token: str, report: Report) -> Verdict:
        with self._lock:
            held = self._renew(token)
            prune = held.sweep.search.report(held.number, report.step, report.value)
            self.store.note_progress(token, value=report.value, updates=report.updates, metrics=report.metrics)
        held.sweep.journal.add()
        return Verdict(prune=prune)

    def finish(self, token: str, outcome: Outcome) -> Receipt:
        with self._lock:
            if token not in self._held and self.store.ending(token) == outcome.state:  # our reply was lost
                return Receipt(done=False)
            held = self._renew(token)
            # Optuna gives a pruned trial its last reported value, and after a restart that may be an earlier attempt's.
            value = held.sweep.search.last_reported(held.number) if outcome.state == "pruned" else outcome.value
            self._end(token, outcome.state, value=value, updates=outcome.updates, error=outcome.error)
            return Receipt(done=held.asked is not None and self._dismiss(held.asked))

    def tick(self) -> None:
        """Requeue the trials of silent agents. Call it often."""
        with self._lock:
            for token in [token for token, held in self._held.items() if held.deadline < time.monotonic()]:
                self._end(token, "expired")
            self._stop_wandb_sweeps(ended_before=time.monotonic() - _WANDB_GRACE)

    def wake_all(self) -> None:
        for signal in (self.work, *(sweep.journal.changed for sweep in list(self._sweeps.values()))):
            signal.notify()

    def close(self) -> None:
        self._stop_wandb_sweeps(ended_before=time.monotonic())
        self._wandb.shutdown()
        self.store.close()

    def _take_on(self, stored: StoredSweep) -> RunningSweep:
        sweep = self._sweeps[stored.spec.name] = RunningSweep(self.store, self._storage, stored)
        for lease in self.store.held(stored.id):
            self._held[lease.token] = _Held(sweep, lease.trial.number, self._deadline())
        if stored.wandb:
            self._wandb.submit(wandb_sweeps.set_state, stored.wandb, "--resume")
        return sweep

    def _renew(self, token: str) -> _Held:
        if (held := self._held.get(token)) is None:
            raise StaleAttempt
        held.deadline = self._deadline()
        return held

    def _end(self, token: str, ending: str, **values: object) -> None:
        trial, sweep = self.store.end_attempt(token, ending, **values), self._held.pop(token).sweep
        if trial is not None:
            sweep.attempt_ended(trial, ending)
        if sweep.ended and sweep.stored.wandb:
            self._to_stop.append((time.monotonic(), sweep.stored.wandb))
        self.work.notify()

    def _dismiss(self, request: LeaseRequest) -> bool:
        """Whether to tell the agent that it may exit."""
        known = self.store.names() if request.sweep is None else self.store.family(request.sweep)
        done = (
            request.exit_when_done and bool(known) and self._all_ended(request.sweep) and not self._admitting.locked()
        )
        if done:
            self.leaving.discard(request.agent)
        return done

    def _all_ended(self, name: str | None) -> bool:
        return all(sweep.ended for sweep in list(self._sweeps.values()) if sweep.answers_to(name))

    def _deadline(self) -> float:
        return time.monotonic() + self._lease_seconds

    def _stop_wandb_sweeps(self, ended_before: float) -> None:
        while self._to_stop and self._to_stop[0][0] <= ended_before:
            self._wandb.submit(wandb_sweeps.set_state, self._to_stop.pop(0)[1], "--stop")
