"""The controller's state, the lock that guards it, and how it recovers when the database fails under it.

What a running controller shows of itself.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from isosweep.checkpoint_store import FolderStore
from isosweep.controller import scheduler
from isosweep.controller.events import Notifier
from isosweep.controller.leases import AgentRegistry, Lease, Leases, StaleAttempt
from isosweep.controller.running_sweep import RunningSweep, Services
from isosweep.controller.wandb_sweep_creator import WandbSweepCreator
from isosweep.errors import InputError
from isosweep.protocol.agent_api import Outcome
from isosweep.protocol.operator_api import AgentRecord, Feed
from isosweep.protocol.records import OPEN_STATES
from isosweep.search.study import open_storage
from isosweep.storage.database import Database, Unavailable, own_database
from isosweep.storage.reader import Reader
from isosweep.storage.tables import StoredTrial
from isosweep.storage.writer import Writer
from isosweep.tracking.wandb_sweep import SweepStateUpdater

_RETRY_SECONDS = 0.5
_FLUSH_SECONDS, _FLUSHED_PER_SECOND = 1, 20
_PING_SECONDS = 1
_STUCK_SECONDS = 4
"""A change that takes longer is waiting for a database that is locked or does not answer."""
_STRANDED_SECONDS = 10
"""How long a trial that no attached agent can run waits for another to attach, and one that was short of memory
waits before its first retry."""
_REMEMBERED_SECONDS = 600
"""How long an ended sweep stays in memory, for whoever is following it."""
_NOT_RUNNING = 1
"""The cursor of a sweep that the controller does not run. It comes before those of any journal."""


class NotRunning(Unavailable):
    """The lease is still good, but this controller has not been asked to run its sweep."""


class Controller:
    """Everything changes inside `changing`. Heartbeats do not enter it, so sampling never delays them."""

    def __init__(self, services: Services, home: Path, lease_seconds: float) -> None:
        self.services, self.home = services, home
        self.leases, self.roster = Leases(lease_seconds), AgentRegistry(lease_seconds)
        self.sweeps: dict[str, RunningSweep] = {}
        self._creations: dict[str, WandbSweepCreator] = {}
        self.admitting = threading.Lock()
        self.sampling = threading.Lock()
        """Held from choosing a trial's parameters to storing them, so that each choice sees the one before."""
        self.trouble: str | None = None
        """Why the latest change failed, until one succeeds."""
        self._lock = threading.Lock()
        self._failed_at = self._flushed_at = self._pinged_at = 0.0
        self._changing_since = math.inf
        self._has_had_work = False

    @property
    def is_done(self) -> bool:
        """It has had sweeps, and all have ended."""
        return self._has_had_work and self.all_ended(None)

    @property
    def is_healthy(self) -> bool:
        """Whether the database can be used. `tick` tries it every second, so this takes no lock."""
        return self.trouble is None and time.monotonic() - self._changing_since < _STUCK_SECONDS

    def all_ended(self, name: str | None) -> bool:
        ended = all(sweep.ended for sweep in list(self.sweeps.values()) if sweep.answers_to(name))
        return ended and not self.admitting.locked() and self.trouble is None

    @contextmanager
    def changing(self) -> Iterator[None]:
        """After a failure nobody knows which of the last writes were kept, so memory is read again from the tables."""
        with self._lock:
            if self.trouble is not None and time.monotonic() - self._failed_at < _RETRY_SECONDS:
                raise Unavailable(self.trouble)
            self._changing_since = time.monotonic()
            try:
                with self.services.reader.database.used():
                    if self.trouble is not None:
                        self._reload()
                    yield
            except (InputError, StaleAttempt, NotRunning):
                raise
            except Exception as error:
                self._failed_at = time.monotonic()
                self.trouble = str(error) if isinstance(error, Unavailable) else "The controller met an error."
                raise
            finally:
                self._changing_since = math.inf

    def resume_all(self) -> None:
        with self.changing():
            for stored in self.services.reader.open_sweeps():
                self.mirror(self.sweep(stored.spec.name))

    def mirror(self, sweep: RunningSweep, is_new: bool = False) -> WandbSweepCreator | None:
        """Begin to create the sweep's native W&B sweep, unless it has one."""
        if sweep.stored.wandb is not None:
            return None
        if sweep.name not in self._creations or not self._creations[sweep.name].is_running:
            self._creations[sweep.name] = WandbSweepCreator(sweep, self.changing, self.home, is_new)
        return self._creations[sweep.name]

    def close(self) -> None:
        for creation in self._creations.values():
            creation.close()

    def sweep(self, name: str | None) -> RunningSweep:
        """By default the latest. It is taken into care if it is not yet."""
        name = name or self.services.reader.sweep().spec.name
        if name not in self.sweeps:
            self.sweeps[name], self._has_had_work = RunningSweep(self.services, name), True
            self._find_leases(self.sweeps[name])
        return self.sweeps[name]

    def held(self, token: str) -> tuple[Lease, RunningSweep, StoredTrial]:
        """Renew the lease, and return it with its sweep and trial."""
        lease, sweep, trial = self.find(token)
        self.leases.renew(lease)
        return lease, sweep, trial

    def find(self, token: str) -> tuple[Lease, RunningSweep, StoredTrial]:
        """As `held`, for a call that changes nothing."""
        if (lease := self.leases.get(token)) is None:
            attempt = self.services.reader.attempt(token)
            if attempt is not None and attempt.ending is None:
                raise NotRunning(f"The controller is not running sweep {attempt.sweep}. `sweep launch` continues it.")
            raise StaleAttempt
        sweep = self.sweeps[lease.sweep]
        return lease, sweep, sweep.tally.trials[lease.number]

    def note(self, lease: Lease, **values: Any) -> StoredTrial:
        return self.sweeps[lease.sweep].put(self.services.writer.note({lease.token: values})[0])

    def end(self, lease: Lease, ending: str, outcome: Outcome | None) -> StoredTrial:
        """With no outcome, the trial is cancelled."""
        sweep = self.sweeps[lease.sweep]
        trial = sweep.tally.trials[lease.number]
        if outcome is not None and outcome.cause == "unproven":
            outcome = sweep.judged(outcome, lease.number, lease.agent, self.roster.live())
        outgrew = None
        if outcome is not None and outcome.cause == "too_big":
            outgrew = sweep.routing.outgrown(trial, outcome, lease.agent, self._grace_seconds)
        values = scheduler.changes(trial, outcome, outgrew) if outcome else scheduler.unfinished("cancelled")
        spent = _spent(trial, lease, outcome.seconds if outcome else 0)
        trial = self.services.writer.end_attempt(lease.token, ending, **values, **spent)
        self.leases.remove(lease)
        if trial.cause == "unproven" and lease.agent is not None:
            sweep.routing.doubt(trial, lease.agent)
        if trial.cause == "agent" and lease.agent is not None:
            sweep.routing.bench(lease.agent.id, trial.reason)
        sweep.after_attempt(trial)
        return trial

    def tick(self) -> None:
        """Whatever happens by the clock. Call it often."""
        overdue = self.leases.overdue()
        with self.changing():
            for lease in overdue:
                if self.leases.get(lease.token) is lease and lease.deadline < time.monotonic():
                    self.end(lease, "expired", scheduler.EXPIRED)
            if time.monotonic() - self._pinged_at > _PING_SECONDS:
                self._pinged_at = time.monotonic()
                self.services.writer.ping()
            if time.monotonic() - self._flushed_at > max(_FLUSH_SECONDS, len(self.leases) / _FLUSHED_PER_SECOND):
                self._flush()
            live = self.roster.live()
            for sweep in list(self.sweeps.values()):
                sweep.fail_stranded(live, self._grace_seconds)
                sweep.end_if_over()
                if sweep.ended and time.monotonic() - sweep.changed_at > _REMEMBERED_SECONDS:
                    del self.sweeps[sweep.name]
        self.services.wandb.send_due()

    def wake_all(self) -> None:
        for signal in (self.services.work, *(sweep.journal.changed for sweep in list(self.sweeps.values()))):
            signal.notify()

    @property
    def _grace_seconds(self) -> float:
        return min(_STRANDED_SECONDS, self.leases.seconds)

    def _flush(self) -> None:
        """Store what the heartbeats have said, all in one transaction."""
        self._flushed_at = time.monotonic()
        fresh, changes = [lease for lease in self.leases if lease.unwritten], {}
        for lease in fresh:
            trial = self.sweeps[lease.sweep].tally.trials[lease.number]
            updates = (lease.unwritten or (None,))[0]
            changes[lease.token] = _spent(trial, lease, 0) | ({} if updates is None else {"updates": updates})
            lease.unwritten = None
        for lease, trial in zip(fresh, self.services.writer.note(changes) if fresh else (), strict=True):
            self.sweeps[lease.sweep].put(trial)

    def _reload(self) -> None:
        self.services.writer.ping()
        for sweep in self.sweeps.values():
            sweep.load()
            self._find_leases(sweep)
        self.trouble = None
        self.wake_all()

    def _find_leases(self, sweep: RunningSweep) -> None:
        stored = {attempt.token: attempt for attempt in self.services.reader.held(sweep.stored.id)}
        for lease in self.leases:
            if lease.sweep == sweep.name and lease.token not in stored:
                self.leases.remove(lease)
        for token, attempt in stored.items():
            self.leases.add(Lease(token, sweep.name, attempt.number, attempt.devices))


def _spent(trial: StoredTrial, lease: Lease, reported: float) -> dict[str, Any]:
    """Time is counted by agents, so that a week in which everything was switched off costs nothing."""
    seconds = max(trial.seconds, reported, (lease.unwritten or (None, 0))[1])
    return {"seconds": seconds, "device_seconds": trial.device_seconds + (seconds - trial.seconds) * lease.devices}


@contextmanager
def opened(database: Database, home: Path, lease_seconds: float, tells_wandb: bool = True) -> Iterator[Controller]:
    """A controller that owns the database, and has no sweep in its care yet."""
    with ExitStack() as stack:
        writer, reader, wandb = (
            Writer(stack.enter_context(own_database(database))),
            Reader(database),
            SweepStateUpdater(tells_wandb),
        )
        stack.callback(reader.close)
        stack.callback(wandb.close)
        with database.used():
            studies = open_storage(database)
        stack.callback(studies.engine.dispose)
        archive = FolderStore(home, str(database))
        controller = Controller(Services(reader, writer, studies, archive, wandb, Notifier()), home, lease_seconds)
        stack.callback(controller.close)
        yield controller


def feed_signal(controller: Controller, name: str) -> Notifier:
    """Return what announces a change to the sweep's feed."""
    sweep = controller.sweeps.get(name)
    return controller.services.work if sweep is None else sweep.journal.changed


def read_feed(controller: Controller, name: str, after: int) -> Feed:
    """Return the sweep's news. Asking about a sweep does not make the controller run it."""
    with controller.changing():  # or the feed could say that the sweep has ended, and lack its last line
        status = controller.services.reader.status(name)
        if (sweep := controller.sweeps.get(name)) is None:
            is_news = after != _NOT_RUNNING and status.state in OPEN_STATES
            lines = [f"The controller is not running sweep {name}. `sweep launch` continues it."] if is_news else []
            return Feed(lines=lines, cursor=_NOT_RUNNING, status=status, active=[])
        lines, cursor = sweep.journal.after(after)
        active = [trial.record for trial in sweep.tally.trials if not trial.has_ended]
        return Feed(lines=lines, cursor=cursor, status=status, active=active)


def agent_records(controller: Controller) -> list[AgentRecord]:
    held, records = defaultdict(list), []
    for lease in controller.leases:
        held[lease.agent and lease.agent.id].append(f"{lease.sweep}/{lease.number}")
    sweeps = [sweep for sweep in list(controller.sweeps.values()) if not sweep.ended]
    for agent, silence in controller.roster.silences():
        own = [sweep for sweep in sweeps if sweep.answers_to(agent.sweep)]
        problems = [f"{sweep.name}: {objection}" for sweep in own if (objection := sweep.objection(agent))]
        stalled = "benched" if any(sweep.routing.benched(agent) for sweep in own) else "mismatched"
        records.append(
            AgentRecord(
                name=agent.name,
                state="running" if held[agent.id] else stalled if problems else "idle",
                devices=agent.devices,
                memory=agent.memory,
                usage=agent.usage,
                trials=held[agent.id],
                problems=problems,
                silent_seconds=silence,
            )
        )
    return sorted(records, key=lambda record: record.name)
